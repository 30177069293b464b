"""What every tool from outside Corral goes through: MCP's, extensions' and the client's."""

import logging
import re
from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.base.portable import portable
from corral_daemon.tools.arguments import SchemaParser
from corral_daemon.tools.spec import Handler, Json, Key, Skipped, Tool

log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


def compiled(schema: Any) -> SchemaParser | ValueError:
    """The slow part of `outside_tool`, which a source of many tools does ahead, in a thread."""
    try:
        return SchemaParser(schema)
    except ValueError as error:
        return ValueError(str(error))


def outside_tool(
    key: Key,
    origin: str,
    description: str,
    schema: Any,
    run: Handler,
    **options: Any,
) -> Tool | Skipped:
    """`schema` may be `compiled` already. `options` are the other fields of a Tool."""
    if not all(_NAME.fullmatch(part) for part in key if part is not None):
        return unusable(key, origin, "a name is 1 to 128 letters, digits, `_` or `-`")
    parse = schema if isinstance(schema, SchemaParser | ValueError) else compiled(schema)
    if isinstance(parse, ValueError):
        return unusable(key, origin, parse)
    # Providers refuse a schema that lacks these, which mean nothing more.
    parameters = {"type": "object", "properties": {}, **parse.schema}
    return Tool(
        key=key,
        origin=origin,
        description=description,
        parameters=parameters,
        parse=parse,
        parse_briefly=parse.briefly,
        run=run,
        **options,
    )


def unusable(key: Key, origin: str, problem: object) -> Skipped:
    log.warning("skipped the tool %r of %s: %s", str(key), origin, problem)
    return Skipped(key, origin, "invalid", str(problem))


def checked_output(output: Any) -> str | list[Json]:
    if isinstance(output, str):
        return output
    if isinstance(output, list) and all(map(_is_content, output)):
        try:
            return list(portable(output))
        except ValueError as error:
            raise Refusal("invalid_params", f"its output cannot be passed on: {error}") from None
    message = "its output is neither text nor a list of input_text and input_image items"
    raise Refusal("invalid_params", message)


def _is_content(item: Any) -> bool:
    if not isinstance(item, dict) or item.get("type") not in ("input_text", "input_image"):
        return False
    return isinstance(item.get("text" if item["type"] == "input_text" else "image_url"), str)
