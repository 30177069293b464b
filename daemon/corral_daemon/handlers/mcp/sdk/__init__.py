"""Everything that needs the MCP SDK. The rest of the daemon sees plain maps and Refusals."""

from corral_daemon.base.errors import Refusal


class SessionEnded(Refusal):
    """The server no longer knows this connection, and did nothing about the request."""

    def __init__(self, message: str) -> None:
        super().__init__("mcp_forgotten", message)


class ConnectionLost(Refusal):
    """The server may have acted on the request, or not."""

    def __init__(self, message: str) -> None:
        super().__init__("mcp_closed", message)
