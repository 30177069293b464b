from corral_daemon.base.text import OsText as OsText
from corral_daemon.base.text import convert as convert
from corral_daemon.base.text import within as within
from corral_daemon.base.text import within_any as within_any
