"""Moves new objects to the host. The copy borrows all the others, so their number costs nothing."""

import contextlib
import os
import re
from collections.abc import Iterator

from corral_daemon.local.workspace.git.tree import ABSENT, FOLDER, Changed, Tree, Unfit, as_data

ALTERNATES = "objects/info/alternates"
_FAN_OUT = re.compile(r"objects/[0-9a-f]{2}")
_LOOSE = re.compile(r"objects/../([0-9a-f]{38}|[0-9a-f]{62})")
_PACK_INDEX = re.compile(r"(objects/pack/\w+-[0-9a-f]{40,64})\.idx")
# Git takes a pack into use when its index appears.
_PACK_PARTS = (".pack", ".rev", ".promisor", ".mtimes", ".idx")


def send(copy: Tree, host: Tree) -> Iterator[tuple[str, str]]:
    """Adds, and never replaces. Yields what is refused, with the reason."""
    names = list(_new(copy))
    for name in names:
        try:
            add(copy, name, host, name)
        except Unfit as error:
            yield name, str(error)
    # Only now: a git that is running must find each object on one side or the other.
    for name in reversed(names):
        copy.remove_all(name)


def is_name(name: str) -> bool:
    """Whether it is that of a loose object, or of a part of a pack."""
    stem, suffix = os.path.splitext(name)
    if suffix in _PACK_PARTS:
        return bool(_PACK_INDEX.fullmatch(f"{stem}.idx"))
    return bool(_LOOSE.fullmatch(name))


def add(copy: Tree, draft: str, host: Tree, name: str) -> None:
    with contextlib.ExitStack() as stack:
        try:
            source, stamp = stack.enter_context(copy.open(draft))
        except ABSENT:
            raise Changed from None  # It is being packed.
        if host.touch(name):  # Or the host's gc could take it for old rubbish.
            return
        with host.replacing(name, as_data(stamp)._replace(mtime=0)) as target:
            left = stamp.size
            while left and (sent := os.sendfile(target.fileno(), source.fileno(), None, left)):
                left -= sent
            if name.startswith("objects/pack/"):
                os.fsync(target.fileno())


def _new(copy: Tree) -> Iterator[str]:
    for folder, stamp in copy.entries("objects").items():
        if stamp is FOLDER and _FAN_OUT.fullmatch(folder):
            yield from filter(_LOOSE.fullmatch, copy.entries(folder))
    packs = copy.entries("objects/pack")
    for match in filter(None, map(_PACK_INDEX.fullmatch, packs)):
        yield from (match[1] + part for part in _PACK_PARTS if match[1] + part in packs)
