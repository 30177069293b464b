"""Files beneath a folder that a hostile command may be changing: no link is ever followed."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from corral_daemon.base import limits

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
ABSENT = (FileNotFoundError, NotADirectoryError)

# A file's bytes, a link's target, or nothing.
Content = bytes | str | None


class Stamp(NamedTuple):
    mode: int
    inode: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        if stat.S_ISDIR(status.st_mode):
            return FOLDER
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_mode, status.st_ino, status.st_size, *times)


FOLDER = Stamp(stat.S_IFDIR)


class Changed(Exception):
    """A file is no longer what it was a moment ago."""


class Locked(Exception):
    """Some git holds the lock."""


class Unfit(Exception):
    """This must not reach the host. The message says why."""


def open_root(path: str) -> int:
    at = os.open("/", os.O_PATH)
    for name in filter(None, path.split("/")):
        try:
            below = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at)
        finally:
            os.close(at)
        at = below
    return at


class Tree:
    def __init__(self, root: int, prefix: str = "") -> None:
        self._root = root
        self._prefix = prefix

    @contextlib.contextmanager
    def _folder(self, path: str, *, create: bool = False, force: bool = False) -> Iterator[int]:
        at = os.open(".", _FOLDER, dir_fd=self._root)
        try:
            for name in filter(None, f"{self._prefix}/{path}".split("/")):
                try:
                    below = os.open(name, _FOLDER, dir_fd=at)
                except ABSENT as error:
                    if force and error.errno == errno.ENOTDIR:
                        os.unlink(name, dir_fd=at)
                    elif not create or error.errno == errno.ENOTDIR:
                        raise
                    below = _make_folder(at, name)
                at, above = below, at
                os.close(above)
            yield at
        finally:
            os.close(at)

    def force_folder(self, path: str) -> None:
        """Make it, in place of whatever else stands in the way."""
        with self._folder(path, create=True, force=True):
            pass

    def entries(self, path: str) -> dict[str, Stamp]:
        """By their path in the tree."""
        found = {}
        with contextlib.suppress(*ABSENT), self._folder(path) as at, os.scandir(at) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    name = f"{path}/{entry.name}" if path else entry.name
                    found[name] = Stamp.of(entry.stat(follow_symlinks=False))
        return found

    def walk(self, path: str) -> dict[str, Stamp]:
        """All beneath `path` but the folders."""
        found, todo, count = {}, [path], 0
        while todo:
            for name, stamp in self.entries(todo.pop()).items():
                count += 1
                if count > limits.GIT_FILES or name.count("/") > limits.GIT_DEPTH:
                    raise Unfit(f"{path} holds too many files, or is too deep")
                if stamp is FOLDER:
                    todo.append(name)
                else:
                    found[name] = stamp
        return found

    def stamp(self, path: str) -> Stamp | None:
        folder, name = os.path.split(path)
        with contextlib.suppress(*ABSENT), self._folder(folder) as at:
            return Stamp.of(os.lstat(name, dir_fd=at))
        return None

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[tuple[BinaryIO, Stamp]]:
        folder, name = os.path.split(path)
        with self._folder(folder) as at:
            pin = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at)
        try:
            if not stat.S_ISREG(os.fstat(pin).st_mode):
                raise Unfit("it is not a regular file")
            # Without O_NONBLOCK, a lease would hold this up.
            fd = os.open(f"/proc/self/fd/{pin}", os.O_RDONLY | os.O_NONBLOCK)
        finally:
            os.close(pin)
        with open(fd, "rb") as file:
            stamp = Stamp.of(os.fstat(fd))
            if stamp.size > limits.MIB:
                if os.lseek(fd, 0, os.SEEK_HOLE) < stamp.size:
                    raise Unfit("it is a sparse file")
                os.lseek(fd, 0, os.SEEK_SET)
            yield file, stamp

    def snapshot(self, path: str) -> tuple[bytes, Stamp] | tuple[None, None]:
        with contextlib.suppress(*ABSENT), self.open(path) as (file, stamp):
            if stamp.size > limits.GIT_FILE_BYTES:
                raise Unfit(f"it is larger than {limits.GIT_FILE_BYTES >> 20} MiB")
            return file.read(stamp.size), stamp
        return None, None

    def read(self, path: str) -> bytes | None:
        return self.snapshot(path)[0]

    def touch(self, path: str) -> bool:
        """Whether it exists."""
        folder, name = os.path.split(path)
        try:
            with self._folder(folder) as at, contextlib.suppress(PermissionError):
                os.utime(name, dir_fd=at, follow_symlinks=False)
        except ABSENT:
            return False
        return True

    def read_link(self, path: str) -> str:
        folder, name = os.path.split(path)
        with self._folder(folder) as at:
            return os.readlink(name, dir_fd=at)

    @contextlib.contextmanager
    def lock(self, path: str, deadline: float = 0) -> Iterator[None]:
        """Take the lock that git takes to change `path`."""
        folder, name = os.path.split(f"{path}.lock")
        while True:
            try:
                with self._folder(folder, create=True) as at:
                    os.close(os.open(name, _NEW, 0o644, dir_fd=at))
                break
            except (FileExistsError, FileNotFoundError):  # Git removes folders that are empty.
                if time.monotonic() >= deadline:
                    raise Locked from None
                time.sleep(0.01)
        try:
            yield
        finally:
            self.remove(f"{path}.lock")

    @contextlib.contextmanager
    def replacing(self, path: str, like: Stamp | None = None) -> Iterator[BinaryIO]:
        """The new file appears whole, or not at all."""
        with (
            self._draft(path) as (at, draft),
            open(os.open(draft, _NEW, 0o600, dir_fd=at), "wb") as file,
        ):
            yield file
            file.flush()
            os.fchmod(file.fileno(), like.mode & 0o777 | 0o400 if like else 0o644)
            if like and like.mtime:  # Git compares the index's time with that of each file.
                os.utime(file.fileno(), ns=(like.mtime, like.mtime))

    def write(self, path: str, content: Content, like: Stamp | None = None) -> None:
        if content is None:
            self.remove(path)
        elif isinstance(content, str):
            with self._draft(path) as (at, draft):
                os.symlink(content, draft, dir_fd=at)
        else:
            with self.replacing(path, like) as file:
                file.write(content)

    @contextlib.contextmanager
    def _draft(self, path: str) -> Iterator[tuple[int, str]]:
        folder, name = os.path.split(path)
        draft = f".{secrets.token_hex(8)}.lock"  # A name that git passes over.
        with self._folder(folder, create=True) as at:
            try:
                yield at, draft
                if self.stamp(path) is FOLDER and not self.walk(path):
                    self.remove_all(path)
                os.rename(draft, name, src_dir_fd=at, dst_dir_fd=at)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(draft, dir_fd=at)
                raise

    def remove(self, path: str) -> None:
        folder, name = os.path.split(path)
        with contextlib.suppress(IsADirectoryError, *ABSENT), self._folder(folder) as at:
            os.unlink(name, dir_fd=at)

    def remove_all(self, path: str) -> None:
        if self.stamp(path) is not FOLDER:
            self.remove(path)
            return
        self.walk(path)  # Refuses a depth that rmtree would not survive.
        folder, name = os.path.split(path)
        with contextlib.suppress(*ABSENT), self._folder(folder) as at:
            shutil.rmtree(name, dir_fd=at)

    def prune(self, path: str, keep: int) -> None:
        """Remove the empty folders above `path`, but for the first `keep` levels."""
        with contextlib.suppress(OSError):
            while (path := os.path.dirname(path)) and path.count("/") >= keep:
                with self._folder(os.path.dirname(path)) as at:
                    os.rmdir(os.path.basename(path), dir_fd=at)


def _make_folder(at: int, name: str) -> int:
    """With its parent's mode, as in a repository that a group shares."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=at)
    made = os.open(name, _FOLDER, dir_fd=at)
    with contextlib.suppress(OSError):
        os.fchmod(made, stat.S_IMODE(os.fstat(at).st_mode))
    return made


def as_data(stamp: Stamp) -> Stamp:
    """The mode that a command's file gets on the host."""
    return stamp._replace(mode=stamp.mode & 0o664)
