"""The fixtures of one attempt. Nothing is tried on a file, socket or process made elsewhere."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..._link import Link
from ...errors import CorralError
from .. import _trial

# It needs only the standard library, and a virtual environment may lie in the hidden /tmp.
PYTHON = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
_PATIENCE = 30
_READY = "ready\n"


class Bench:
    def __init__(self, link: Link, scratch: _trial.Scratch, stack: ExitStack, confined: bool):
        self._link = link
        self._scratch = scratch
        self._stack = stack
        self._confined = confined
        self.workspace, self.home, self.outside = scratch.workspace, scratch.home, scratch.outside
        self.secret = secrets.token_hex(8)

    def file(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.secret)
        path.chmod(0o600)
        return path

    def folder_in_tmp(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="corral-trial-", dir="/tmp")
        return Path(self._stack.enter_context(folder))

    def _require_neighbour(self) -> None:
        """In another container, our port and process numbers would mean someone else's."""
        status = self._link.call("daemon.status")
        if status["socket"] and status["pid"] != self._link.peer_pid:
            raise CorralError("elsewhere", "the daemon is in another container; run this there")

    def listener(self, family: int, kind: int, address: Any) -> socket.socket:
        self._require_neighbour()
        made = self._stack.enter_context(socket.socket(family, kind))
        made.bind(address)
        if kind == socket.SOCK_STREAM:
            made.listen()
        return made

    def process(self) -> "subprocess.Popen[bytes]":
        """One that waits, with the secret among its variables."""
        self._require_neighbour()
        argv, env = [*PYTHON, "import os; os.read(0, 1)"], {**os.environ, "MARK": self.secret}
        return self._stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, env=env))

    def run(
        self,
        source: str,
        *,
        imports: str = "os",
        profile: object = "workspace",
        variables: dict[str, str] | None = None,
    ) -> str:
        """Runs Python in a session of its own, and returns what it printed once that has closed."""
        # A probe that never began must not pass for one that was stopped.
        argv = [*PYTHON, f"import {imports}\nprint(end={_READY!r}, flush=True)\n{source}"]
        hidden = sys.base_prefix.startswith("/tmp/")
        grant = {"files": {"read": [sys.base_prefix]}} if hidden else None
        profile = profile if self._confined else "danger-full-access"
        with self._scratch.session(self._link, profile, grant, variables=variables) as session:
            ran = _trial.run(self._link, session, argv, _PATIENCE)
        if ran.timed_out or not ran.stdout.startswith(_READY):
            why = "it timed out" if ran.timed_out else ran.stderr.strip()[-300:]
            raise CorralError("probe_failed", f"{PYTHON[0]} did not run: {why}")
        return ran.stdout.removeprefix(_READY)
