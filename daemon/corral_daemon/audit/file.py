"""The audit log's file: its rotation, and the hashes that chain each write to those before it.

Several daemons may share the file. One straight chain would need a lock and a read of the file's
end for each write, and a command waits for that write. So a write names a list of earlier ones. A
daemon that finds the file as it left it names only its own last write, with no lock. Otherwise it
reads the end, and names every write there that none has named yet. Two writes that race thus fork
the chain, and the next one joins it again.

client/corral/cli/audit/verify.py checks the chain, and docs/reference/audit-log.md specifies it.
"""

import contextlib
import fcntl
import os
import re
import stat
from hashlib import blake2b

from corral_daemon.base import limits

_SEAL = re.compile(rb',"prev":\[([0-9a-f",]*)\],"hash":("[0-9a-f]{32}")\}\n')
_TAIL_BYTES = 16 * limits.KIB


class LogFile:
    """Call `catch_up` unless `is_as_left`, and then `append`. After any error, `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.generation = 0  # Counts the files that have been opened.
        self._name = os.fsencode(path)
        self._fd = -1
        self._inode = self._size = -1  # As the last write left them.
        self._locked = False
        self._prev = b""  # The hashes that the next write names: the inside of a JSON list.
        self._unsealed = b""  # What lies before the next write, and no hash covers yet.
        self._mend = b""  # A torn line must not take the next one with it.

    def is_as_left(self) -> bool:
        try:
            status = os.stat(self._name)
        except OSError:
            return False
        return status.st_size == self._size < limits.AUDIT_BYTES and status.st_ino == self._inode

    def append(self, lines: bytes) -> None:
        """One write, whose last line gets the fields `prev` and `hash`."""
        body = b'%b%b,"prev":[%b],"hash":' % (self._mend, lines[:-2], self._prev)
        # On cold caches this takes half the time of SHA-256, which goes through OpenSSL.
        own = b'"%b"' % blake2b(self._unsealed + body, digest_size=16).hexdigest().encode()
        data = b"%b%b}\n" % (body, own)
        written = os.write(self._fd, data)
        while written < len(data):  # The next write says why that one stopped.
            written += os.write(self._fd, data[written:])
        self._size += written
        self._prev = own
        if self._locked:
            self._unsealed = self._mend = b""
            self._unlock()

    def catch_up(self, *, after_failure: bool) -> bool:
        """Takes the lock until the next append. True if that will be the first after a rotation."""
        self._open_current()
        if self._size >= limits.AUDIT_BYTES:
            self._rotate()
            self._open_current()
        if self._size:
            self._read_end(after_failure)
            return False
        with contextlib.suppress(FileNotFoundError), open(f"{self.path}.1", "rb") as older:
            size = os.fstat(older.fileno()).st_size
            self._name_ends(_tail(older.fileno(), size))
            return True
        return False

    def close(self) -> None:
        self._unsealed = self._mend = b""
        if self._fd >= 0:
            with contextlib.suppress(OSError):
                self._unlock()
            with contextlib.suppress(OSError):
                os.close(self._fd)
        self._fd = self._inode = -1

    def _unlock(self) -> None:
        self._locked = False
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def _open_current(self) -> None:
        """Locks the file that is at the path now."""
        while True:
            if self._fd < 0:
                os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
                self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
                self.generation += 1
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self._locked = True
            status = os.fstat(self._fd)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(status, os.stat(self.path)):
                    break
            if status.st_size >= limits.AUDIT_BYTES:
                # It was rotated, and may be long gone. Any other file should be missed.
                self._prev = b""
            self.close()
        if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
            os.fchmod(self._fd, 0o600)
        self._inode, self._size = status.st_ino, status.st_size

    def _rotate(self) -> None:
        for number in range(limits.AUDIT_FILES - 1, 0, -1):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self.path}.{number}", f"{self.path}.{number + 1}")
        os.rename(self.path, f"{self.path}.1")

    def _read_end(self, after_failure: bool) -> None:
        while True:
            tail = _tail(self._fd, self._size)
            if self._name_ends(tail) == len(tail):
                return
            # Another daemon's write may be half done. This waits for it, as it takes the inode's
            # lock. Its next write may begin at once, so only an end that has not moved is torn.
            with contextlib.suppress(PermissionError):  # The file may be append-only.
                os.fchmod(self._fd, 0o600)
            seen, self._size = self._size, os.fstat(self._fd).st_size
            if self._size == seen:
                break
        mend = b"" if tail.endswith(b"\n") else b"\n"
        unsealed = tail[self._name_ends(tail + mend) :]
        # A torn write is taken into the next hash, and so are records of version 1. Whole records
        # of this version have lost their hash in some other way, which must stay to be found.
        last_line = unsealed[:-1].rpartition(b"\n")[2]
        if unsealed and (mend or after_failure or not last_line.startswith(b'{"v":2,')):
            self._unsealed, self._mend = unsealed, mend
        elif mend:
            self._size += os.write(self._fd, mend)

    def _name_ends(self, tail: bytes) -> int:
        """Adds the writes in `tail` that none has named to `_prev`. Returns where the last ends."""
        ends = dict.fromkeys(self._prev.split(b",") if self._prev else ())
        position = 0
        for seal in _SEAL.finditer(tail):
            for named in seal[1].split(b","):
                ends.pop(named, None)
            ends[seal[2]] = None
            position = seal.end()
        self._prev = b",".join(ends)
        return position


def _tail(fd: int, size: int) -> bytes:
    """The file's end, from somewhere before its last hash. All of it, if it has none."""
    length = _TAIL_BYTES
    while True:
        tail = os.pread(fd, min(length, size), max(size - length, 0))
        if length >= min(size, 2 * limits.AUDIT_BYTES) or _SEAL.search(tail):
            return tail
        length *= 64
