"""Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them."""

import os
import socket

from corral_daemon.base.errors import Refusal

_FIRST_FD = 3


class Manager:
    """Takes its variables out of the daemon's, which sessions would otherwise inherit."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        os.environ.pop("LISTEN_FDNAMES", "")
        pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
        self._count = count if pid == str(os.getpid()) else ""

    def listening_socket(self) -> socket.socket | None:
        if not self._count:
            return None
        given = socket.socket(fileno=_FIRST_FD)
        given.set_inheritable(False)
        # Only a socket with a path can be hidden from commands.
        if not (
            self._count == "1"
            and (given.family, given.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
            and given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            and isinstance(given.getsockname(), str)
        ):
            message = "the socket unit must have one ListenStream, a path, and Accept=no"
            raise Refusal("invalid_params", message)
        return given

    def notify_ready(self) -> None:
        if address := self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
