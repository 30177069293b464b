"""apply_patch as a program, which scripts run inside the sandbox. bundle.py ships it there.

It plans a patch as the tool does. To the daemon it is one more command, so the kernel confines it,
and undo records what it changes.
"""

import contextlib
import errno
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from corral_daemon.base.text import visible
from corral_daemon.executor.files import CHANGED, Change, FileStatus
from corral_daemon.handlers.patch import language
from corral_daemon.handlers.patch.language import PatchError
from corral_daemon.handlers.patch.pacing import Pacing, Pause, no_pause
from corral_daemon.handlers.patch.plan import Planner

T = TypeVar("T")

_USAGE = "Usage: apply_patch 'PATCH', or give the patch on standard input"


def main() -> int:
    arguments = sys.argv[1:]
    if len(arguments) > 1 or (not arguments and os.isatty(0)):
        return _fail(_USAGE, 2)
    data = sys.stdin.buffer.read() if arguments in ([], ["-"]) else os.fsencode(arguments[0])
    if not data.strip():
        return _fail(_USAGE, 2)
    try:
        operations = language.parse(data.decode()).operations
        if not operations:
            return _fail("patch rejected: empty patch")
        # The session's patches take turns, so that none overwrites what another has just changed.
        fcntl.flock(os.open(os.path.dirname(sys.argv[0]), os.O_RDONLY), fcntl.LOCK_EX)
        planner = Planner(_Files(), os.getcwd(), Pacing(_at_once, _no_checkpoint))
        _result(planner.locate(operations))
        changes = _result(planner.plan())
    except (PatchError, UnicodeDecodeError, OSError) as error:
        return _fail(f"apply_patch verification failed: {error}")
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # So as not to stop halfway.
    problems = _Transaction().run(changes)
    if problems:
        return _fail("\n".join(problems))
    with contextlib.suppress(BrokenPipeError):  # The patch is applied all the same.
        os.write(1, "\n".join([*language.summary(operations), ""]).encode())
    return 0


def _fail(message: str, status: int = 1) -> int:
    sys.stderr.buffer.write(f"{message}\n".encode(errors="replace"))
    return status


async def _at_once(work: Callable[[Pause], T]) -> T:
    return work(no_pause)


async def _no_checkpoint() -> None:
    pass


def _result(coroutine: Coroutine[Any, Any, T]) -> T:
    """Nothing here ever waits, so it needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("the planner waited")


def _status(path: str) -> FileStatus:
    found = os.lstat(path)
    link = os.readlink(path) if stat.S_ISLNK(found.st_mode) else None
    identity = found.st_dev, found.st_ino
    return FileStatus(found.st_mode, found.st_size, found.st_mtime_ns, *identity, link)


class _Files:
    async def status(self, path: str) -> FileStatus:
        return _status(path)

    async def read(self, path: str, limit: int, *, follow: bool = True) -> bytes:
        with open(path, "rb") as file:
            return file.read(limit)


class _Transaction:
    """Makes each change in a way that it can take back, and deletes only at the very end."""

    def __init__(self) -> None:
        self._undo: list[tuple[str, Callable[[], object]]] = []
        self._deleted: list[str] = []

    def run(self, changes: list[Change]) -> list[str]:
        """What went wrong, for the model."""
        for change in changes:
            try:
                self._make(change)
            except OSError as error:
                path = visible(change.target or change.source or "")
                return [f"Failed to write file {path}: {error.strerror}", *self._roll_back()]
        for path in self._deleted:
            with contextlib.suppress(OSError):
                os.unlink(path)
        return []

    def _roll_back(self) -> list[str]:
        left = []
        for path, undo in reversed(self._undo):
            try:
                undo()
            except OSError:
                left.append(f"Could not undo the change to {visible(path)}")
        return [*left, "No other file was changed." if left else "No file was changed."]

    def _make(self, change: Change) -> None:
        source, target, mode = change.source, change.target, change.mode
        if source and _status(source) != change.status:
            raise OSError(errno.EBUSY, CHANGED)
        for folder in change.folders:
            self._make_folder(folder)
        if source and target and (source == target or self._moved(source, target)):
            self._rewrite(target, change.old or b"", change.new)
            return
        if source:
            aside = f"{os.path.dirname(source)}/.corral-{os.urandom(6).hex()}"
            self._rename(source, aside)
            self._deleted.append(aside)
            mode = change.status.mode & 0o777 if change.status else None
        if target:
            self._create(target, change.new, mode)

    def _make_folder(self, path: str) -> None:
        os.mkdir(path)
        self._undo.append((path, lambda: os.rmdir(path)))

    def _rename(self, source: str, target: str) -> None:
        os.rename(source, target)
        self._undo.append((source, lambda: os.rename(target, source)))

    def _moved(self, source: str, target: str) -> bool:
        """False if the two are on different mounts."""
        try:
            self._rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    def _create(self, path: str, data: bytes, mode: int | None) -> None:
        with open(path, "xb") as file:
            self._undo.append((path, lambda: os.unlink(path)))
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)

    def _rewrite(self, path: str, old: bytes, new: bytes) -> None:
        """Never shorter until it is whole, so that a full disk has room for the old contents."""

        def write(data: bytes) -> None:
            with open(path, "r+b") as file:
                file.write(data)
                file.truncate()

        open(path, "r+b").close()  # If this is denied, there is nothing to undo.
        self._undo.append((path, lambda: write(old)))
        write(new)
