"""An index that passes has no escaping name, and hiding entries changes nothing else in it."""

import struct

from corral_daemon.local.workspace.git import index
from corral_native import git_index

PATHS = [b"a", b"link", b"module"]


def _names(data, size, paths):
    return [entry.name for entry in git_index.entries_within(data, size, paths).entries]


def check(data):
    for size in (20, 32):
        if git_index.check(data, size) is not git_index.Verdict.SOUND:
            continue
        for name in _names(data, size, [*PATHS, b".git", b"..", b"."]):
            assert not {b"", b".", b"..", b".git"} & set(name.lower().split(b"/"))
        hidden = index.hide(data, size, PATHS)
        for changed in (hidden, index.unhide(hidden, data, size, PATHS)):
            assert _names(changed, size, PATHS) == _names(data, size, PATHS)
            assert git_index.gitlinks(changed, size) == git_index.gitlinks(data, size)


def _index(version, size):
    data = struct.pack(">4sII", b"DIRC", version, 3)
    for mode, name in ((0o100644, b"a/file"), (0o120000, b"link"), (0o160000, b"module")):
        fields = struct.pack(f">24xI{12 + size}xH", mode, len(name))
        if version == 4:
            data += fields + {b"link": b"\6", b"module": b"\4"}.get(name, b"\0") + name + b"\0"
        else:
            data += (fields + name).ljust((len(fields + name) + 8) & ~7, b"\0")
    return data + b"TREE\0\0\0\2ab" + b"UNTR\0\0\0\0" + bytes(size)


WORDS = [b"TREE", b"EOIE", b"IEOT", b"link", b"sdir", b".git", b"/../", b"\x40\0"]
SEEDS = [_index(2, 20), _index(3, 32), _index(4, 20)]
