"""hooks.json, in the format of Codex."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from corral import paths
from corral_daemon.base.config import Parsed, check, invalid
from corral_daemon.base.settings import Table
from corral_daemon.base.text import OsText

PRE, POST, PERMISSION = EVENTS = ("PreToolUse", "PostToolUse", "PermissionRequest")
_GUARDED = ("Bash", "Edit", "exec_command", "write_stdin", "apply_patch")
_NAMES = re.compile(r"[\w|,\s-]+")


class _Handler(Table, frozen=True, rename="camel"):
    type: Literal["command"]
    command: OsText
    timeout: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 600
    # Accepted, and of no use here.
    status_message: str | None = None
    command_windows: str | None = None
    async_: bool = msgspec.field(default=False, name="async")

    def __post_init__(self) -> None:
        if not self.command.strip():
            raise ValueError("The command is empty, and would let everything pass")


class _Group(Table, frozen=True):
    hooks: list[_Handler]
    matcher: str | None = None
    description: str | None = None


class _File(Table, frozen=True):
    hooks: dict[str, Any] = {}
    description: str | None = None
    schema: str | None = msgspec.field(default=None, name="$schema")


class Hook(NamedTuple):
    matcher: re.Pattern[str]
    command: str
    timeout: float


class HookTable(dict[str, list[Hook]]):
    """By event."""

    def matching(self, event: str, names: Iterable[str]) -> list[Hook]:
        return [hook for hook in self.get(event, ()) if any(map(hook.matcher.search, names))]


def parse(path: str, text: str) -> HookTable:
    try:
        document = json.loads(text.strip() or "{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise invalid(path, error) from None
    table = HookTable()
    for event, groups in check(path, document, _File).hooks.items():
        where = f"{path}: hooks.{event}"
        if event not in EVENTS:
            # Other events are the agent's own. A near miss would silently guard nothing.
            if _resembles_an_event(event):
                raise invalid(where, f"the events are spelled {', '.join(EVENTS)}")
            continue
        table[event] = [
            Hook(_matcher(where, group.matcher), handler.command, handler.timeout)
            for group in check(where, groups, list[_Group])
            for handler in group.hooks
        ]
    return table


def _resembles_an_event(name: str) -> bool:
    import difflib

    known = [event.lower() for event in EVENTS]
    return bool(difflib.get_close_matches(name.strip().lower(), known, cutoff=0.85))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice, and the first would be lost")
        found[key] = value
    return found


def _matcher(where: str, text: str | None) -> re.Pattern[str]:
    """A near miss of a built-in tool's name is refused, as it would silently guard nothing."""
    pattern = _pattern(where, (text or "").strip())
    plain = unicodedata.normalize("NFKC", text or "").casefold()
    words = {word.removesuffix(".") for word in re.split(r"[|,\s]+", plain)}
    for name in _GUARDED:
        if name.casefold() in words and not pattern.search(name):
            raise invalid(where, f"the matcher {text!r} misses the tool, which is spelled {name}")
    return pattern


def _pattern(where: str, text: str) -> re.Pattern[str]:
    if text in ("", "*"):
        return re.compile("")
    if _NAMES.fullmatch(text):  # No name has a space or a comma, so those can only separate.
        names = "|".join(re.findall(r"[\w-]+", text))
        return re.compile(rf"\A(?:{names})\Z")
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise invalid(where, f"the matcher {text!r}: {error}") from None


_file = Parsed(parse)


def load() -> HookTable:
    return _file.load(os.path.join(paths.config_folder(), "hooks.json"))
