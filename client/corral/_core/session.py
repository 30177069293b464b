"""One agent's conversation."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .._wire import os_text
from ..errors import CorralError
from ..results import (
    AgentInfo,
    AgentMessage,
    CallResult,
    Checkpoint,
    CheckpointDiff,
    ExecResult,
    PatchDiff,
    ProcessInfo,
    Restored,
    Resumed,
    RunResult,
    ToolInfo,
)
from .callbacks import Callbacks, Tools, table_of
from .connection import (
    Connection,
    Handler,
    Message,
    Params,
    cancel_request,
    given,
    kill_request,
    log_warnings,
    new_call_id,
)
from .files import Files
from .files import OsText as OsText
from .process import Process
from .resource import Resource, opening
from .shell_command import ShellCommand, check_arguments
from .step import Step

Environment = Mapping[str, str] | Mapping[bytes, bytes]

_INPUT_IN_ONE_FRAME = 16 << 20


class Session(Resource):
    """A workspace, its sandbox and its processes. `resumed` is set by `Client.resume`."""

    def __init__(
        self,
        connection: Connection,
        id: str,
        callbacks: Callbacks,
        one_shot: bool | None = None,
        resumed: Resumed | None = None,
    ) -> None:
        self._connection = connection
        self._callbacks = callbacks
        self._unread: list[Params] = []
        self._one_shot = one_shot
        self._commands: dict[str, ShellCommand] = {}
        self.id = id
        self.resumed = resumed
        self.files = Files(connection, id, None)

    async def exec(
        self,
        /,
        cmd: str,
        *,
        timeout: float | None = None,
        call_id: str | None = None,
        **arguments: Any,
    ) -> ExecResult:
        """Runs a shell command and waits for its exit. `arguments` are those of `exec_command`.

        A timeout ends the whole tree, with exit code 124. If the command does not run, or is
        cancelled, the call's status is the code of the `CorralError`.
        """
        check_arguments(arguments)
        if self._one_shot is None:
            async with self.step() as step:
                self._one_shot = all(tool.get("name") != "write_stdin" for tool in step.tools)
        call_id = call_id or new_call_id()
        command = ShellCommand(self._connection, self.id, call_id, self._callbacks.asks)
        if self._commands.setdefault(call_id, command) is not command:
            raise CorralError("duplicate_call", f"the call {call_id} is still running")
        try:
            run = command.run_one_shot if self._one_shot else command.run
            return await run(given(cmd=cmd, **arguments), timeout)
        finally:
            del self._commands[call_id]

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        input: str | None = None,
        namespace: str | None = None,
        call_id: str | None = None,
        step: int | None = None,
        stream: bool = False,
    ) -> CallResult:
        """Calls a tool with `arguments` (a map or JSON text), or a freeform one with `input`."""
        call_id = call_id or new_call_id()
        fields: Params = {"session": self.id, "call_id": call_id, "name": name}
        if arguments is not None:
            fields["arguments"] = arguments
        if stream or (input, namespace, step) != (None, None, None):
            fields |= given(input=input, namespace=namespace, step=step, stream=stream)
        stop = [cancel_request(self.id, call_id)]
        begun = self._callbacks.toolbox.begin(step, [call_id])
        try:
            return CallResult.from_wire(await self._connection.call("tool.call", fields, stop=stop))
        finally:
            self._callbacks.toolbox.end(begun)

    async def explain(self, name: str | None = None) -> list[ToolInfo]:
        """Why each tool is in the next step or is not, or only those with this name."""
        found = await self._connection.call("tool.explain", {"session": self.id, "name": name})
        return [ToolInfo.from_wire(tool) for tool in found["tools"]]

    async def cancel(self, call_id: str) -> None:
        """Cancels a call, and returns after its teardown."""
        if command := self._commands.get(call_id):
            await command.cancel()
        else:
            await self._connection.call(*cancel_request(self.id, call_id))

    async def run(
        self,
        argv: Sequence[OsText],
        *,
        input: bytes | str | None = None,
        env: Environment | None = None,
        cwd: OsText | None = None,
        timeout: float | None = None,
        call_id: str | None = None,
        environment_id: str | None = None,
    ) -> RunResult:
        """Runs a program, with no shell, and returns its exact stdout and stderr.

        A timeout ends the whole tree, with exit code 124. `env` adds to the session's variables.
        """
        call_id = call_id or new_call_id()
        fields = self._launch_fields(argv, cwd, env, call_id)
        fields |= given(timeout=timeout, environment_id=environment_id)

        def end_background(ran: Params) -> list[Message]:
            return [kill_request(self.id, ran["process_id"])] if ran["process_id"] else []

        data = input.encode() if isinstance(input, str) else input
        rest = memoryview(data or b"").cast("B")
        is_sent_ahead = len(rest) > _INPUT_IN_ONE_FRAME
        ahead: Params = {"call_id": call_id}
        stop = [cancel_request(self.id, call_id)]
        try:
            while len(rest) > _INPUT_IN_ONE_FRAME:
                part, rest = rest[:_INPUT_IN_ONE_FRAME], rest[_INPUT_IN_ONE_FRAME:]
                # With an `undo`, the part has arrived by the time that it is dropped below.
                await self._connection.call(
                    "process.input", ahead | {"data": part}, undo=lambda _: []
                )
            if input is not None:
                fields["input"] = rest
            ran = await self._connection.call("process.run", fields, stop=stop, undo=end_background)
        except BaseException:
            if is_sent_ahead:
                await self._connection.clean_up("process.input", ahead, unless="disconnected")
            raise
        return RunResult.from_wire(ran)

    def _launch_fields(
        self, argv: Sequence[OsText], cwd: OsText | None, env: Environment | None, call_id: str
    ) -> Params:
        if isinstance(argv, str | bytes):
            raise TypeError("argv is a list of arguments; use exec() for a shell command")
        fields: Params = {"session": self.id, "call_id": call_id, "argv": list(map(os_text, argv))}
        if cwd is not None:
            fields["cwd"] = os_text(cwd)
        if env is not None:
            fields["env"] = _wire_environment(env)
        return fields

    @opening
    async def start(
        self,
        argv: Sequence[OsText],
        *,
        cwd: OsText | None = None,
        env: Environment | None = None,
        stdin: bool = True,
        tty: bool = False,
        rows: int | None = None,
        cols: int | None = None,
        timeout: float | None = None,
        stream: bool = False,
        call_id: str | None = None,
        environment_id: str | None = None,
    ) -> Process:
        """Starts a program, with no shell. `env` adds to the session's variables."""
        call_id = call_id or new_call_id()
        fields = self._launch_fields(argv, cwd, env, call_id)
        fields |= given(stdin=stdin, tty=tty, rows=rows, cols=cols, stream=stream)
        fields |= given(timeout=timeout, environment_id=environment_id)
        started = await self._connection.call(
            "process.start",
            fields,
            stop=[cancel_request(self.id, call_id)],
            undo=lambda started: [kill_request(self.id, started["process_id"])],
        )
        return self.process(started["process_id"])

    def process(self, process_id: int) -> Process:
        """One of the session's processes, however it was started."""
        return Process(self._connection, self.id, process_id)

    async def processes(self) -> list[ProcessInfo]:
        listed = await self._connection.call("process.list", {"session": self.id})
        return [ProcessInfo.from_wire(process) for process in listed["processes"]]

    @opening
    async def step(
        self,
        format: Literal["responses", "chat", "anthropic", "mcp"] = "responses",
        *,
        plugins: Sequence[Mapping[str, str]] = (),
    ) -> Step:
        """Freezes the tools and settings for one model request, in the shape of that API.

        `plugins` are those that the model may suggest, each with `id`, `name` and `description`.
        """
        fields: dict[str, Any] = {"session": self.id, "format": format}
        if plugins:
            fields["plugins"] = [dict(plugin) for plugin in plugins]
        opened = await self._connection.call("step.open", fields)
        return Step(
            self._connection, self.id, opened["step"], opened["tools"], self._callbacks.toolbox
        )

    async def login(self, server: str) -> None:
        """Logs in to an MCP server with OAuth. `on_elicitation` gets the page to visit."""
        await self._connection.call("mcp.login", {"session": self.id, "server": server})

    async def logout(self, server: str) -> None:
        """Revokes and deletes an MCP server's tokens."""
        await self._connection.call("mcp.logout", {"session": self.id, "server": server})

    async def update(self, /, *, tools: Tools | None = None, **settings: Any) -> None:
        """Changes settings, from the next step on. `tools` replaces all the dynamic tools."""
        table = None if tools is None else table_of(self._connection, tools)
        fields = {**self._callbacks.declare(wire_settings(settings), table), "session": self.id}
        if self._callbacks.any or table:
            self._connection.delegate(self.id, self._callbacks)

        def keep(answer: object) -> list[Message]:
            if "dynamic_tools" in fields:
                self._callbacks.toolbox.current = table or {}
            return []

        updated = await self._connection.call("session.update", fields, undo=keep)
        keep(updated)
        log_warnings(updated)
        self._one_shot = fields.get("one_shot", self._one_shot)

    async def grant(self, grant: Mapping[str, Any], *, environment_id: str | None = None) -> None:
        """Widens the sandbox for every later command, as in `{"files": {"write": ["/data"]}}`."""
        fields = given(session=self.id, grant=dict(grant), environment_id=environment_id)
        await self._connection.call("session.grant", fields)

    async def patch_mark(self) -> int:
        """Marks this moment, for `patch_diff`."""
        mark: int = (await self._connection.call("patch.mark", {"session": self.id}))["mark"]
        return mark

    async def patch_diff(self, mark: int = 0, *, environment_id: str | None = None) -> PatchDiff:
        """The net diff of the patches since `mark`, by default the session's start."""
        fields = given(session=self.id, mark=mark, environment_id=environment_id)
        return PatchDiff.from_wire(await self._connection.call("patch.diff", fields))

    async def checkpoint(
        self, label: str | None = None, *, environment_id: str | None = None
    ) -> str:
        """Marks the workspace's state now, and returns the checkpoint's id."""
        fields = given(session=self.id, label=label, environment_id=environment_id)
        checkpoint: str = (await self._connection.call("checkpoint.create", fields))["checkpoint"]
        return checkpoint

    async def checkpoints(self, *, environment_id: str | None = None) -> list[Checkpoint]:
        """The workspace's history, oldest first, with the calls of other sessions too."""
        fields = given(session=self.id, environment_id=environment_id)
        listed = await self._connection.call("checkpoint.list", fields)
        return [Checkpoint.from_wire(each) for each in listed["checkpoints"]]

    async def checkpoint_diff(
        self,
        since: str | None = None,
        until: str | None = None,
        *,
        environment_id: str | None = None,
    ) -> CheckpointDiff:
        """From one checkpoint to another, or to now. By default, what the latest call changed."""
        fields = given(session=self.id, since=since, until=until, environment_id=environment_id)
        return CheckpointDiff.from_wire(await self._connection.call("checkpoint.diff", fields))

    async def restore(
        self,
        checkpoint: str | None = None,
        *,
        paths: Sequence[OsText] | None = None,
        force: bool = False,
        dry_run: bool = False,
        into: OsText | None = None,
        environment_id: str | None = None,
    ) -> Restored:
        """Takes back what calls have changed since `checkpoint`, by default the latest call.

        With `into`, it makes that new folder what the workspace was then, and leaves this one.
        """
        if isinstance(paths, str | bytes):
            raise TypeError("paths is a list of paths")
        fields = given(
            session=self.id,
            checkpoint=checkpoint,
            paths=None if paths is None else [os_text(path) for path in paths],
            force=force,
            dry_run=dry_run,
            into=None if into is None else os_text(into),
            environment_id=environment_id,
        )
        return Restored.from_wire(await self._connection.call("checkpoint.restore", fields))

    async def agents(self) -> list[AgentInfo]:
        """All the agents that descend from this session's root, and the root itself."""
        listed = await self._connection.call("agent.list", {"session": self.id})
        return [AgentInfo.from_wire(agent) for agent in listed["agents"]]

    async def receive(self) -> list[AgentMessage]:
        """Takes the messages that other agents have sent this one. Does not wait for any."""

        def keep(answer: Params) -> list[Message]:
            self._unread += answer["messages"]  # For the next caller, if this one is cancelled.
            return []

        keep(await self._connection.call("agent.receive", {"session": self.id}, undo=keep))
        unread, self._unread = self._unread, []
        return [AgentMessage.from_wire(message) for message in unread]

    def handle(self, method: str, handler: Handler) -> None:
        """Answers the daemon's `method` requests for this session, each in its own task."""
        self._connection.handle(self.id, method, handler)

    async def close(self) -> None:
        """Returns once every process of the session is gone."""
        closing = {"session": self.id}
        await self._connection.clean_up("session.close", closing, unless="unknown_session")
        self._connection.forget(self.id)


def wire_settings(values: Mapping[str, Any]) -> Params:
    """The daemon has another working folder, so paths are made absolute."""
    params = given(**values)
    if "cwd" in params:
        params["cwd"] = os_text(os.path.abspath(params["cwd"]))
    if "env" in params:
        params["env"] = _wire_environment(params["env"])
    if isinstance(params.get("profile"), os.PathLike):
        params["profile"] = os_text(os.path.abspath(params["profile"]))
    return params


def _wire_environment(env: Environment) -> dict[str | bytes, str | bytes]:
    return {os_text(name): os_text(value) for name, value in env.items()}
