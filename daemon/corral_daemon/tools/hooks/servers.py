"""Runs hooks of the type `mcp_tool`. The tool's text counts as a command's output would."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.tools.context import Context
from corral_daemon.tools.hooks.config import Handler
from corral_daemon.tools.hooks.processes import HookExit
from corral_daemon.tools.spec import Json

# Takes a server's name, a tool's name and its arguments.
CallServer = Callable[[Context, str, str, Json], Awaitable[Json]]

_PLACEHOLDER = re.compile(r"\$\{([^{}]+)\}")


async def run(call: CallServer, context: Context, handler: Handler, document: bytes) -> HookExit:
    assert handler.server and handler.tool
    arguments = _filled(handler.input or {}, json.loads(document))
    with trio.move_on_after(handler.seconds):
        result = await call(context, handler.server, handler.tool, arguments)
        text = "\n".join(item["text"] for item in result["content"] if item.get("type") == "text")
        if result.get("isError"):
            raise Refusal("mcp_failed", text[:1000])
        if not text and result.get("structuredContent"):
            text = json.dumps(result["structuredContent"])
        return HookExit(0, False, text.encode(errors="replace"), b"")
    return HookExit(None, True, b"", b"")


def _filled(template: Any, document: Json) -> Any:
    """A string that is one placeholder takes the field's value, of whatever type."""
    if isinstance(template, dict):
        return {key: _filled(value, document) for key, value in template.items()}
    if isinstance(template, list):
        return [_filled(value, document) for value in template]
    if not isinstance(template, str):
        return template
    whole = _PLACEHOLDER.fullmatch(template)
    if whole:
        return _field(whole[1], document)

    def as_text(found: re.Match[str]) -> str:
        value = _field(found[1], document)
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return _PLACEHOLDER.sub(as_text, template)


def _field(path: str, value: Any) -> Any:
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise Refusal("invalid_config", f"its input names `{path}`, which this call lacks")
        value = value[name]
    return value
