from corral_daemon.base.config import Parsed as Parsed
from corral_daemon.base.config import check as check
from corral_daemon.base.config import invalid as invalid
from corral_daemon.base.config import parse_toml as parse_toml
from corral_daemon.base.config import read_text as read_text
