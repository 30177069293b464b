"""The daemon's socket: one daemon for each, and only the user's own clients."""

import contextlib
import fcntl
import os
import socket
import stat
import struct
import time

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

_CREDENTIALS = struct.Struct("iII")
_HANDOVER_SECONDS = 15


class AlreadyRunning(Exception):
    pass


def is_own_user(client: socket.socket) -> bool:
    raw = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


class Listener:
    def __init__(self, path: str, given: socket.socket | None = None) -> None:
        """A socket that is `given` is a service manager's, and outlasts the daemon."""
        self.path = path
        self._lock: int | None = None
        self.socket = given or self._bind()
        self.socket.setblocking(False)
        self._spare = socket.socket(socket.AF_UNIX)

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

    def turn_away(self, client: socket.socket | None, words: bytes) -> None:
        """With no `client`, the next that waits: the spare descriptor makes room to accept it."""
        self._spare.close()
        with contextlib.suppress(OSError), client or self.socket.accept()[0] as refused:
            refused.send(words, socket.MSG_DONTWAIT)
        self.renew_spare()

    def renew_spare(self) -> None:
        if self._spare.fileno() < 0:
            with contextlib.suppress(OSError):
                self._spare = socket.socket(socket.AF_UNIX)

    def close(self) -> None:
        self._spare.close()
        if self._lock is not None:
            with contextlib.suppress(FileNotFoundError):
                # A socket unit may have been started since, in its place.
                if os.path.samestat(os.lstat(self.path), self._file):
                    os.unlink(self.path)
            os.close(self._lock)
        self.socket.close()


def _prepare_folder(folder: str) -> None:
    """Whoever owns the folder can put a socket of their own in the daemon's place."""
    os.makedirs(folder, 0o700, exist_ok=True)
    for status in (os.lstat(folder), os.stat(folder)):
        if status.st_uid not in (os.geteuid(), 0) and not status.st_mode & stat.S_ISVTX:
            raise Refusal("invalid_params", f"the socket's folder {folder} is another user's")
