"""What protection keeps in the state folder: files that were set aside, marks, and ledgers.

None of it is needed while the daemon lives, so a full disk lifts no protection.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator

from corral_daemon.base import limits
from corral_daemon.local.workspace.protection import entries
from corral_daemon.local.workspace.protection.entries import Contents

_CLAIM_BYTES = 4096
_WORD = "notice"
_DAY = 86_400
_UNUSED_DAYS = 365  # After which a mark or a ledger goes.


def _key(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:32]


class Store:
    def __init__(self, state: str) -> None:
        self.state = state
        self._folder = f"{state}/protection"
        self._unsaved: set[str] = set()  # Marks for which the disk had no room.
        self._is_pruned = False

    # A mark is a fact that later daemons must know, such as who made a file.

    def mark(self, *fact: str | bytes) -> None:
        try:
            os.makedirs(self._folder, exist_ok=True)
            os.close(os.open(f"{self._folder}/{_key(*fact)}", os.O_CREAT, 0o600))
        except OSError:
            self._unsaved.add(_key(*fact))

    def unmark(self, *fact: str | bytes) -> None:
        self._unsaved.discard(_key(*fact))
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{_key(*fact)}")

    def is_marked(self, *fact: str | bytes) -> bool:
        path = f"{self._folder}/{_key(*fact)}"
        with contextlib.suppress(OSError):
            os.utime(path)
        return _key(*fact) in self._unsaved or os.path.exists(path)

    def new_place(self) -> str:
        """For the files that one look sets aside."""
        return f"{self.state}/set-aside/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def set_aside(self, path: str, contents: Contents, target: str, refuge: str) -> str:
        """Gives where it went: to `target`, or else into the folder `refuge` under a new name."""
        name = os.path.basename(path)
        with entries.parent_of(path) as folder:
            try:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                try:
                    os.rename(name, target, src_dir_fd=folder)
                except OSError as error:
                    if error.errno != errno.EXDEV or contents.data is None:
                        raise
                    entries.write(os.path.realpath(target), contents.mode, contents.data)
                    os.unlink(name, dir_fd=folder)
            except OSError:
                target = f"{refuge}/{name[:200]}.corral-set-aside-{secrets.token_hex(3)}"
                with entries.parent_of(target) as beside:
                    os.rename(name, os.path.basename(target), src_dir_fd=folder, dst_dir_fd=beside)
        return target

    def prune(self) -> None:
        if self._is_pruned:
            return
        self._is_pruned = True
        ages = {f"{self.state}/set-aside": limits.SET_ASIDE_DAYS, self._folder: _UNUSED_DAYS}
        for folder, days in ages.items():
            with contextlib.suppress(OSError), os.scandir(folder) as found:
                for entry in found:
                    if entry.stat().st_mtime < time.time() - days * _DAY:
                        (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)

    def ledger_folder(self, root: str) -> str:
        return f"{self._folder}/{_key('ledgers', root)}"


class Ledger:
    """One daemon's word on one root, for whoever finds that the daemon has died.

    It has the files that the user chose, and a claim: which commands were at work, and until when.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = f"{folder}/{secrets.token_hex(6)}"
        self._fd: int | None = None
        self._word: list[str] = []
        self.is_claimed = False

    def save(self, trusted: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._fd is None:
                os.makedirs(self._folder, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                os.pwrite(self._fd, bytes(_CLAIM_BYTES), 0)
            os.pwrite(self._fd, _framed(trusted), _CLAIM_BYTES)

    def claim(self, claim: bytes) -> None:
        """An empty one ends it."""
        self.is_claimed = bool(claim)
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._fd, _framed(claim)[:_CLAIM_BYTES], 0)

    def leave_word(self, notice: str) -> None:
        """For the next daemon's first call."""
        with contextlib.suppress(OSError), open(f"{self._folder}/{_WORD}", "wb") as file:
            file.write(os.fsencode(notice))

    def take_word(self) -> list[str]:
        word, self._word = self._word, []
        return word

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            if not self.is_claimed:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
                    os.rmdir(self._folder)
            os.close(fd)

    @contextlib.contextmanager
    def of_the_dead(self) -> Iterator[list[tuple[bytes, bytes]]]:
        """The claim and the files of each. They are removed once the block has dealt with them."""
        dead = {}
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                os.makedirs(self._folder, exist_ok=True)
                folder = os.open(self._folder, os.O_DIRECTORY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
                for path in (f"{self._folder}/{name}" for name in os.listdir(self._folder)):
                    with contextlib.suppress(OSError), open(path, "rb") as file:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        data = file.read()
                        dead[path] = _unframed(data[:_CLAIM_BYTES]), _unframed(data[_CLAIM_BYTES:])
                        if os.path.basename(path) == _WORD:
                            self._word.append(os.fsdecode(data))
            yield list(dead.values())
            for path in dead:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _unframed(data: bytes) -> bytes:
    return data[4 : 4 + int.from_bytes(data[:4])]
