"""Hears which loopback ports have refused a connection in a session's own network.

A command that wants a server of the host's finds the session's `localhost`, where nothing listens.
Its output may name neither the port nor the error, and holding every `connect` would slow all
commands. But the kernel answers with a TCP reset. A raw socket gets a copy of just those packets,
and costs the daemon nothing until one comes. It does not hear IPv6.
"""

import contextlib
import socket
from collections.abc import Mapping

from corral_daemon.base.poller import Poller
from corral_daemon.local.proxy.ticket import Ticket

_BATCH = 256
_HEADER_BYTES = 80  # The longest IP header, and TCP's.
_MAX_PORTS = 64  # For each command.


class RefusedPorts:
    def __init__(
        self, sock: socket.socket, poller: Poller, tickets: Mapping[bytes, Ticket]
    ) -> None:
        """Takes `sock`, which is from `open_refusals` in native/src/cell/namespaces.c."""
        self._socket = sock
        self._poller = poller
        self._tickets = tickets
        try:
            poller.watch(sock.fileno(), self.read)
        except OSError:
            sock.close()
            raise

    def read(self) -> None:
        """A packet does not say which command it was for, so each that is running is told."""
        with contextlib.suppress(OSError):  # It ends when none is left.
            for _ in range(_BATCH):
                packet = self._socket.recv(_HEADER_BYTES, socket.MSG_DONTWAIT)
                tcp = (packet[0] & 0xF) * 4
                port = int.from_bytes(packet[tcp : tcp + 2])
                is_alone = len(self._tickets) == 1
                for ticket in self._tickets.values():
                    ports = ticket.refused_ports
                    ports[port] = ports.get(port) or is_alone
                    if len(ports) > _MAX_PORTS:
                        del ports[next(iter(ports))]

    def close(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._socket.close()
