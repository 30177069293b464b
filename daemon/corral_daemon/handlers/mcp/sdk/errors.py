"""Why talking to a server failed, in words for the model."""

import httpx2
import pydantic
from mcp.shared.exceptions import MCPError

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

MESSAGE_BYTES = limits.FRAME_BYTES
_DETAIL_LENGTH = 2000


def too_large() -> Refusal:
    return Refusal("mcp_failed", f"it sent a message larger than {MESSAGE_BYTES >> 20} MiB")


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def describe(error: BaseException) -> str:
    # The transport knows the cause. A request only sees the connection close.
    match min(_leaves(error), key=lambda leaf: isinstance(leaf, MCPError)):
        case Refusal() as refusal:
            return refusal.message
        case MCPError() as answer:
            text = f"{answer.message} (error {answer.code})"
        case pydantic.ValidationError() as invalid:
            first = invalid.errors()[0]
            where = ".".join(map(str, first["loc"]))
            text = f"its reply is not valid MCP: {first['msg']} at `{where}`"
        case httpx2.RequestError() as lost:
            text = f"it cannot be reached: {str(lost) or type(lost).__name__}"
        case other:
            text = f"{type(other).__name__}: {other}"
    return text[:_DETAIL_LENGTH]
