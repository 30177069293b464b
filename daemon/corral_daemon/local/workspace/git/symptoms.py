"""The failures of git in a sandbox that name no path, and others that puzzle."""

import os
import re

from corral_daemon.base.ostext import within_any
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.policy.denial import Denial

_NO_OBJECT = b"error: unable to create temporary file: Read-only file system"
_STASH = re.compile(r"(?m)(^|[;(]\s*)git\s+stash\b(?!\s+(list|show))")
# All that `git stash` says when it cannot lock the index. Older versions say nothing.
_NO_INDEX = (b"", b"error: could not write index")


def pathless_denial(output: bytes, script: str, found: Survey) -> Denial | None:
    if not found.git_folders or found.committable:
        return None
    if _NO_OBJECT in output:
        name, evidence = "objects", _NO_OBJECT.decode()
    elif output.strip() in _NO_INDEX and _STASH.search(script):
        name, evidence = "index", "git stash failed, and cannot work without writing there"
    else:
        return None
    return Denial("write", f"{found.git_folders[0]}/{name}", evidence, {"git": "commit"})


def meaning_of(path: str, found: Survey) -> str:
    """To add to the evidence of a write that a broker refused."""
    if os.path.basename(path) != "gc.pid.lock" or not within_any(path, found.committable):
        return ""
    return ": git gc removes objects, and the commit grant only adds them. Run it on the host"
