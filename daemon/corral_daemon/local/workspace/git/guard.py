"""The commit grant on a brokered host, where no copy can be mounted over a git folder.

Commands write only git's drafts there, such as `index.lock`. When one is to be put in place, the
broker asks the daemon, which checks it as it would a file of a copy.
"""

import contextlib
import errno
import fnmatch
import functools
import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator

import trio

from corral_daemon.base.ostext import within
from corral_daemon.local.workspace.git import carry, index, names, objects
from corral_daemon.local.workspace.git.copies import nested
from corral_daemon.local.workspace.git.names import Kind
from corral_daemon.local.workspace.git.tree import Changed, Tree, Unfit, as_data, open_root
from corral_daemon.policy.denial import Denial
from corral_native import cell
from corral_native.watch import Watch

log = logging.getLogger(__name__)

_MAX_NOTICES = 16


class Guard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each git folder, the gitlinks that its index has held.
        self._gitlinks: dict[str, set[bytes]] = {}
        self._notices: dict[str, str] = {}
        # Those that commands have begun or moved on: the git folder, and the name in it.
        self._operations: set[tuple[str, str]] = set()

    def cover(self, folders: Iterable[str], watch: Watch) -> list[str]:
        """`folders`, and those of their submodules and worktrees."""
        found = list(folders)
        for folder in found:
            self._gitlinks.setdefault(folder, set())
            with _opened(folder) as tree:
                for nest in names.NESTS:
                    inner = [f"{folder}/{name}" for name in nested(tree, nest)]
                    for parent in {f"{folder}/{nest}", *map(os.path.dirname, inner)}:
                        watch.add(parent, entries=True)
                    found += inner
        return found

    async def sync(self) -> None:
        """Each change is made at once, so this only tells of the operations left unfinished."""
        while self._operations:
            folder, name = self._operations.pop()
            with contextlib.suppress(OSError), _opened(folder) as tree:
                if tree.stamp(name):
                    self._tell(f"{folder}/{name}", carry.in_progress(tree, name))

    def take_notices(self) -> Iterator[Denial]:
        for path in list(self._notices):
            yield Denial("git", path, self._notices.pop(path), None)

    def answer(self, question: cell.Message) -> None:
        if question.fd is not None:
            work = functools.partial(self._answer, question, socket.socket(fileno=question.fd))
            trio.lowlevel.start_thread_soon(work, lambda _: None)

    def _answer(self, question: cell.Message, asker: socket.socket) -> None:
        length, moving = question.values[:2]
        draft, target = map(os.fsdecode, (question.text[:length], question.text[length:]))
        error = errno.EPERM
        with asker, self._lock:
            try:
                self._change(draft, target, moving=bool(moving))
                error = 0
            except Unfit as why:
                self._tell(target, str(why))
            except Changed:
                error = errno.ENOENT
            except OSError as failure:
                error = failure.errno or errno.EIO
            except Exception:  # What a command wrote must not pass in silence.
                log.exception("cannot check %r", target)
            with contextlib.suppress(OSError):
                cell.send(asker, cell.Type.DONE, (error,))

    def _tell(self, path: str, why: str) -> None:
        if len(self._notices) < _MAX_NOTICES:
            self._notices[path] = why

    def _change(self, draft: str, target: str, *, moving: bool) -> None:
        """With no draft, `target` is to be removed, or is state that the broker has just made."""
        folder = max((f for f in list(self._gitlinks) if within(target, f)), key=len)
        if draft and not within(draft, folder):
            raise OSError(errno.EXDEV, draft)
        draft, name = draft[len(folder) + 1 :], target[len(folder) + 1 :]
        if not draft and any(fnmatch.fnmatchcase(name, each) for each in names.SHADOWED):
            if names.kind_of(name) is Kind.OPERATION:
                self._operations.add((folder, name.partition("/")[0]))
            return
        with _opened(folder) as tree, contextlib.ExitStack() as afterwards:
            if moving:  # Even if it is refused: the command has given it up.
                afterwards.callback(tree.remove, draft)
            if objects.is_name(name):
                if not draft:
                    raise Unfit("the grant adds objects, and removes none")
                objects.add(tree, draft, tree, name)
            elif names.kind_of(name) in names.CARRIED:
                self._write(tree, folder, draft, name)
            else:
                raise Unfit("the grant does not cover it")

    def _write(self, tree: Tree, folder: str, draft: str, name: str) -> None:
        data, stamp = tree.snapshot(draft) if draft else (None, None)
        if draft and not stamp:
            raise Changed
        carry.check(name, data)
        # Git holds the lock of what it removes. `rm -r .git` does not.
        if not draft and names.kind_of(name) is not Kind.STATE and not tree.stamp(f"{name}.lock"):
            raise Unfit("only git may remove it")
        if name == "index" and data is not None:
            data = self._fit_index(tree, folder, data)
        tree.write(name, data, stamp and as_data(stamp))

    def _fit_index(self, tree: Tree, folder: str, data: bytes) -> bytes:
        algorithm = _algorithm(folder)
        new, known = index.parse(data, algorithm), self._gitlinks[folder]
        if old := tree.read("index"):
            known |= index.parse(old, algorithm).gitlinks()
        added = new.gitlinks() - known
        data = index.for_host(data, new, algorithm, added)
        if added:
            self._tell(f"{folder}/index", carry.without_gitlinks(added))
        return data


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[Tree]:
    root = open_root(folder)
    try:
        yield Tree(root)
    finally:
        os.close(root)


def _algorithm(folder: str) -> str:
    with _opened(folder) as tree:
        common = os.fsdecode(tree.read("commondir") or b".").rstrip("\n")
    with _opened(os.path.realpath(os.path.join(folder, common))) as tree:
        return index.algorithm_of(tree.read("config") or b"")
