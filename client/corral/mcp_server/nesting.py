"""Keeps Corral from being its own MCP server.

If config.toml lists `corral mcp`, each session starts a server that opens another session.
"""

from contextlib import suppress

import psutil

from ..errors import CorralError

MESSAGE = (
    "`corral mcp` cannot serve Corral itself, as each session would start another. "
    "Remove it from [mcp_servers] in Corral's config.toml"
)
# How the daemon introduces itself, for a server that is not its descendant or has lost its mark.
DAEMON_NAME = "corral"


def refuse_if_started_by_a_daemon() -> None:
    """Perhaps through a gateway. A server is what the daemon starts for no call."""
    own = psutil.Process()
    for process in (own, *own.parents()):
        with suppress(psutil.Error):
            if process.environ().get("CORRAL_TOOL_CALL_ID") == "":
                raise CorralError("invalid_config", MESSAGE)
