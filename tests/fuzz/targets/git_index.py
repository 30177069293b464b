"""An index that a command wrote reaches the host with the same entries, or not at all."""

import hashlib
import struct

from corral_daemon.local.workspace.git import index
from corral_daemon.local.workspace.git.tree import Unfit


def check(data):
    for algorithm in ("sha1", "sha256"):
        try:
            read = index.parse(data, algorithm)
            left_outs = (set(), read.gitlinks())
            written = [index.for_host(data, read, algorithm, each) for each in left_outs]
        except Unfit:
            continue
        for name, _ in read.entries:
            assert not {b"", b".", b"..", b".git"} & set(name.lower().split(b"/"))
        size = hashlib.new(algorithm).digest_size
        for left_out, fit in zip(left_outs, written, strict=True):
            again = index.parse(fit, algorithm)
            assert again.entries == [e for e in read.entries if not (left_out and e.kind == 0o16)]
            assert set(again.extensions) <= {b"TREE"}
            assert fit[-size:] == hashlib.new(algorithm, fit[:-size]).digest()


def _index(version, size):
    data = struct.pack(">4sII", b"DIRC", version, 3)
    for mode, name in ((0o100644, b"a/file"), (0o120000, b"link"), (0o160000, b"module")):
        fields = struct.pack(f">24xI{12 + size}xH", mode, len(name))
        if version == 4:
            data += fields + {b"link": b"\6", b"module": b"\4"}.get(name, b"\0") + name + b"\0"
        else:
            data += (fields + name).ljust((len(fields + name) + 8) & ~7, b"\0")
    return data + b"TREE\0\0\0\2ab" + b"UNTR\0\0\0\0" + bytes(size)


WORDS = [b"TREE", b"EOIE", b"link", b"sdir", b".git", b"/../", b"\x40\0"]
SEEDS = [_index(2, 20), _index(3, 32), _index(4, 20)]
