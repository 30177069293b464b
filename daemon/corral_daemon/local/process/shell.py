"""Which shell runs a script."""

import functools
import os
import shutil

_KNOWN = ("bash", "zsh", "sh", "dash")


@functools.lru_cache(maxsize=64)
def find_shell(wanted: str, users_shell: str) -> str:
    """Only the name of `wanted` counts: a model cannot pass off its own program as a shell."""
    name, users_name = os.path.basename(wanted), os.path.basename(users_shell)
    usable = users_name in _KNOWN and os.path.isabs(users_shell) and os.access(users_shell, os.X_OK)
    if usable and name in ("", users_name):
        return users_shell
    name = name or "bash"
    found = name in _KNOWN and shutil.which(name, path="/bin:/usr/bin:/usr/local/bin")
    return found or "/bin/sh"
