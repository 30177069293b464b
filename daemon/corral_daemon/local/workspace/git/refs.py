"""Carries changes of refs to the host by value, as either side may have packed them meanwhile."""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from corral_daemon.local.workspace.git.tree import FOLDER, Locked, Stamp, Tree, Unfit

PACKED = "packed-refs"
_ID = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_OBJECT = re.compile(_ID)
_PACKED_LINE = re.compile(rb"(?m)^(%b) (.+)\n(?:\^%b\n)?" % (_ID, _ID))
_BAD_NAME = re.compile(r"[\0- \x7f~^:?*[\\]|\.\.|@\{|/[./]|\.lock(/|\Z)|[./]\Z")


class Move(NamedTuple):
    """Each is an object's id, `ref: NAME`, or None where the ref does not exist."""

    old: bytes | None
    new: bytes | None


class Failure(Enum):
    LOCKED = auto()
    CONFLICT = auto()


def is_name(name: str) -> bool:
    return name.startswith("refs/") and len(name) < 1024 and not _BAD_NAME.search(name)


def is_object(value: bytes | None) -> bool:
    return bool(value and _OBJECT.fullmatch(value))


def value_of(data: object) -> bytes | None:
    return data.rstrip(b"\n") if isinstance(data, bytes) else None


def check(name: str, data: bytes | None) -> None:
    """Git writes to whatever a symbolic ref names, and passes over a folder with a bad HEAD."""
    if name == PACKED:
        body = data.partition(b"\n")[2] if data and data.startswith(b"#") else data
        if body is None or _PACKED_LINE.sub(b"", body) or not all(map(is_name, unpack(data))):
            raise Unfit("it is not a valid list of refs")
    elif (value := value_of(data)) is None:
        if name == "HEAD":
            raise Unfit("a repository needs it")
    elif name != "HEAD" and not is_name(name):
        raise Unfit("it is not a valid name for a ref")
    elif not is_object(value) and not (value[:5] == b"ref: " and is_name(os.fsdecode(value[5:]))):
        raise Unfit("it names neither an object nor a ref")


def unpack(data: object) -> dict[str, bytes]:
    lines = _PACKED_LINE.findall(data) if isinstance(data, bytes) else ()
    return {os.fsdecode(name): value for value, name in lines}


def repack(host: bytes | None, copy: object, loose: Container[str]) -> bytes | None:
    """The host's packed refs, with the copy's own line for each that is `loose` on the host.

    A git that has just packed those in the copy is about to remove their files.
    """
    if not isinstance(copy, bytes):
        return host
    kept = {m[2]: m[0] for m in _PACKED_LINE.finditer(copy) if os.fsdecode(m[2]) in loose}
    if not kept:
        return host
    lines = {m[2]: m[0] for m in _PACKED_LINE.finditer(host or b"")} | kept
    header = re.match(rb"#.*\n", host or copy)
    return (header[0] if header else b"") + b"".join(lines[name] for name in sorted(lines))


def move(host: Tree, moves: Mapping[str, Move], like: Stamp, deadline: float) -> dict[str, Failure]:
    """Only a ref that still has its old value is moved. Returns the others."""
    failed: dict[str, Failure] = {}
    # Removals first: `a` may be making way for `a/b`.
    removals = {name: each for name, each in moves.items() if each.new is None}
    with _holding(host, removals, deadline, failed) as names:
        try:
            _remove_packed(host, names, deadline)
        except Locked:
            failed |= dict.fromkeys(names, Failure.LOCKED)
        else:
            for name in names:
                host.remove(name)
    for name in removals:
        host.prune(name, keep=2)
    updates = {name: each for name, each in moves.items() if each.new is not None}
    with _holding(host, updates, deadline, failed) as names:
        for name in names:
            try:
                host.write(name, b"%b\n" % (updates[name].new or b""), like)
            except IsADirectoryError:
                failed[name] = Failure.CONFLICT
    return failed


@contextlib.contextmanager
def _holding(
    host: Tree, moves: Mapping[str, Move], deadline: float, failed: dict[str, Failure]
) -> Iterator[list[str]]:
    """Locks the refs, and gives those that are yet to be moved, and may be."""
    with contextlib.ExitStack() as locks:
        loose = {}
        for name in sorted(moves, reverse=True):  # HEAD last, once its branch exists.
            try:
                locks.enter_context(host.lock(name, deadline))
                loose[name] = value_of(host.read(name))
            except Locked:
                failed[name] = Failure.LOCKED
            except NotADirectoryError:
                failed[name] = Failure.CONFLICT
            except Unfit:  # A folder, which may be empty, or a link.
                if host.walk(name) or host.stamp(name) is not FOLDER:
                    failed[name] = Failure.CONFLICT
                else:
                    loose[name] = None
        packed = unpack(host.read(PACKED)) if None in loose.values() else {}
        now = {name: value or packed.get(name) for name, value in loose.items()}
        failed |= {name: Failure.CONFLICT for name in now if now[name] not in moves[name]}
        yield [name for name in now if now[name] == moves[name].old]


def _remove_packed(host: Tree, names: list[str], deadline: float) -> None:
    if gone := set(map(os.fsencode, names)):
        with host.lock(PACKED, deadline):
            before = host.read(PACKED) or b""
            after = _PACKED_LINE.sub(lambda line: b"" if line[2] in gone else line[0], before)
            if after != before:
                host.write(PACKED, after, host.stamp(PACKED))


def rescue(host: Tree, value: bytes) -> str:
    """Give a commit a name that nothing else wants."""
    name = f"refs/corral/rescued/{value[:16].decode()}"
    host.write(name, value + b"\n")
    return name
