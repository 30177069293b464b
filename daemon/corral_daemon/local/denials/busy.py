"""Explains "Device or resource busy", which is what removing or replacing a mount point gives.

The message often names something else: the folder above, or the draft that `sed -i` could not
rename. So this goes through the read-only paths, and takes those that it or the script mentions.
"""

import os
import re
from collections.abc import Iterator

from corral_daemon.base.text import within_any
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.sandbox.verdict import smallest_grant
from corral_daemon.policy.denial import Denial

_BUSY = re.compile(rb"(?i)resource busy|\bEBUSY\b")
_NAME = re.compile(r"""[^\s/'"‘’`:;,()<>|&]+""")
_LAST_NAME = re.compile(rf"""({_NAME.pattern})/?['"’]""")


def busy_denials(output: bytes, script: str, paths: ResolvedPaths) -> Iterator[Denial]:
    if not _BUSY.search(output):
        return
    line = os.fsdecode(next(filter(_BUSY.search, output.splitlines())))[:500]
    inside = [path for path in paths.read_only if within_any(os.path.dirname(path), paths.write)]
    named, in_script = set(_NAME.findall(line)), set(_NAME.findall(script))
    moved = set(_LAST_NAME.findall(line)[:1])
    causes = (
        [path for path in inside if os.path.basename(path) in named]
        or [path for path in inside if not moved.isdisjoint(path.split("/"))]
        or [path for path in inside if os.path.basename(path) in in_script]
    )
    # Of two files with one name, the one whose folder is mentioned too.
    likely = [path for path in causes if path.split("/")[-2] in named]
    for path in likely or causes:
        grant = smallest_grant(paths, "write", path)
        if grant and "files" in grant:
            yield Denial("write", path, line.strip(), grant)
