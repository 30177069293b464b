"""The daemon's socket: one daemon for each, and only the user's own clients."""

import contextlib
import fcntl
import logging
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Callable

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.rpc import wire

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_HANDOVER_SECONDS = 15
_SD_LISTEN_FDS_START = 3


class AlreadyRunning(Exception):
    pass


def is_own_user(client: socket.socket) -> bool:
    raw = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _pid, uid, _gid = _CREDENTIALS.unpack(raw)
    return bool(uid == os.geteuid())


class Listener:
    def __init__(self, path: str, given: socket.socket | None = None) -> None:
        """A socket that is `given` is a service manager's, and outlasts the daemon."""
        self.path = path
        self._lock: int | None = None
        self.socket = given or self._bind()
        self.socket.setblocking(False)
        self._spare = socket.socket(socket.AF_UNIX)

    async def accept_forever(self, take: Callable[[socket.socket], object]) -> None:
        while True:
            await trio.lowlevel.wait_readable(self.socket)
            self._renew_spare()
            client = None
            try:
                client, _ = self.socket.accept()
                take(client)
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:  # Out of descriptors or memory, until a client leaves.
                log.warning("cannot accept a client: %s", error)
                self._turn_away(client, shortage(error) or Refusal("internal", str(error)))
                await trio.sleep(0.01)

    def _bind(self) -> socket.socket:
        path = self.path
        _prepare_folder(os.path.dirname(path))
        self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._take_lock(self._lock)
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise Refusal("invalid_params", f"{path} exists, and is not a socket")
            os.unlink(path)
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(path)
        os.chmod(path, 0o600)
        self._file = os.lstat(path)
        bound.listen(limits.CONNECTIONS)
        return bound

    def _take_lock(self, lock: int) -> None:
        """The holder is a daemon that listens, is about to, or is on its way out."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as trial:  # A service manager holds no lock.
                trial.setblocking(False)
                if trial.connect_ex(self.path) == 0:
                    raise AlreadyRunning
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.01)
        raise Refusal("stopping", f"a daemon holds {self.path}.lock, and does not answer")

    def _turn_away(self, client: socket.socket | None, reason: Refusal) -> None:
        """With no `client`, the next that waits: the spare descriptor makes room to accept it."""
        self._spare.close()
        with contextlib.suppress(OSError), client or self.socket.accept()[0] as refused:
            refused.send(wire.error(None, reason), socket.MSG_DONTWAIT)
        self._renew_spare()

    def _renew_spare(self) -> None:
        if self._spare.fileno() < 0:
            with contextlib.suppress(OSError):
                self._spare = socket.socket(socket.AF_UNIX)

    def give_up_path(self) -> bool:
        """Lets another daemon listen there. False if the path is a service manager's."""
        if self._lock is None:
            return False
        with contextlib.suppress(FileNotFoundError):
            # A socket unit may have been started since, in its place.
            if os.path.samestat(os.lstat(self.path), self._file):
                os.unlink(self.path)
        os.close(self._lock)
        self._lock = None
        return True

    def close(self) -> None:
        self._spare.close()
        self.give_up_path()
        self.socket.close()


def _prepare_folder(folder: str) -> None:
    """Whoever owns the folder can put a socket of their own in the daemon's place."""
    os.makedirs(folder, 0o700, exist_ok=True)
    for status in (os.lstat(folder), os.stat(folder)):
        if status.st_uid not in (os.geteuid(), 0) and not status.st_mode & stat.S_ISVTX:
            raise Refusal("invalid_params", f"the socket's folder {folder} is another user's")


class ServiceManager:
    """Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them.

    It takes their variables out of the daemon's, which sessions would otherwise inherit.
    """

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        os.environ.pop("LISTEN_FDNAMES", "")
        pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
        self._count = count if pid == str(os.getpid()) else ""

    def listening_socket(self) -> socket.socket | None:
        if not self._count:
            return None
        given = socket.socket(fileno=_SD_LISTEN_FDS_START)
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
        if not self._address:
            return
        address = re.sub("^@", "\0", self._address)  # That is how an abstract one is written.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
            notices.sendto(b"READY=1", address)
