"""A session's only way out: the allow-list proxy, and the ports that cross the cell's edge."""

from corral_daemon.local.proxy.network import Network
from corral_daemon.local.proxy.ticket import Ticket

__all__ = ["Network", "Ticket"]
