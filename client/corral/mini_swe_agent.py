"""Corral as an environment of mini-swe-agent. Needs the `mini-swe-agent` extra."""

import platform
import weakref
from contextlib import ExitStack
from typing import Any, Self

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from ._shell import run_shell
from .blocking import connect
from .errors import CorralError

__all__ = ["CorralEnvironment", "CorralEnvironmentConfig"]

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class CorralEnvironmentConfig(BaseModel, extra="forbid"):
    source: str | None = None  # The folder that the workspace begins as a copy of.
    profile: str | dict[str, Any] = "workspace"
    cwd: str = ""  # From the workspace.
    env: dict[str, str] = {}
    timeout: float = 30


class CorralEnvironment:
    """A fresh `workspace`. The keywords are the fields of `CorralEnvironmentConfig`."""

    def __init__(self, **config: Any) -> None:
        self.config = CorralEnvironmentConfig(**config)
        self._changes: dict[str, Any] = {}
        with ExitStack() as stack:
            client = stack.enter_context(connect())
            workspace = client.workspace(self.config.source, profile=self.config.profile)
            self.workspace = stack.enter_context(workspace)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        config, command = self.config, action.get("command", "")
        text, exit_code, notes = run_shell(
            self.workspace.session,
            command,
            timeout or config.timeout,
            cwd or config.cwd,
            config.env,
        )
        first_line, _, submission = text.lstrip().partition("\n")
        if exit_code == 0 and first_line.strip() == _SUBMIT:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": text, "returncode": exit_code, "exception_info": "\n".join(notes)}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        """Without this process's variables, which could take a secret into a prompt."""
        where = {"cwd": self.config.cwd or self.workspace.path}
        return self.config.model_dump() | platform.uname()._asdict() | where | more

    def serialize(self) -> dict[str, Any]:
        """The trajectory gets the diff, which so outlives the workspace."""
        self._note_changes()
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        return {"info": {"config": config, "corral": self._changes}}

    def _note_changes(self) -> None:
        if self._close.alive:
            try:
                changed = self.workspace.diff()
            except CorralError as error:
                self._changes = {"error": error.message}
            else:
                text = changed.diff.decode(errors="surrogateescape")
                self._changes = {"diff": text, "omitted": changed.omitted}

    def cleanup(self) -> None:
        """Ends its processes, and removes its workspace."""
        self._note_changes()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()
