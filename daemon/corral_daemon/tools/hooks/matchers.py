"""Which calls a hook's `matcher` selects.

Codex compares a matcher with a tool's name exactly, so `shell` or `mcp__my-docs__wipe` loads and
guards nothing. Refusing every unknown name is no answer: one file serves all sessions, and servers
and clients add tools at any time. So a name that no tool has is compared loosely, call by call, and
only a matcher that is plainly a mistake is refused.
"""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from corral_daemon.base import spelling
from corral_daemon.base.spelling import folded
from corral_daemon.tools.spec import Key

# The further names that Codex matches a tool by.
_ALIASES = {
    "apply_patch": ("Write",),
    "collaboration__spawn_agent": ("spawn_agent", "Agent"),
    "multi_agent_v1__spawn_agent": ("spawn_agent", "Agent", "collaboration__spawn_agent"),
}
# What other agents, and earlier versions of Codex, call a tool.
_FOREIGN = {
    "exec_command": "sh shell shell_command local_shell unified_exec container.exec terminal "
    "run_shell_command run_terminal_cmd run_command execute_command execute_bash",
    "apply_patch": "patch MultiEdit NotebookEdit write_file edit_file create_file write_to_file "
    "str_replace str_replace_editor str_replace_based_edit_tool",
    "Read": "read_file",
    "update_plan": "TodoWrite",
    "request_user_input": "AskUserQuestion",
    "collaboration__spawn_agent": "Task",
    "multi_agent_v1__spawn_agent": "Task",
    "list_mcp_resources": "ListMcpResourcesTool",
    "read_mcp_resource": "ReadMcpResourceTool",
}
_BY_COMMANDS = "commands do that here, so match Bash, or restrict them in the profile"
_BY_PROVIDER = "the provider runs it, out of a hook's sight; the setting web_search turns it off"
# Other agents' tools that have no counterpart which a hook could see, or only a partial one.
ABSENT = {
    "Read": "commands read files too, so match Bash as well, or deny the files in the profile",
    **dict.fromkeys(("Grep", "Glob", "LS", "WebFetch"), _BY_COMMANDS),
    **dict.fromkeys(("WebSearch", "web_search"), _BY_PROVIDER),
}
EXACT_ONLY = ("Bash", "Edit", "Write", "Agent", "exec", "wait")
_GUARDED = ("Bash", "Edit", "exec_command", "write_stdin", "apply_patch")
_BUILT_IN = (*_GUARDED, "Write", "view_image", "update_plan", "spawn_agent", "tool_search")

_NAMES = re.compile(r"[\w|,\s-]+")
_WORD = re.compile(
    r"\^?(?:\\b)?(?:functions\\?\.)?((?:[\w-]|\\?\.(?=\w))+)(?:(?<![_-])\.\*)?(?:\\b)?\$?"
)
_ONE_GROUP = re.compile(r"\^?\((?:\?:)?([^()]*)\)\$?")
_TOKEN = re.compile(r"\\.|\[[^\]]*\]|.", re.S)
_WITH_ARGUMENTS = re.compile(r"\^?(\w+)\\?\(.*\)\$?")
# Where a regular expression may hold characters that no name does.
_SYNTAX = re.compile(r"\(\?(?:[a-z-]*:|<?[=!]|P<\w+>)|\[[^\[\]]*\](?!\])|\{[\d,]*\}")
_IN_NO_NAME = re.compile(r"[^\w.|^$*+?()\[\]\\-]", re.ASCII)
_HASH = re.compile(r"_[0-9a-f]{12}\Z")


class Matcher(NamedTuple):
    text: str
    exact: re.Pattern[str]
    words: tuple[str, ...]  # The plain names among its alternatives.
    for_servers: tuple[re.Pattern[str], ...]  # Its patterns for MCP tools, made tolerant.

    def matches(self, names: Iterable[str]) -> bool:
        return any(
            self.exact.search(alias) for name in names for alias in (name, *_ALIASES.get(name, ()))
        )

    def means(self, names: tuple[str, ...], key: Key, offered: Collection[str]) -> bool:
        """Whether it names the tool loosely. A word that is another tool's name means that one."""
        return any(pattern.search(key.flat) for pattern in self.for_servers) or any(
            stands_for(word, names, key)
            for word in self.words
            if word == key.flat or word not in offered
        )

    def doubt(self, declared: Collection[str]) -> str | None:
        """Why it is a mistake, unless the client has `declared` a tool that explains it."""
        for word in self.words if _NAMES.fullmatch(self.text) else ():
            meant = "*" if folded(word) in ("all", "any") else _slip_of(word)
            if meant and word not in declared:
                return (
                    f"the matcher {self.text!r} misses the tool, which is spelled {meant}. "
                    f"If a tool really has the name {word}, write ^{word}$"
                )
        for part in _alternatives(self.text):
            found = _WITH_ARGUMENTS.fullmatch(part.strip())
            is_tool = found and found[1] in (*_BUILT_IN, *ABSENT, "Shell", "shell")
            if found and is_tool and not any(map(self.exact.search, (found[1], *declared))):
                return _no_arguments(self.text, found[1])
        return None


def _alternatives(source: str) -> list[str]:
    """Splits a regular expression at each `|` that is in no group."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(source):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _slip_of(word: str) -> str | None:
    near = (name for name in _BUILT_IN if folded(name)[0] == folded(word)[:1])
    return next((name for name in near if spelling.is_slip(word, name)), None)


def _no_arguments(text: str, name: str) -> str:
    return (
        f"the matcher {text!r} would never match: it sees a tool's name, and not its arguments. "
        f"Write {name}, and let the hook look at tool_input"
    )


@functools.lru_cache(maxsize=4096)
def stands_for(word: str, names: tuple[str, ...], key: Key) -> bool:
    if word in EXACT_ONLY or word in ABSENT:
        return False
    flat = _HASH.sub("", key.flat)
    spellings = [*names, key.flat, flat, _HASH.sub("", key.name)]
    spellings += [other for name in names for other in _ALIASES.get(name, ())]
    spellings += [other for name in names for other in _FOREIGN.get(name, "").split()]
    if key.namespace:
        spellings += [key.namespace, flat.removeprefix("mcp__")]
    is_slip = flat.startswith("mcp__") and spelling.is_slip(word, flat)
    return is_slip or folded(word) in map(folded, spellings)


def parse(written: str | None) -> Matcher:
    """Raises ValueError."""
    text = (written or "").strip()
    if text in ("", "*"):
        return Matcher(text, re.compile(""), (), ())
    # No name has a space or a comma, so those can only separate.
    if _NAMES.fullmatch(text):
        source = r"\A(?:{})\Z".format("|".join(re.findall(r"[\w-]+", text)))
        parts = re.findall(r"[\w-]+", text)
    else:
        source = re.sub(r"\s*(?:\||,(?![\d,]*\}))\s*", "|", text.strip(","))
        source = re.sub(r"\(\?<(?=\w)", "(?P<", source).replace(r"\z", r"\Z")  # Rust's syntax.
        group = _ONE_GROUP.fullmatch(source)
        parts = _alternatives(group[1] if group else source)
    _check_parts(text, parts)
    try:
        exact = re.compile(source)
        for_servers = tuple(_tolerant(part) for part in parts if _is_for_servers(part))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the matcher {text!r} is not a regular expression: {error}") from None
    plain = unicodedata.normalize("NFKC", text).casefold()
    typed = {word.removesuffix(".") for word in re.split(r"[|,\s]+", plain)}
    for name in _GUARDED:
        if name.casefold() in typed and not exact.search(name):
            raise ValueError(f"the matcher {text!r} misses the tool, which is spelled {name}")
    stray = _IN_NO_NAME.search(_SYNTAX.sub("", source))
    if stray:
        raise ValueError(f"the matcher {text!r} holds {spelling.named(stray[0])}, and no name does")
    names = (_WORD.fullmatch(part) for part in parts if not _is_for_servers(part))
    words = [found[1].replace("\\", "") for found in names if found]
    return Matcher(text, exact, tuple(words), for_servers)


def _check_parts(text: str, parts: list[str]) -> None:
    if not any(parts):
        raise ValueError(f"the matcher {text!r} names no tool; write * for every tool")
    # Claude Code's permission rules, such as Bash(git push:*) and Edit(*.py).
    found = re.search(r"(\w+) ?\\?\((?:\*|(?!\?)[^()|]*(?:[:/]|\w \S))", text)
    if found:
        raise ValueError(_no_arguments(text, found[1]))


def _is_for_servers(part: str) -> bool:
    is_name = _WORD.fullmatch(part) and "*" not in part
    return part.lstrip("^").lower().startswith(("mcp_", "mcp.")) and not is_name


def _tolerant(part: str) -> re.Pattern[str]:
    """A server's `-` is `_` in its tools' names, and a `*` after `_` is meant as a wildcard."""
    outside_classes = re.sub(r"\\?-(?![^\[]*\])", "_", part)
    return re.compile(outside_classes.replace("_*", "_.*"), re.IGNORECASE)
