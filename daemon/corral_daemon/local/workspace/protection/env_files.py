"""Tells the user's `.env` files, which read with stand-ins, from those that commands made.

Who made a path says little: an agent copies `.env.example`, and the user then fills in real keys.
So it is the contents that are marked as a command's, and any edit by the user ends that. The same
goes for a repository's config, where a remote's URL or a header may hold a token.
"""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Sequence

from corral_daemon.local.workspace.git import history
from corral_daemon.local.workspace.protection.entries import Contents
from corral_daemon.local.workspace.protection.store import Store
from corral_daemon.local.workspace.protection.writers import Writer
from corral_daemon.policy.secrets.files import with_stand_ins

_MADE = "made by a command"
# A dev server is always busy, and must not be taken for the author of what the user saves.
_AUTHOR_SECONDS = 30


def rewrite(data: bytes) -> bytes | None:
    """None if it holds no secret."""
    copy = with_stand_ins(data)
    return None if copy == data else copy


def is_users_secret(store: Store, data: bytes) -> bool:
    digest = hashlib.sha256(data).digest()
    return rewrite(data) is not None and not store.is_marked(_MADE, digest)


class SecretFiles:
    """Those of one kind. `rewrite` gives what commands read of one, or None if it has no secret."""

    def __init__(self, store: Store, rewrite: Callable[[bytes], bytes | None]) -> None:
        # The user's that may hold secrets, each with the ids that git would give it.
        self.secret: dict[str, tuple[bytes, ...]] = {}
        self._store = store
        self._rewrite = rewrite

    def update(
        self, path: str, now: Contents | None, writers: Sequence[Writer], ending: Writer | None
    ) -> None:
        was_secret = self.secret.pop(path, None) is not None
        if now is None or not (stat.S_ISREG(now.mode) or stat.S_ISLNK(now.mode)):
            return
        is_link = stat.S_ISLNK(now.mode)
        if not is_link and now.data is not None and self._rewrite(now.data) is None:
            return
        fact = (_MADE, path, now.digest) if is_link else (_MADE, now.digest)
        # A command that was granted the real file does not make it its own by editing it.
        if not was_secret and any(_is_author(each, path, now, ending) for each in writers):
            self._store.mark(*fact)
        elif not self._store.is_marked(*fact):
            data = None if is_link else now.data
            self.secret[path] = tuple(history.object_id(data, n) for n in (20, 32)) if data else ()


def _is_author(writer: Writer, path: str, now: Contents, ending: Writer | None) -> bool:
    is_new = not writer.has_reported and time.time() - writer.began < _AUTHOR_SECONDS
    # Moving a folder makes new paths, and no new contents.
    is_written = now.changed > writer.began - 0.02
    is_able = writer.can_write(path) and path not in writer.rights.write
    return (writer is ending or is_new) and is_written and is_able


def untracked(secret: dict[str, tuple[bytes, ...]], guarded: str | None) -> dict[str, str]:
    """Each file with its working tree, or "". `guarded` is a tree whose index the user controls.

    Any other index may be a command's work, and counts only if it has the real contents already.
    """
    trees = {path: _tree_of(path) for path in secret}
    ids: dict[str, bytes] = {}
    for tree in set(trees.values()) - {""}:
        ids |= history.tracked(tree, [path for path in secret if trees[path] == tree])
    return {
        path: tree
        for path, tree in trees.items()
        if not (path in ids and (tree == guarded or ids[path] in secret[path]))
    }


def _tree_of(path: str) -> str:
    while path := path.rpartition("/")[0]:
        if os.path.lexists(f"{path}/.git"):
            break
    return path
