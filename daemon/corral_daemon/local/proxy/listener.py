"""A listening socket, which costs no task while nobody calls."""

import errno
import os
import socket
from collections.abc import Callable

import trio

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller
from corral_daemon.local.proxy import loopback
from corral_daemon.local.proxy.ticket import Connections

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_REST_SECONDS = 0.1
_BATCH = 16


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        address: tuple[str, int],
        poller: Poller,
        nursery: trio.Nursery,
        accepted: Callable[[socket.socket, Connections], None],
    ) -> None:
        """Takes `sock`, and closes it if it cannot listen."""
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # It is on loopback, where the pacing of a host's BBR would halve the throughput.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            sock.bind(address)
            sock.listen(limits.PROXY_CONNECTIONS)
            sock.setblocking(False)
            poller.watch(sock.fileno(), self.accept)
        except OSError:
            sock.close()
            raise
        self.port: int = sock.getsockname()[1]
        self._inode = os.fstat(sock.fileno()).st_ino
        loopback.published.add(self._inode)
        self._socket = sock
        self._poller = poller
        self._nursery = nursery
        self._accepted = accepted
        self._connections = Connections()

    def accept(self) -> None:
        for _ in range(_BATCH):
            try:
                sock, _ = self._socket.accept()
            except OSError as error:
                if error.errno in _EXHAUSTED:  # It stays readable, and the loop would spin.
                    self._poller.forget(self._socket.fileno())
                    self._nursery.start_soon(self._rest)
                return
            self._accepted(sock, self._connections)

    async def _rest(self) -> None:
        await trio.sleep(_REST_SECONDS)
        if self._socket.fileno() >= 0:
            self._poller.watch(self._socket.fileno(), self.accept)

    def close(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._socket.close()
        loopback.published.discard(self._inode)
        self._connections.end()
