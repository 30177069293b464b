"""Tells the client that a call is alive, and what its command last printed."""

import trio
from mcp.server.session import ServerSession
from rich.text import Text

from ..cli._text import printable
from .backend import Backend
from .calls import Call

_SECONDS = 0.5
_TAIL_BYTES = 2048
_LINE_LENGTH = 200


async def report(session: ServerSession, backend: Backend, call: Call) -> None:
    """It samples the output: a stream of every byte would slow a command that prints much."""
    offset, line = 0, f"Running {printable(call.name)}"
    process_id = call.process_id
    while True:
        await trio.sleep(_SECONDS)
        if call.process_id != process_id:  # It has started, or started again with a grant.
            offset, process_id = 0, call.process_id
        if process_id is not None:
            data, offset = await backend.read(process_id, offset)
            line = _last_line(data) or line
        await session.report_progress(round(trio.current_time() - call.began, 3), message=line)


def _last_line(data: bytes) -> str:
    lines = data[-_TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    return printable(Text.from_ansi(lines[-1]).plain[:_LINE_LENGTH]) if lines else ""
