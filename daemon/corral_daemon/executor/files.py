"""The files of an environment, as the file tools see them.

The files may be on another machine, so only plain values pass: no descriptor, and nothing that
describes the daemon's own host. For the same reason a patch is handed over whole. Only the side
that has the files can undo it after a failure, or after the daemon has been killed.
"""

import stat
from typing import Any, NamedTuple, Protocol

from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile

CHANGED = "it changed while the patch was being applied"


class FileStatus(NamedTuple):
    """What a path itself is. A file whose status is still equal counts as unchanged."""

    mode: int
    size: int
    modified_ns: int
    device: int
    inode: int
    link: str | None = None  # Where a symbolic link points.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Entry(NamedTuple):
    name: str
    status: FileStatus


class Piece(NamedTuple):
    data: bytes
    eof: bool
    inode: int  # By which the reader of several pieces can tell that the file was replaced.


class Write(NamedTuple):
    path: str
    removes: bool = False  # The file is to be deleted or moved away, which changes its folder.
    whole_tree: bool = False  # So is all that lies beneath it.


class WriteCheck(NamedTuple):
    denials: list[Denial]
    readable: bool  # Whether all the denied paths can at least be read.


class Change(NamedTuple):
    """One file's part in a patch. With no source it is added, and with no target deleted."""

    source: str | None
    target: str | None
    status: FileStatus | None = None  # The source's, from before it was read.
    old: bytes | None = None  # The source's contents. A deletion can do without them.
    new: bytes = b""
    folders: tuple[str, ...] = ()  # To make first, outermost first.
    mode: int | None = None  # For an added file, in place of what the umask gives.

    def writes(self) -> list[Write]:
        writes = []
        if self.source:
            writes.append(Write(self.source, removes=self.source != self.target))
        if self.target and self.target != self.source:
            writes.append(Write(self.target))
        return writes


class Applied(NamedTuple):
    modes: dict[str, int]  # Of the files that were made, by path.
    protected: list[str]  # Protected names that did not exist before, and now do.
    left: list[str]  # Deleted files that were renamed, but could not be removed.


class WriteError(Exception):
    """A patch failed, and has been undone but for `left`."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(path, why)
        self.path = path
        self.why = why
        self.left: list[str] = []
        self.originals: str | None = None  # Where the user finds what those paths held.


class Files(Protocol):
    """Files under one profile, for one operation at a time. Paths are absolute.

    Operations raise OSError, with the path, as the system call would for a command. The paths given
    to `check_writes`, and to what changes files, have no link or `..` in them, but for a link that
    is to be deleted or moved.
    """

    @property
    def profile(self) -> Profile: ...

    @property
    def confined(self) -> bool: ...

    @property
    def enforced(self) -> dict[str, Any]:
        """The `sandbox` field of a result."""

    async def status(self, path: str, *, follow: bool = False) -> FileStatus:
        """`follow` is about a link in the last part of `path`."""

    async def locate(self, path: str, *, follow: bool) -> str:
        """With its links resolved, as commands see them. Missing names are taken as written."""

    async def entries(self, path: str) -> list[Entry]:
        """Sorted by name. Refuses a folder that has more than the limit."""

    async def read(self, path: str, limit: int, *, follow: bool = True) -> bytes:
        """The first `limit` bytes of a regular file."""

    async def read_at(self, path: str, offset: int, limit: int) -> Piece:
        """Of a regular file. It has fewer than `limit` bytes only at the end."""

    async def check_read(self, path: str) -> Denial | None:
        """Why the profile forbids it, if it does, with the smallest grant."""

    async def check_writes(self, writes: list[Write]) -> WriteCheck:
        """What the profile forbids of these, each with the smallest grant. Changes nothing."""

    async def apply(self, changes: list[Change]) -> Applied:
        """Make all of the changes in order, or none. Raises WriteError.

        It fails if `check_writes` would deny a path, if a source has changed since it was read, or
        if a target exists. A cancel undoes it, or else comes too late and is not raised. If the
        executor is killed meanwhile, the next one undoes or finishes it before anything else runs.
        """

    async def write(self, path: str, data: bytes, *, append: bool, mode: int | None) -> None:
        """Makes missing folders. On a full disk, the file keeps what it had."""

    async def make_folder(self, path: str) -> None:
        """With the missing ones above it."""

    async def remove(self, path: str, *, recursive: bool) -> None:
        """Without `recursive`, a folder must be empty."""

    async def move(self, source: str, target: str, *, overwrite: bool) -> None:
        """A rename, which fails between two mounts."""

    def take_notices(self) -> list[str]:
        """Sentences about the workspace that no result has shown yet, as after such a kill.

        It may still be called once the files are closed.
        """
