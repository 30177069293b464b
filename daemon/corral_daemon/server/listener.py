"""The daemon's socket: one daemon for each, and only the user's own clients."""

import contextlib
import fcntl
import os
import socket
import stat
import struct
import time

from corral_daemon.base.errors import Refusal

_CREDENTIALS = struct.Struct("iII")
_HANDOVER_SECONDS = 15


class AlreadyRunning(Exception):
    pass


def is_own_user(client: socket.socket) -> bool:
    raw = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


class Listener:
    def __init__(self, path: str) -> None:
        self.path = path
        _prepare_folder(os.path.dirname(path))
        self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._take_lock()
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise Refusal("invalid_params", f"{path} exists, and is not a socket")
            os.unlink(path)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(path)
        os.chmod(path, 0o600)
        self.socket.listen(socket.SOMAXCONN)
        self.socket.setblocking(False)

    def _take_lock(self) -> None:
        """The holder is a daemon that listens, is about to, or is on its way out."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket(socket.AF_UNIX) as trial:
                trial.setblocking(False)
                if trial.connect_ex(self.path) == 0:
                    raise AlreadyRunning
            time.sleep(0.01)
        raise Refusal("stopping", f"a daemon holds {self.path}.lock, and does not answer")

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        self.socket.close()
        os.close(self._lock)


def _prepare_folder(folder: str) -> None:
    """Whoever owns the folder can put a socket of their own in the daemon's place."""
    os.makedirs(folder, 0o700, exist_ok=True)
    for status in (os.lstat(folder), os.stat(folder)):
        if status.st_uid not in (os.geteuid(), 0) and not status.st_mode & stat.S_ISVTX:
            raise Refusal("invalid_params", f"the socket's folder {folder} is another user's")
