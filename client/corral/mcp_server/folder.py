"""Makes a `cd` last from one command to the next, as Claude Code's models expect.

Adding `; pwd` to a script would change what rules, hooks and the audit log see. So bash reads a
start-up file instead, which has it note its last folder in the session's /tmp as it exits.
"""

import os
import secrets
import shlex
from contextlib import suppress
from typing import Any

from .. import aio
from .._display import printable
from ..errors import CorralError

INSTRUCTIONS = (
    " Use exec_command as your shell, also to search and list files. "
    "A `cd` lasts for later commands, and so do /tmp and background processes."
)

# Only the command's own shell reads it: a script that the command runs must not move the next one.
_START_UP = """\
{restore}
__corral_start=$PWD
trap '{{ set +ex; [ "$PWD" = "$__corral_start" ] || printf %s "$PWD" >|{note}; }} 2>/dev/null' EXIT
"""


class LastFolder:
    def __init__(self, variables: dict[Any, Any]) -> None:
        self._start_up = f"/tmp/.corral-{secrets.token_hex(8)}"
        self._note = f"{self._start_up}.cwd"
        own = variables.get("BASH_ENV")
        restore = "unset BASH_ENV"
        if own:
            restore = f'BASH_ENV={shlex.quote(os.fsdecode(own))}; . "$BASH_ENV"'
        self._script = _START_UP.format(restore=restore, note=self._note)
        self.variables = variables | {"BASH_ENV": self._start_up}
        self._folder: str | None = None

    async def prepare(self, files: aio.Files, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of an `exec_command`, with its folder."""
        with suppress(OSError, CorralError):
            if not await files.exists(self._start_up):
                await files.write(self._start_up, self._script)
        await self.news(files)  # A command may have ended since its last result.
        try:
            if self._folder and (await files.stat(self._folder)).kind != "directory":
                self._folder = None
        except (OSError, CorralError):
            self._folder = None
        given = arguments.get("workdir") or ""
        if self._folder and isinstance(given, str):
            arguments = arguments | {
                "workdir": os.path.join(self._folder, given).rstrip("/") or "/"
            }
        return {"shell": "bash"} | arguments

    async def news(self, files: aio.Files) -> str | None:
        """What to tell the model, if a command has ended in another folder."""
        try:
            folder = (await files.read(self._note, max_bytes=4096)).decode()
        except (OSError, CorralError, UnicodeDecodeError):
            return None
        if folder == self._folder or folder[:1] != "/":
            return None
        self._folder = folder
        return f"Commands now start in {printable(folder)}"
