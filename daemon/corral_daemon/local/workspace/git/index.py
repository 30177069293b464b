"""The index under the guard: which gitlinks it may gain, and how denied files are kept from git.

The user's `git status` runs git wherever the index has a gitlink, under the config that it finds
there. So a command must not add one for a folder whose `.git` it could write.

Git takes a tracked file that it cannot read for a changed one, and then fails to commit or stash.
So commands read the index with those entries marked skip-worktree, and the marks are taken off
again when they write it.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence

from corral_daemon.local.workspace.git.config import Refused
from corral_native import git_index
from corral_native.git_index import Entry, Verdict

_STAT_BYTES = 40
_EXTENDED = 0x4000  # In the flags of an entry: more flags follow.
_SKIP_WORKTREE = 0x4000  # In those.
_WITH_OFFSETS = (b"EOIE", b"IEOT")  # Extensions that would be wrong once entries have moved.

_FAULTS = {
    Verdict.MALFORMED: "it is not a valid index",
    Verdict.INCOMPLETE: "it is a split or sparse index, which cannot be checked",
    Verdict.BAD_ENTRY: "it has an entry that git would not have added",
}


def check(data: bytes, hash_size: int) -> None:
    verdict = git_index.check(data, hash_size)
    if verdict is not Verdict.SOUND:
        raise Refused(_FAULTS[verdict])


def hide(data: bytes, hash_size: int, paths: Sequence[bytes]) -> bytes:
    """The checksum stays, as git uses it only to see whether the file has changed."""
    if git_index.check(data, hash_size) is not Verdict.SOUND:
        return data
    return _mark(data, hash_size, paths, lambda _: True) + data[-hash_size:]


def unhide(data: bytes, real: bytes, hash_size: int, paths: Sequence[bytes]) -> bytes:
    """Leaves the marks that the `real` index has, which are the user's own."""
    entries = git_index.entries_within(real, hash_size, paths).entries
    marked = {e.name for e in entries if _extended_flags(real, e, hash_size) & _SKIP_WORKTREE}
    body = _mark(data, hash_size, paths, marked.__contains__)
    return body + (hashlib.sha1 if hash_size == 20 else hashlib.sha256)(body).digest()


def _extended_flags(data: bytes, entry: Entry, hash_size: int) -> int:
    flags, extended = struct.unpack_from(">HH", data, entry.start + _STAT_BYTES + hash_size)
    return int(extended) if flags & _EXTENDED else 0


def _mark(
    data: bytes, hash_size: int, paths: Sequence[bytes], skips: Callable[[bytes], bool]
) -> bytes:
    """A sound index less its checksum. Of the entries in `paths`, it marks those that `skips`."""
    selection = git_index.entries_within(data, hash_size, paths)
    version = max(int.from_bytes(data[4:8]), 3)  # The first with extended flags.
    parts, at = [b"DIRC", version.to_bytes(4)], 8
    for entry in selection.entries:
        flags_at = entry.start + _STAT_BYTES + hash_size
        flags = int.from_bytes(data[flags_at : flags_at + 2])
        name = data[flags_at + (4 if flags & _EXTENDED else 2) : entry.end]
        extended = _extended_flags(data, entry, hash_size) & ~_SKIP_WORKTREE
        if skips(entry.name):
            extended |= _SKIP_WORKTREE
        row = data[entry.start : flags_at]
        if extended:
            row += struct.pack(">HH", flags | _EXTENDED, extended)
        else:
            row += struct.pack(">H", flags & ~_EXTENDED)
        if version == 4:
            row += name
        else:
            row += entry.name
            row += bytes(8 - len(row) % 8)
        parts += (data[at : entry.start], row)
        at = entry.end
    parts.append(data[at : selection.end])
    at = selection.end
    while at < len(data) - hash_size:
        end = at + 8 + int.from_bytes(data[at + 4 : at + 8])
        if data[at : at + 4] not in _WITH_OFFSETS:
            parts.append(data[at:end])
        at = end
    return b"".join(parts)
