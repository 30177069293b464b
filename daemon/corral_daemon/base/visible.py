from corral_daemon.base.text import all_visible as all_visible
from corral_daemon.base.text import visible as visible
