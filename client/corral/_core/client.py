"""A connection to the daemon, as its user sees it."""

import os
from functools import partial
from typing import Any

from .. import _dial
from ..results import ProcessInfo, Resumed, Status
from .agent import Children, Wrap
from .callbacks import (
    Callbacks,
    OnAgent,
    OnApproval,
    OnElicitation,
    OnInput,
    OnPlugin,
    Tools,
    table_of,
)
from .connection import (
    Connection,
    Handler,
    Listener,
    log_warnings,
)
from .resource import Resource, opening
from .session import Environment, OsText, Session, wire_settings
from .workspace import Folder, Source, Workspace


class Client(Resource):
    def __init__(
        self,
        connection: Connection,
        on_event: Listener | None = None,
        wrap_agent: Wrap = lambda agent: agent,
    ) -> None:
        self._wrap_agent = wrap_agent
        self._connection = connection
        self._listens = on_event is not None
        connection.listen(None, on_event)

    @opening
    async def session(
        self,
        /,
        cwd: OsText = ".",
        *,
        env: Environment | None = None,
        umask: int | None = None,
        tools: Tools = (),
        on_event: Listener | None = None,
        on_approval: OnApproval | None = None,
        on_input: OnInput | None = None,
        on_agent: OnAgent | None = None,
        on_elicitation: OnElicitation | None = None,
        on_plugin: OnPlugin | None = None,
        **settings: Any,
    ) -> Session:
        """Opens a session on the workspace `cwd`. `env` and `umask` default to this process's.

        `tools` run in this process. `on_approval` decides what needs approval, and makes
        `on-request` the default policy. `on_input` answers the model's questions to the user,
        and `on_agent` runs one turn of an agent that the model has spawned. `on_elicitation`
        answers MCP servers' questions, and `on_plugin` installs a plugin that the model suggests.
        """
        callbacks = self._callbacks(tools, on_approval, on_input, on_agent)
        callbacks.on_elicitation, callbacks.on_plugin = on_elicitation, on_plugin
        settings["cwd"] = cwd
        settings["env"] = os.environb if env is None else env
        settings["umask"] = _dial.umask() if umask is None else umask
        settings["quiet"] = not (on_event or self._listens)
        opened = await self._connection.call(
            "session.open",
            callbacks.declare(
                wire_settings(settings), callbacks.toolbox.current or None, opening=True
            ),
            undo=lambda opened: [("session.close", {"session": opened["session"]})],
        )
        log_warnings(opened)
        self._connection.listen(opened["session"], on_event)
        self._connection.delegate(opened["session"], callbacks if callbacks.any else None)
        return Session(
            self._connection, opened["session"], callbacks, bool(settings.get("one_shot"))
        )

    @opening
    async def workspace(self, /, source: Source | None = None, **options: Any) -> Workspace:
        """A fresh folder with a session on it. `options` are those of `session`.

        `source` is a folder to copy, or a function that is given the new folder to fill.
        """
        folder, workspace = Folder(), None
        try:
            await self._connection.run(partial(folder.fill, source))
            session = await self.session(folder.path, **options)
            workspace = Workspace(self._connection, folder, session)
            await workspace.mark()
        except BaseException:
            await (workspace.close() if workspace else self._connection.run_shielded(folder.remove))
            raise
        return workspace

    @opening
    async def resume(
        self,
        session: str,
        *,
        tools: Tools = (),
        on_event: Listener | None = None,
        on_approval: OnApproval | None = None,
        on_input: OnInput | None = None,
        on_agent: OnAgent | None = None,
        on_elicitation: OnElicitation | None = None,
        on_plugin: OnPlugin | None = None,
    ) -> Session:
        """Takes over a lingering session. Its `resumed` says what happened meanwhile."""
        callbacks = self._callbacks(tools, on_approval, on_input, on_agent)
        callbacks.on_elicitation, callbacks.on_plugin = on_elicitation, on_plugin
        # Its events and requests may come before the answer.
        relieved = self._connection.delegate(session, callbacks if callbacks.any else None)
        replaced = self._connection.listen(session, on_event)
        try:
            state = await self._connection.call("session.resume", {"session": session})
        except BaseException:
            self._connection.listen(session, replaced)
            self._connection.delegate(session, relieved)
            raise
        return Session(self._connection, session, callbacks, resumed=Resumed.from_wire(state))

    async def status(self) -> Status:
        return Status.from_wire(await self._connection.call("daemon.status", {}))

    async def processes(self) -> list[ProcessInfo]:
        """The processes of all the daemon's sessions."""
        listed = await self._connection.call("process.list", {})
        return [ProcessInfo.from_wire(process) for process in listed["processes"]]

    async def request(self, method: str, /, **params: Any) -> Any:
        """Calls any method of the protocol, and returns its result as it came."""
        return await self._connection.call(method, params)

    def handle(self, method: str, handler: Handler) -> None:
        """Answers the daemon's `method` requests for sessions with no handler of their own."""
        self._connection.handle(None, method, handler)

    async def close(self) -> None:
        """Disconnects. The daemon then closes the sessions that do not linger."""
        await self._connection.close()

    def _callbacks(
        self,
        tools: Tools,
        on_approval: OnApproval | None,
        on_input: OnInput | None,
        on_agent: OnAgent | None,
    ) -> Callbacks:
        connection = self._connection
        callbacks = Callbacks(connection, table_of(connection, tools), on_approval, on_input)
        if on_agent:
            callbacks.agents = Children(connection, callbacks, on_agent, self._wrap_agent)
        return callbacks
