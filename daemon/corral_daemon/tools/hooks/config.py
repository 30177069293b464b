"""hooks.json, in the format of Codex."""

import os
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from corral import paths
from corral_daemon.base import spelling
from corral_daemon.base.config import Parsed, check, invalid, parse_json
from corral_daemon.base.settings import Table
from corral_daemon.base.text import OsText
from corral_daemon.tools.hooks import matchers
from corral_daemon.tools.hooks.matchers import Matcher

T = TypeVar("T", bound=Table)

PRE, POST, PERMISSION = EVENTS = ("PreToolUse", "PostToolUse", "PermissionRequest")
# An event that sounds like this is a misspelling, or another agent's name for one of ours.
_ABOUT_CALLS = re.compile(r"tool|shell|bash|command|exec|edit|write|readfile|mcp|permiss|approv")
_NOT_OURS = ("PostToolUseFailure", "PostToolBatch", "PermissionDenied", "BeforeToolSelection")
# Other agents' keys, without which a hook would do something else than its author meant.
_NOT_SUPPORTED = {
    "args": "put the arguments in `command`",
    "if": "let the hook look at tool_input",
    "command": "a command goes in the group's `hooks` list",
}
_LONGEST_SECONDS = 86_400


class Handler(Table, frozen=True, rename="camel"):
    type: Literal["command", "mcp_tool", "prompt", "agent"]
    command: OsText | None = None
    server: str | None = None
    tool: str | None = None
    input: dict[str, Any] | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    timeout_sec: Annotated[float, msgspec.Meta(ge=0)] | None = None  # Its name in earlier files.
    on_failure: Literal["block", "continue"] | None = None
    additional_context_limit: Annotated[int, msgspec.Meta(ge=0)] | None = None
    # Accepted, and of no use here.
    prompt: str | None = None
    status_message: str | None = None
    command_windows: str | None = None
    command_windows_: str | None = msgspec.field(default=None, name="command_windows")
    async_: bool = msgspec.field(default=False, name="async")

    def __post_init__(self) -> None:
        if self.type == "command" and not (self.command or "").strip():
            raise ValueError("The command is empty, and would let everything pass")
        if self.type == "mcp_tool" and not (self.server and self.tool):
            raise ValueError("A hook of the type mcp_tool needs a `server` and a `tool`")

    @property
    def name(self) -> str:
        return str(self.command) if self.type == "command" else f"{self.server}.{self.tool}"

    @property
    def seconds(self) -> float:
        """Codex takes 0 for one second."""
        given = self.timeout_sec if self.timeout is None else self.timeout
        return 600 if given is None else min(given or 1, _LONGEST_SECONDS)


class _Group(Table, frozen=True):
    hooks: list[dict[str, Any]] = []
    matcher: str | None = None
    description: str | None = None


class _File(Table, frozen=True):
    hooks: dict[str, Any] = {}
    description: str | None = None
    schema: str | None = msgspec.field(default=None, name="$schema")


class Hook(NamedTuple):
    matcher: Matcher
    handler: Handler


class HookTable(dict[str, list[Hook]]):
    """By event."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.ignored: list[str] = []  # A sentence for each part of the file that has no effect.

    def check_matchers(self, declared: Collection[str]) -> None:
        """`declared` has the names of the client's own tools."""
        for event, hooks in self.items():
            for hook in hooks:
                doubt = hook.matcher.doubt(declared)
                if doubt:
                    raise invalid(f"{self.path}: hooks.{event}", doubt)


def parse(path: str, text: str) -> HookTable:
    table = HookTable(path)
    others = []
    for event, groups in check(path, parse_json(path, text), _File).hooks.items():
        where = f"{path}: hooks.{event}"
        if event in EVENTS:
            for group in check(where, groups, list[dict[str, Any]]):
                table.setdefault(event, []).extend(_read_group(where, group, table.ignored))
        elif _is_meant_for_calls(event):
            raise invalid(where, f"{event!a} never fires; they are spelled {', '.join(EVENTS)}")
        elif groups:
            others.append(event)
    if others:
        table.ignored.append(f"{path}: Corral runs no hooks for {', '.join(others)}")
    return table


def _is_meant_for_calls(event: str) -> bool:
    sounds_so = _ABOUT_CALLS.search(spelling.folded(event)) or spelling.closest(event, EVENTS, 0.8)
    return bool(sounds_so) and event not in _NOT_OURS


def _read_group(where: str, written: dict[str, Any], ignored: list[str]) -> list[Hook]:
    group = _read(where, written, _Group, ignored)
    try:
        matcher = matchers.parse(group.matcher)
    except ValueError as error:
        raise invalid(where, error) from None
    if not group.hooks:
        ignored.append(f"{where}: the group for {matcher.text or '*'!r} has no `hooks` to run")
    hooks = []
    for entry in group.hooks:
        handler = _read(where, entry, Handler, ignored)
        if handler.type in ("command", "mcp_tool"):
            hooks.append(Hook(matcher, handler))
        elif handler.on_failure == "block":
            raise invalid(where, f"a {handler.type} hook cannot run, so it would block every call")
        else:
            ignored.append(f"{where}: a {handler.type} hook needs a model, so it is skipped")
    return hooks


def _read(where: str, written: dict[str, Any], kind: type[T], ignored: list[str]) -> T:
    """Codex passes over keys that it does not know. So does this, unless they look meant."""
    known = kind.__struct_encode_fields__
    kept = dict(written)
    for key in written:
        if key in known or spelling.closest(key, known):
            continue
        if key in _NOT_SUPPORTED:
            raise invalid(where, f"the key `{key}` has no meaning there; {_NOT_SUPPORTED[key]}")
        ignored.append(f"{where}: the key {key!r} is ignored")
        del kept[key]
    return check(where, kept, kind)


_file = Parsed(parse)


def load() -> HookTable:
    return _file.load(os.path.join(paths.config_folder(), "hooks.json"))
