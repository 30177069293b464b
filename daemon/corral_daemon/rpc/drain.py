"""The time before a stop, in which work that has begun may finish and none may begin."""

from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.session.session import Session
from corral_daemon.session.sessions import STOPPING, Sessions

_NEW_WORK = ("step.open", "step.dispatch", "tool.call", "process.start")
_POLL_SECONDS = 0.02


def refuse_new_work(methods: dict[str, Method]) -> None:
    """Changes the table itself, so that until now no call has paid for a check."""
    for name in _NEW_WORK:
        methods[name] = _refusing(methods[name])


def _refusing(method: Method) -> Method:
    async def run(connection: Connection, params: Any) -> object:
        # That call is how the result of a command that has yielded is fetched.
        if getattr(params, "name", None) == "write_stdin" and not params.namespace:
            return await method.run(connection, params)
        raise Refusal("stopping", STOPPING)

    return method._replace(run=run)


async def wait_for_work(sessions: Sessions) -> None:
    while any(map(_is_working, sessions)):
        await trio.sleep(_POLL_SECONDS)


def _is_working(session: Session) -> bool:
    """With no client, its results would be lost with the daemon anyway."""
    return (connection := session.link.connection) is not None and (
        bool(session.dispatcher.running or session.program_calls or connection.outbox.backlog)
        or any(
            not process.end_reported if process.command.for_model else process.exit_code is None
            for process in session.processes
        )
    )
