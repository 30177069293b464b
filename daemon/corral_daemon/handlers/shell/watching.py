"""What `wait_for`, `quiet_ms` and `screen` add to a shell tool's call."""

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.shell.specs import WatchArguments
from corral_daemon.local.process.process import Process
from corral_daemon.local.terminal.waiting import Condition, cleaned
from corral_daemon.tools.spec import Json
from corral_native.output import Excerpt


class Watching:
    def __init__(self, arguments: WatchArguments, *, tty: bool) -> None:
        if arguments.screen and not tty:
            raise Refusal("not_a_terminal", "screen needs a command that runs with tty=true")
        self.screen = arguments.screen
        self.ends_early = bool(arguments.wait_for or arguments.quiet_ms)
        self.notes: tuple[str, ...] = ()
        self.details: Json = {}
        self._has_pattern = bool(arguments.wait_for)
        self._condition = Condition(arguments.wait_for, arguments.quiet_ms / 1000 or None)

    async def wait(self, process: Process, seconds: float, start: int) -> None:
        deadline = trio.current_time() + seconds
        reason = await self._condition.wait(
            process, process.outputs[0], start, deadline, on_screen=self.screen
        )
        self.details["waited_until"] = reason
        self.notes = ("wait_for did not match",) if self._has_pattern and reason != "match" else ()

    def take_screen(self, process: Process, max_tokens: int) -> Excerpt:
        """It stands for the output that drew it, which no later call returns."""
        process.outputs[0].take(None)
        view = process.require_terminal().screen.plain()
        row, column = view.cursor
        self.details["screen"] = {"rows": view.rows, "cols": view.cols, "cursor": view.cursor}
        self.notes += (
            f"Screen: {view.rows} rows, {view.cols} columns, "
            f"cursor at row {row + 1}, column {column + 1}",
        )
        return cleaned(view.text.encode(), max_tokens)
