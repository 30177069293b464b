"""A session's only way out: the allow-list proxy, and the ports that cross the cell's edge."""

from corral_daemon.sandbox.network.network import Network
from corral_daemon.sandbox.network.ticket import Ticket

__all__ = ["Network", "Ticket"]
