"""What the model is told about `exec` and `wait`, and the arguments that they take."""

import re
from typing import Annotated, NamedTuple

import msgspec

from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.spec import Json, Key, object_schema, typed

EXEC, WAIT = Key(None, "exec"), Key(None, "wait")
MAX_TOKENS = 10_000

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_PRAGMA = re.compile(r"\s*// *@exec:(.*)")
_NAMED_NAMESPACES = 40


class Pragma(msgspec.Struct, forbid_unknown_fields=True):
    yield_time_ms: _Count = 30_000
    max_output_tokens: _Count = MAX_TOKENS


class Script(NamedTuple):
    source: str
    pragma: Pragma


class WaitArguments(msgspec.Struct):
    cell_id: str
    yield_time_ms: _Count = 10_000
    max_tokens: _Count = MAX_TOKENS
    terminate: bool = False


class _AsFunction(msgspec.Struct):
    input: str


FUNCTION_SCHEMA = object_schema(["input"], input=typed("string", "The JavaScript source."))


def parse_function(arguments: Json) -> Script:
    """For a provider with no freeform tools."""
    return parse_script(parser(_AsFunction)(arguments).input)


def parse_script(source: str) -> Script:
    source = source.removeprefix("\ufeff")
    if not source.strip():
        raise ValueError("the script is empty")
    if source.lstrip().startswith("```"):
        raise ValueError("the script is in a Markdown fence; send the source alone")
    if "\0" in source:
        raise ValueError("the script holds a NUL character; write it as \\0")
    if not (found := _PRAGMA.match(source)):
        return Script(source, Pragma())
    try:
        return Script(source, msgspec.json.decode(found[1], type=Pragma))
    except ValueError as error:
        wanted = "a JSON object with yield_time_ms or max_output_tokens"
        raise ValueError(f"the @exec line takes {wanted}: {error}") from None


_EXEC = """\
Runs JavaScript that calls tools and picks what you see of their results. The input is plain \
source, with no Markdown fence around it. It runs as a module with top-level await and fresh \
globals. It has no imports, console, files or network of its own, and its last value is ignored.

- `await tools.NAME(args)` calls a tool. A failure throws a string. Use Promise.all to run calls \
together. Calls and timers that are left when the script ends are cancelled.
- `text(value)` shows you a value, as JSON unless it is a string. `image(value)` shows you a data: \
URL, a result of view_image or an MCP image block.
- `store(key, value)` and `load(key)` keep JSON values from one script to the next.
- `ALL_TOOLS` lists every tool as {name, description}, with its signature in the description.
- `setTimeout` and `clearTimeout` are as usual. `exit()` ends the script at once. \
`yield_control()` returns the output so far, while the script goes on.

A script that is still running after 30 seconds returns a cell ID for `wait`. An optional first \
line changes that time and the size of the output:
// @exec: {"yield_time_ms": 30000, "max_output_tokens": 10000}"""


def exec_description(catalog: Catalog) -> str:
    parts = [_EXEC]
    if deferred := [tool for tool in catalog.tools.values() if tool.surfaces.search]:
        names = sorted({tool.key.namespace for tool in deferred if tool.key.namespace})
        among = f", among them those of {', '.join(names[:_NAMED_NAMESPACES])}" if names else ""
        parts.append(f"More tools are only in ALL_TOOLS{among}. Filter it to find them.")
    if declarations := catalog.declarations():
        parts.append(f"```ts\n{declarations}\n```")
    return "\n\n".join(parts)


WAIT_DESCRIPTION = "Waits for a script that `exec` left running, or stops it. Returns new output."
WAIT_SCHEMA = object_schema(
    ["cell_id"],
    cell_id=typed("string", "The cell ID that exec returned."),
    yield_time_ms=typed("integer", "How long to wait for its end. Default: 10000."),
    max_tokens=typed("integer", "The most output to return. The middle is cut. At most 10000."),
    terminate=typed("boolean", "Stop the script and its calls."),
)
