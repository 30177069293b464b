"""Starts a server as the agent will, and has it run one command."""

import json
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ... import paths
from ...errors import CorralError

Json = dict[str, Any]
# Each message to send, with a test for the one that ends the wait.
Dialogue = Iterator[tuple[Json, Callable[[Json], bool] | None]]

_SECONDS = 60


def check(argv: list[str], dialogue: Callable[[str, str], Dialogue]) -> None:
    """`dialogue` takes the workspace and a script."""
    os.makedirs(paths.state_folder(), 0o700, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="corral-setup-") as workspace,
        tempfile.TemporaryDirectory(dir=paths.state_folder()) as outside,
    ):
        script = f"echo > {shlex.quote(outside)}/written; echo > written"
        said = _converse(argv, workspace, dialogue(workspace, script))
        if os.listdir(outside):
            problem = "a command wrote outside its workspace"
        # Under a read-only profile, the answer shows that the command ran.
        elif not (os.listdir(workspace) or "denied: write" in said or "process/exited" in said):
            problem = f"no command ran: {said}"
        else:
            return
    raise CorralError("invalid_config", f"nothing was changed, as {problem}")


def _converse(argv: list[str], workspace: str, dialogue: Dialogue) -> str:
    """Returns the server's last message, or else its errors."""
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, cwd=workspace, stdin=pipe, stdout=pipe, stderr=pipe) as server:
        assert server.stdin and server.stdout
        timer = threading.Timer(_SECONDS, server.kill)
        timer.start()
        last: Json = {}
        try:
            with suppress(BrokenPipeError):
                for message, is_last in dialogue:
                    os.write(server.stdin.fileno(), json.dumps(message).encode() + b"\n")
                    while is_last and (line := server.stdout.readline()):
                        last = json.loads(line)
                        if "error" in last or is_last(last):
                            break
                    if "error" in last:
                        break
            errors = server.communicate()[1].decode(errors="replace").strip()
        finally:
            timer.cancel()
    return str(last.get("error", {}).get("message") or last or errors or "it did not answer")
