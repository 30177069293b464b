from corral_daemon.policy.network import is_loopback as is_loopback
from corral_daemon.policy.network import special_kind as special_kind
