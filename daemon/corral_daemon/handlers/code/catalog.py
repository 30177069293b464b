"""The tools as scripts see them: their names, what each takes and gives, and the types of those.

A model that calls a tool reads a text. A script wants a value that it can pick from, so the results
of the core tools are turned into objects here, beside the declarations that promise their shape.
"""

import itertools
import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.typescript import comment, type_of
from corral_daemon.handlers.mcp.tools import is_mcp_tool
from corral_daemon.tools.spec import Json, Key, Kind, Outcome, Status, Tool

_RESULT_TYPES = {
    "CommandResult": """\
// Has exit_code once the command has exited, and session_id while any of its processes runs.
type CommandResult = { output: string; exit_code?: number; session_id?: number; chunk_id: string; \
wall_time_seconds: number; original_token_count: number; \
waited_until?: "match" | "quiet" | "exit" | "timeout"; \
denials?: Array<{ operation: string; target: string; grant: object | null }> };""",
    "McpResult": """\
type McpResult = { content: Array<{ type: string; text?: string; data?: string; \
mimeType?: string }>; structuredContent?: unknown; isError?: boolean };""",
}

_PATCH = Key(None, "apply_patch")
_CORE_RESULTS = {
    "exec_command": "CommandResult",
    "write_stdin": "CommandResult",
    "apply_patch": "{}",
    "view_image": "{ image_url: string; detail: string }",
}
_HEADER = re.compile(r"Chunk ID: (\w+)\n.*?^Original token count: (\d+)$", re.DOTALL | re.MULTILINE)


def _takes_text(tool: Tool) -> bool:
    """apply_patch does so also where the provider makes it a function of one argument."""
    return tool.kind is Kind.FREEFORM or (tool.key == _PATCH and tool.origin == "core")


def _parameter_of(tool: Tool) -> str:
    return "input: string" if _takes_text(tool) else f"args: {type_of(tool.parameters)}"


def _result_type(tool: Tool) -> str:
    if tool.origin == "core":
        return _CORE_RESULTS.get(tool.key.name, "unknown")
    return "McpResult" if is_mcp_tool(tool) else "unknown"


def payload_of(tool: Tool, json: str) -> Any:
    if not _takes_text(tool):
        return json
    try:
        text = msgspec.json.decode(json, type=str)
    except ValueError:
        raise Refusal("invalid_params", "it takes one string of well-formed text") from None
    return text if tool.kind is Kind.FREEFORM else {tool.parameters["required"][0]: text}


def reply_of(tool: Tool, outcome: Outcome) -> Json:
    """`value`, or the `error` to throw.

    The details of a blocked or aborted call hold output that its hooks have not let through.
    """
    if outcome.status in (Status.COMPLETED, Status.FAILED) and "mcp" in outcome.details:
        return {"value": outcome.details["mcp"]}  # Where `isError` is part of the result.
    if outcome.status is not Status.COMPLETED:
        return {"error": _text(outcome.output)}
    match _result_type(tool), outcome.output:
        case "CommandResult", output:
            return {"value": _command_result(_text(output), outcome.details["exec"])}
        case "{}", _:
            return {"value": {}}
        case _, [{"type": "input_image", **image}]:
            return {"value": image}
    return {"value": outcome.output}


def _text(output: str | list[Json]) -> str:
    if isinstance(output, str):
        return output
    return "\n".join(item["text"] for item in output if item["type"] == "input_text")


def _command_result(text: str, ran: Json) -> Json:
    header = _HEADER.match(text)  # A patch that was sent as a command has none.
    size = len(ran["output"].encode())
    fields = {
        "chunk_id": header[1] if header else "",
        "wall_time_seconds": ran["wall_time"],
        "exit_code": ran["exit_code"],
        "session_id": ran.get("process_id"),
        "original_token_count": int(header[2]) if header else math.ceil(size / 4),
        "output": ran["output"],
        "accepted_bytes": ran.get("accepted_bytes"),
        "waited_until": ran.get("waited_until"),
        "screen": ran.get("screen"),
        "denials": ran.get("denials") or None,
        "created": ran.get("created") or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


class Catalog:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        listed = list(tools)
        own_names = {tool.key.flat for tool in listed}
        for tool in listed:
            # A name that had to change gives way to one that is a tool's own.
            wanted = _identifier(tool.key.flat)
            numbered = (f"{wanted}_{number}" for number in itertools.count(2))
            for name in itertools.chain([wanted], numbered):
                if name not in self.tools and (name == tool.key.flat or name not in own_names):
                    self.tools[name] = tool
                    break

    def declarations(self) -> str:
        """For the description of `exec`. It leaves out what the model is meant to look up."""
        shown = {name: tool for name, tool in self.tools.items() if not tool.surfaces.search}
        used = set(map(_result_type, shown.values()))
        parts = [text for name, text in _RESULT_TYPES.items() if name in used]
        introduced = set()
        for name, tool in shown.items():
            if tool.namespace_description.strip() and tool.key.namespace not in introduced:
                introduced.add(tool.key.namespace)
                about = f"About {tool.key.namespace}: {tool.namespace_description}"
                parts.append(comment(about).rstrip())
            parts.append(comment(tool.description) + _signature(name, tool))
        return "\n\n".join(parts)

    @cached_property
    def messages(self) -> bytes:
        """What a host needs for `tools` and ALL_TOOLS."""
        described = [
            {"name": name, "description": f"{tool.description}\n\n{_signature(name, tool)}".strip()}
            for name, tool in self.tools.items()
        ]
        return protocol.encode("names", list(self.tools)) + protocol.encode("catalog", described)


def _identifier(flat: str) -> str:
    return ("_" if flat[0].isdigit() else "") + flat.replace("-", "_")


def _signature(name: str, tool: Tool) -> str:
    return f"tools.{name}({_parameter_of(tool)}): Promise<{_result_type(tool)}>;"
