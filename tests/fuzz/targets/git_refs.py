"""Refs that a command wrote. An input is a name and two files' contents, with NULs between."""

import os

from corral_daemon.local.workspace.git import refs
from corral_daemon.local.workspace.git.tree import Unfit


def _git_accepts(name):
    """The rules of git-check-ref-format(1)."""
    return (
        all(part and part[0] != "." and not part.endswith(".lock") for part in name.split("/"))
        and not any(bad in name for bad in ("..", "@{", *" ~^:?*[\\\x7f", *map(chr, range(32))))
        and not name.endswith(".")
    )


def _fit(name, data):
    try:
        refs.check(name, data)
    except Unfit:
        return False
    return True


def check(data):
    raw, copy, host = [*data.split(b"\0", 2), b"", b""][:3]
    name = os.fsdecode(raw)
    if len(name) < 1024:
        assert refs.is_name(name) == (name.startswith("refs/") and _git_accepts(name))
    if name != refs.PACKED and _fit(name, copy):
        value = os.fsdecode(refs.value_of(copy))
        if value.startswith("ref: refs/"):
            assert _git_accepts(value[5:])
        else:
            assert len(bytes.fromhex(value)) in (20, 32)
    if _fit(refs.PACKED, copy) and _fit(refs.PACKED, host):
        theirs, ours = refs.unpack(copy), refs.unpack(host)
        assert all(map(_git_accepts, theirs))
        merged = refs.repack(host, copy, {name})
        assert _fit(refs.PACKED, merged)
        assert refs.unpack(merged) == ours | ({name: theirs[name]} if name in theirs else {})


_ID = b"0123456789" * 4
_PACKED = b"# pack-refs with: peeled\n%b refs/heads/a\n%b refs/tags/v\n^%b\n" % (_ID, _ID, _ID)
WORDS = [_ID, b"refs/", b"ref: ", b".lock", b"@{", b"..", b"\n^", b"#"]
SEEDS = [
    b"HEAD\0ref: refs/heads/a\n",
    b"refs/heads/a\0" + _ID + b"\n",
    b"refs/tags/v\0" + _PACKED + b"\0" + _ID + b" refs/heads/b\n",
]
