"""Answers the broker's questions about a guarded git folder (native/src/cell/broker/git)."""

import contextlib
import getpass
import glob
import hashlib
import os
import re
from functools import partial
from io import BufferedRandom
from urllib.parse import unquote

from corral_daemon.base import limits
from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import GitFolder, ResolvedPaths, private_folder
from corral_daemon.local.workspace.git import config, folders, history, index, names, state
from corral_daemon.local.workspace.git.config import Refused
from corral_daemon.local.workspace.git.folders import read_bytes, read_text
from corral_daemon.policy import defaults
from corral_native import git_index
from corral_native.cell import GitKind

# In a git folder: the gitlinks that commands took out of its index, as by switching branches.
_FORMER_GITLINKS = "corral-gitlinks"
_HOST = r"(?:(?P<user>\w[\w.-]*)@)?(?:\w[\w.-]*|\[[0-9a-f:.]+\])"
_OVER_HTTP = re.compile(r"(?:https?|git)://[\w\[]\S*")
_OVER_SSH = (
    re.compile(rf"ssh://{_HOST}(?::\d+)?(?:/(?=~))?(?P<path>[/~]\S*)"),
    re.compile(rf"{_HOST}:(?!//)(?P<path>[\w/~.]\S*)"),
)


class Guard:
    """For one view. Each method may block, and raises Refused with the reason for the user."""

    def __init__(self, paths: ResolvedPaths) -> None:
        self._paths = paths

    def read(self, path: str, file: BufferedRandom) -> bool:
        """Fills `file` with what a command is to read at `path`. False if that is the real one."""
        folder, own, name = self._locate(path)
        status = os.stat(path)
        real = read_bytes(path)
        if name == "index":
            denied = self._paths.denied_in_tree_of(own)
            shown = index.hide(real, folder.hash_size, denied) if denied else real
        else:
            shown = os.fsencode(state.rearm(os.fsdecode(real)))
        if shown == real:
            return False
        file.write(shown)
        file.seek(0)
        # Git compares the time of the index with that of each file.
        os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        return True

    def write(self, path: str, file: BufferedRandom) -> bool:
        """Checks what `file` holds, and may change that. False if `path` holds it already."""
        if self._paths.guarded_folder(path) and self._locate(path)[2].startswith("lfs/"):
            if hashlib.file_digest(file, "sha256").hexdigest() != os.path.basename(path):
                raise Refused("an LFS object must be named by the hash of its contents")
            return True
        data = file.read(limits.GIT_FILE_BYTES + 1)
        if len(data) > limits.GIT_FILE_BYTES:
            raise Refused(f"it is larger than {limits.GIT_FILE_BYTES >> 20} MiB")
        if self._paths.guarded_folder(path) and self._locate(path)[2].startswith("objects/"):
            # A partial clone marks each pack with a file whose contents are only for people.
            return path.endswith(".promisor") or self._add_pack(path, data)
        real = read_bytes(path)
        fit = data if data == real else self.fit(path, data, real)
        if fit != data:
            file.seek(0)
            file.write(fit)
            file.truncate()
        # Git writes an unchanged index to renew its time.
        return fit != real or not os.path.exists(path) or os.path.basename(path) == "index"

    def fit(self, path: str, data: bytes, real: bytes) -> bytes:
        """What is to be stored at `path`, in the place of `real`."""
        if not self._paths.guarded_folder(path):
            raise Refused("it tells the user's git where the submodule's config is")
        folder, own, name = self._locate(path)
        if name == "index":
            return self._fit_index(folder, own, data, real)
        text, real_text = os.fsdecode(data), os.fsdecode(real)
        if name in ("config", "config.worktree"):
            if not real and name != "config" and data == read_bytes(f"{folder.path}/{name}"):
                return data  # A new worktree begins with the settings of the first.
            text = config.check_change(real_text, text, partial(self._check_url, folder))
        elif names.kind_of(name) is GitKind.TODO:
            text = state.disarm(text, real_text)
        elif name in ("gitdir", "commondir", "locked"):
            self._check_worktree(own, name, text)
        else:
            state.check(name, text)
        return os.fsencode(text)

    def remove(self, path: str) -> None:
        """Raises PermissionError where git goes on without, and the user need not hear of it."""
        folder, own, name = self._locate(path)
        kind = names.kind_of(name)
        if name.endswith(".lock") or name.startswith("lfs/tmp/"):
            raise PermissionError
        if own != folder.path and self._may_remove_worktree(own):
            return
        if own == folder.path and name.startswith(("objects/", "lfs/")):
            raise Refused("the commit grant adds objects, and removes none")
        if name.partition("/")[0] in names.OPERATIONS or kind is GitKind.STATE:
            return
        if kind is GitKind.REF and "/" not in name:
            return
        if name.startswith("reftable/0x") and kind is GitKind.OBJECT:
            if os.path.basename(name) in read_text(f"{own}/reftable/tables.list").lower():
                raise Refused("it still holds refs")
            return
        if own != folder.path:
            raise Refused("it belongs to a worktree outside the writable folders")
        raise Refused("only git may remove it, under its lock")

    def _locate(self, path: str) -> tuple[GitFolder, str, str]:
        """Its git folder, that of the worktree that it belongs to, and its name in the latter."""
        folder = self._paths.guarded_folder(path)
        assert folder
        worktree, name = names.split_worktree(path[len(folder.path) + 1 :])
        return folder, os.path.join(folder.path, worktree).rstrip("/"), name.lower()

    def _add_pack(self, path: str, data: bytes) -> bool:
        """A pack's name comes from its contents, so an index that is there will do."""
        if os.path.lexists(path):
            return False
        folder = self._locate(path)[0]
        history.note_pack(folder.path, data, folder.hash_size)
        return True

    def _fit_index(self, folder: GitFolder, own: str, data: bytes, real: bytes) -> bytes:
        index.check(data, folder.hash_size)
        before = git_index.gitlinks(real, folder.hash_size)
        after = git_index.gitlinks(data, folder.hash_size)
        if after != before:
            record = f"{folder.path}/{_FORMER_GITLINKS}"
            former = set(read_bytes(record).split(b"\0"))
            main_index = read_bytes(f"{folder.path}/index")  # A new worktree has the same.
            known = former | git_index.gitlinks(main_index, folder.hash_size)
            for name in sorted(after - before):
                self._check_gitlink(own, os.fsdecode(name), was_there=name in known)
            if before - after - former:
                with contextlib.suppress(OSError):  # Then they just cannot come back.
                    folders.replace(record, b"\0".join(sorted(former | before)))
        self._check_stand_ins(folder, own, data, real)
        denied = self._paths.denied_in_tree_of(own) if folder.hides else []
        return index.unhide(data, real, folder.hash_size, denied) if denied else data

    def _check_stand_ins(self, folder: GitFolder, own: str, data: bytes, real: bytes) -> None:
        """Once it was tracked, a checkout would put the copy in the place of the real file."""
        tree = self._paths.working_trees.get(own)
        inside = [path for path in self._paths.copies if tree and within(path, tree)]
        copied = [os.fsencode(os.path.relpath(path, tree)) for path in inside]
        if not copied:
            return
        before, after = (
            {
                entry.name
                for entry in git_index.entries_within(each, folder.hash_size, copied).entries
            }
            for each in (real, data)
        )
        if after - before:
            name = os.fsdecode(min(after - before))
            raise Refused(f"{name} reads as a copy with stand-ins for its secrets, so leave it out")

    def _check_gitlink(self, own: str, name: str, *, was_there: bool) -> None:
        paths = self._paths
        tree = paths.working_trees.get(own) or _worktree_of(own)
        location = f"{tree}/{name}"
        if tree and location in paths.registered_submodules:
            its_own = (git for git, its_tree in paths.working_trees.items() if its_tree == location)
            if was_there or not paths.module_folders.isdisjoint(its_own):
                return
        if tree and was_there and not os.path.lexists(f"{location}/.git"):
            return
        raise Refused(
            f"{name} would be a new submodule or nested repository, and the user's `git status` "
            "would run its config. Leave it out, or take this step outside the sandbox"
        )

    def _check_worktree(self, own: str, name: str, text: str) -> None:
        if not self._may_remove_worktree(own):
            raise Refused("it belongs to a worktree outside the writable folders")
        if name == "commondir" and text.rstrip("\n") != "../..":
            raise Refused("a worktree must use the git folder that holds it")
        if name == "gitdir":
            # The user's `git worktree repair` and `remove` act on that path.
            pointer = os.path.join(own, text.rstrip("\n"))
            if "\0" in text or not self._is_writable_tree(os.path.dirname(pointer)):
                raise Refused("a worktree must lie in the workspace, or another writable folder")

    def _is_writable_tree(self, tree: str) -> bool:
        tree = os.path.realpath(tree)
        in_use = tree in self._paths.working_trees.values()
        return within_any(tree, self._paths.write) and not in_use

    def _may_remove_worktree(self, own: str) -> bool:
        """`git worktree prune` takes one that the sandbox hides for one that has gone."""
        tree = _worktree_of(own)
        return not tree or self._is_writable_tree(tree) or not os.path.lexists(f"{tree}/.git")

    def _check_url(self, folder: GitFolder, url: str) -> None:
        if _OVER_HTTP.fullmatch(url):
            return
        over_ssh = _OVER_SSH[0].fullmatch(url) or _OVER_SSH[1].fullmatch(url)
        if over_ssh:
            # Any name may be this machine's own.
            if over_ssh["user"] not in (None, getpass.getuser()):
                return
            bases, path = [os.path.expanduser("~")], over_ssh["path"]
        elif url.startswith("file:///") or re.fullmatch(r"[\w./][^:]*", url):
            bases, path = self._trees_of(folder), url.removeprefix("file://")
        else:
            raise Refused(f"{url!r:.200} is not an https, ssh or git URL, nor a path")
        for spelling in {path, unquote(path)}:
            for base in bases:
                place = os.path.join(base, os.path.expanduser(spelling))
                if self._can_fill(place) or self._can_fill(place.rstrip("/") + ".git"):
                    raise Refused(
                        f"commands can write in {url:.200}, and the user's `git push` would run "
                        "the hooks there. Use it with no remote, or add it outside the sandbox"
                    )

    def _trees_of(self, folder: GitFolder) -> list[str]:
        """Where the user's git may stand when it follows a relative path in the folder's config."""
        paths = self._paths
        trees = [os.path.dirname(folder.path)] if folder.path.endswith("/.git") else []
        trees += (
            t for git, t in paths.working_trees.items() if paths.guarded_folder(git) == folder
        )
        linked = map(_worktree_of, glob.glob(f"{glob.escape(folder.path)}/worktrees/*"))
        trees += (tree for tree in linked if tree and not self._is_writable_tree(tree))
        return trees or list(paths.working_trees.values())

    def _can_fill(self, path: str) -> bool:
        """Whether a command could put a repository there, unless the user granted that very one."""
        if "\0" in path or defaults.is_replaced(os.path.normpath(path)):
            return True
        paths, real = self._paths, os.path.realpath(path)
        granted = real in paths.write and real not in paths.working_trees.values()
        if not granted and within_any(real, paths.write):
            return True
        if private_folder(paths, real) and not os.path.lexists(real.removesuffix(".git")):
            return True
        # A command could change a link on the way.
        return any(
            within_any(folder, (*paths.write, "/proc")) or folder in defaults.PRIVATE_FOLDERS
            for folder in folders.changeable_steps(path)
        )


def _worktree_of(own: str) -> str | None:
    pointer = folders.read_pointer(f"{own}/gitdir")
    return os.path.normpath(os.path.dirname(pointer)) if pointer else None
