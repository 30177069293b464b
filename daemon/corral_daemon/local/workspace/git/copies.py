"""A session's private copies of git folders.

Mounts cannot keep a command from adding a `commondir`, or a link among the refs. So commands get a
copy, and the daemon carries over what is harmless. All views of a session share one copy, so that
a rebase can go on under a later approval.
"""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.workspace.git import names, objects
from corral_daemon.local.workspace.git.carry import PRIVATE, Carry
from corral_daemon.local.workspace.git.mounts import HOST_MOUNT
from corral_daemon.local.workspace.git.pair import Pair
from corral_daemon.local.workspace.git.tree import FOLDER, Changed, Tree, Unfit, open_root
from corral_daemon.policy.denial import Denial

log = logging.getLogger(__name__)

_ATTEMPTS = 5
_MAX_NOTICES = 16


class Copy:
    """Of a git folder with all that are nested in it. Its methods block."""

    def __init__(self, folder: str, host: int, path: str) -> None:
        self.folder, self.path = folder, path
        self.lock = trio.Lock()
        self.notices: dict[str, str] = {}  # Why each path did not reach the host.
        self._host = host
        self._copy = open_root(path)
        self._pairs: dict[str, Pair] = {}
        self._strangers: set[str] = set()

    def is_of(self, host: int) -> bool:
        return os.path.sameopenfile(self._host, host)

    def fill(self) -> None:
        Tree(self._copy).force_folder(HOST_MOUNT)
        try:
            self._sync()
        except (Changed, Unfit) as error:
            raise OSError(f"cannot copy {self.folder}: {error}") from None

    def sync(self) -> None:
        """What fails here stays in the copy, for the next time."""
        why = "commands keep changing it"
        for _ in range(_ATTEMPTS):
            try:
                self._sync()
                return
            except Changed:
                continue
            except (OSError, Unfit) as error:
                why = str(error)
                break
            except Exception:  # What a command left must not end the daemon.
                log.exception("cannot carry %r", self.folder)
                why = "Corral failed on what it holds"
                break
        self.notices[self.folder] = (
            f"{why}. Its changes are lost if this lasts until the session ends"
        )

    def _tell(self, path: str, why: str) -> None:
        # A flood of notices must not hide where a commit went.
        if len(self.notices) < _MAX_NOTICES or "refs/corral/rescued" in why:
            self.notices[path] = why
        else:
            self.notices.setdefault(self.folder, "more was left out than is listed")

    def _sync(self) -> None:
        self._find_pairs()
        pairs = self._pairs.values()
        # Objects are read after refs and written before them, so that no ref lacks any.
        carries = [Carry(pair, self._tell) for pair in pairs]
        for pair in pairs:
            if pair.common is pair:
                for name, why in objects.send(pair.copy, pair.host):
                    self._tell(f"{pair.path}/{name}", why)
        for carry in carries:
            carry.send()
        for pair in pairs:
            pair.fetch()

    def _find_pairs(self) -> None:
        """Only the host's folder says which submodules and worktrees there are."""
        host, copy = Tree(self._host), Tree(self._copy)
        pairs: dict[str, Pair] = {}
        strangers: set[str] = set()
        todo: list[tuple[str, Pair | None]] = [("", None)]
        for prefix, common in todo:
            pair = self._pairs.get(prefix) or Pair(
                self._host, self._copy, self.folder, prefix, common
            )
            pairs[prefix] = pair
            for nest in names.NESTS:
                path = os.path.join(prefix, nest)
                theirs = set(nested(host, path))
                todo += [(each, pair if nest == "worktrees" else None) for each in sorted(theirs)]
                strangers.update(nested(copy, path, theirs))
        for prefix in self._pairs.keys() - pairs.keys():
            copy.remove_all(prefix)
        for prefix in strangers - pairs.keys() - self._pairs.keys() - self._strangers:
            self._tell(f"{self.folder}/{prefix}", PRIVATE)
        self._pairs, self._strangers = pairs, strangers

    def close(self) -> None:
        os.close(self._host)
        os.close(self._copy)


def nested(tree: Tree, path: str, known: Iterable[str] = ()) -> Iterator[str]:
    """The git folders beneath `path`. A submodule's name may hold slashes."""
    for name, stamp in tree.entries(path).items():
        if stamp is not FOLDER or name in known:
            continue
        if tree.stamp(f"{name}/HEAD") not in (None, FOLDER):
            yield name
        elif name.count("/") < limits.GIT_DEPTH:
            yield from nested(tree, name, known)


class Mounted:
    """The copies that one view shows."""

    def __init__(self, copies: list[Copy]) -> None:
        self._copies = copies
        self.paths = {copy.folder: copy.path for copy in copies}

    async def sync(self) -> None:
        """Carry changes both ways. It is not cancelled: a commit must not be left behind."""
        with trio.CancelScope(shield=True):
            for copy in self._copies:
                async with copy.lock:
                    if copy.path:
                        await trio.to_thread.run_sync(copy.sync)

    def take_notices(self) -> Iterator[Denial]:
        for copy in self._copies:
            while copy.notices:
                path = next(iter(list(copy.notices)))
                yield Denial("git", path, copy.notices.pop(path), None)


class Copies:
    def __init__(self, beside: str | None) -> None:
        """They lie next to the folder `beside`, where no command can reach them."""
        self._beside = beside
        self._holder: str | None = None
        self._copies: list[Copy] = []

    async def mount(self, folders: Iterable[str]) -> Mounted | None:
        if self._beside is None or not folders:
            return None
        mounted = Mounted([await self._copy_of(folder, self._beside) for folder in folders])
        await mounted.sync()
        return mounted

    async def _copy_of(self, folder: str, beside: str) -> Copy:
        with contextlib.ExitStack() as undo:
            host = open_root(folder)
            undo.callback(os.close, host)
            for copy in self._copies:
                if copy.folder == folder and copy.is_of(host):
                    return copy
            if len(self._copies) >= limits.GIT_COPIES:
                most = f"{limits.GIT_COPIES} git folders"
                raise Refusal("limit", f"this session has committed to {most}. Open a new one")
            self._holder = self._holder or tempfile.mkdtemp(dir=os.path.dirname(beside))
            copy = Copy(folder, host, tempfile.mkdtemp(dir=self._holder))
            undo.pop_all()
            undo.callback(copy.close)
            await trio.to_thread.run_sync(copy.fill)
            undo.pop_all()
        self._copies.append(copy)
        return copy

    async def aclose(self) -> None:
        """Every command is gone."""
        last = Mounted(self._copies)
        await last.sync()
        for notice in last.take_notices():
            log.warning("%r did not reach the host: %r", notice.target, notice.evidence)
        for copy in self._copies:
            async with copy.lock:
                copy.close()
                copy.path = ""
        self._copies = []
        if holder := self._holder:
            self._holder = None
            await trio.to_thread.run_sync(_discard, holder)


def _discard(holder: str) -> None:
    """Commands may have left folders of any mode and depth, so each is first moved to the top."""
    with contextlib.suppress(OSError):
        todo = [entry.path for entry in os.scandir(holder)]
        for folder in todo:
            os.chmod(folder, 0o700)
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    os.chmod(entry.path, 0o700)
                    todo.append(f"{holder}/{len(todo)}")
                    os.rename(entry.path, todo[-1])
    shutil.rmtree(holder, ignore_errors=True)
