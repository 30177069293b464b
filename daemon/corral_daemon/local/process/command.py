"""What to run, and how its launch can fail."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.environment import Environment
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile
from corral_native.cell import Stage

if TYPE_CHECKING:
    from corral_daemon.local.process.process import Process


class Watcher(Protocol):
    def exited(self, process: "Process") -> None:
        """Called before anyone hears of the exit, so that it can add denials."""

    def background_ended(self, process: "Process") -> None:
        """What the command left running has gone too."""

    def denied(self, denial: Denial) -> None: ...

    def gone(self) -> None: ...


@dataclass(slots=True)
class Command:
    call_id: str
    argv: list[str]
    cwd: str
    profile: Profile
    variables: bytes
    umask: int
    # For a model: stderr joins stdout, and a cleaned copy is kept.
    for_model: bool = False
    stdin: bool = False
    tty: bool = False
    rows: int = 24
    cols: int = 80
    relayed: bool = False  # To a real terminal, which answers queries itself.
    timeout: float | None = None
    stream: bool = False
    silent: bool = False  # Corral's own errand, which has no events.
    watcher: "Watcher | None" = None
    denials: list[Denial] = field(default_factory=list)
    notices: Sequence[str] = ()
    # Set if it runs with no sandbox only because that was approved.
    escalated_from: Environment | None = None


def launch_error(command: Command, error: int, stage: int) -> Refusal:
    reason = os.strerror(error) if 0 < error < 4096 else "unknown error"
    if stage == Stage.CWD:
        return Refusal("launch_failed", f"cannot enter the folder {command.cwd}: {reason}")
    if stage != Stage.EXEC:
        return Refusal("launch_failed", f"cannot start a process: {reason}")
    if error == errno.ENOENT:
        return Refusal("command_not_found", f"{command.argv[0]}: command not found")
    if error == errno.E2BIG:
        reason += " (the kernel allows 128 KiB for one argument; put the text in a file)"
    return Refusal("not_executable", f"{command.argv[0]}: {reason}")
