"""What the user has configured that has no effect on a step, and is no reason to refuse it."""

import re
from collections.abc import Iterator

from corral_daemon.base import spelling
from corral_daemon.policy.rules.ruleset import overlap
from corral_daemon.tools.context import Context
from corral_daemon.tools.hooks import matchers
from corral_daemon.tools.hooks.matchers import Matcher
from corral_daemon.tools.spec import Key

# Those that exist only in some steps, and are not otherwise accounted for.
_OCCASIONAL = [Key(None, name) for name in ("tool_search", "exec", "wait")]


def allowing(key: Key) -> tuple[str, ...]:
    """The entries of `allowed_tools` that admit a tool."""
    return str(key), key.flat, f"{key.namespace or 'functions'}.*"


def find(context: Context, keys: list[Key], *, all_listed: bool) -> list[tuple[str, str]]:
    """Each setting's name, and a sentence. `keys` are those of the tools, on or off.

    Until `all_listed`, a name that no tool has may be that of an MCP server's.
    """
    keys = [*keys, *_OCCASIONAL]
    found = [("hooks.json", text) for text in _of_hooks(context, keys, all_listed)]
    found += [("allowed_tools", text) for text in _of_allowed_tools(context, keys) if all_listed]
    found += [("rules", text) for text in context.policy.unread]
    found += [("rules", text) for text in _of_network_rules(context)]
    found += [("rules", text) for text in _of_patch_rules(context)]
    return list(dict.fromkeys(found))


def _of_network_rules(context: Context) -> Iterator[str]:
    rules = context.policy.rules
    for environment in context.environments.values():
        profile = environment.profile
        if not profile.confined:
            for rule in (*rules.denied_hosts, *rules.asked_hosts):
                yield f"{rule.origin}: with no sandbox, {rule} can still be reached"
        for rule in rules.asked_hosts:
            if any(overlap(allowed, rule) for allowed in profile.hosts):
                yield f"{rule.origin}: nobody is asked about {rule}, as the profile allows it"


def _of_patch_rules(context: Context) -> Iterator[str]:
    for rule in context.policy.rules.restricting("apply_patch"):
        yield f"{rule.origin}: rules do not see patches; use a hook, or the profile's read_only"


def _of_hooks(context: Context, keys: list[Key], all_listed: bool) -> Iterator[str]:
    table = context.hooks
    yield from table.ignored
    for event, hooks in table.items():
        where = f"{table.path}: hooks.{event}"
        for matcher, handler in hooks:
            if handler.type == "mcp_tool" and handler.server not in context.config.mcp_servers:
                yield f"{where}: config.toml has no MCP server {handler.server!r}"
            for word in matcher.words:
                if word in matchers.ABSENT and word not in context.settings.dynamic_names:
                    calls = "only the tool of that name" if word == "Read" else "no call"
                    yield f"{where}: {word} matches {calls}: {matchers.ABSENT[word]}"
            for name in _unmatched(matcher, keys) if all_listed else ():
                yield f"{where}: {_no_tool(name, keys)}"


def _unmatched(matcher: Matcher, keys: list[Key]) -> list[str]:
    if not matcher.words:
        names = ["Bash", "Edit", *(key.flat for key in keys)]
        loosely = any(matcher.means((key.flat,), key, ()) for key in keys)
        return [] if loosely or matcher.matches(names) else [matcher.text]
    idle = [p.pattern for p in matcher.for_servers if not any(p.search(k.flat) for k in keys)]
    return idle + [
        word
        for word in matcher.words
        if word not in (*matchers.EXACT_ONLY, *matchers.ABSENT)
        and not any(
            matchers.stands_for(word, (key.flat,), key)
            or (re.search(word, key.flat) and matcher.matches([key.flat]))
            for key in keys
        )
    ]


def _of_allowed_tools(context: Context, keys: list[Key]) -> Iterator[str]:
    known = {name for key in keys for name in allowing(key)}
    for name in context.settings.allowed_tools or ():
        if name not in known:
            yield f"allowed_tools: {_no_tool(name, keys)}"


def _no_tool(name: str, keys: list[Key]) -> str:
    near = spelling.closest(name, (key.flat for key in keys))
    return f"{name!r} matches no tool so far" + (f"; the nearest is {near}" if near else "")
