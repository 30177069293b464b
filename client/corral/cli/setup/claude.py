"""Claude Code loses its own shell and file tools, and gets those of `corral mcp`.

Its other extension points fail open. A hook that cannot start lets the call run, and a shell prefix
leaves the file tools alone. A deny rule holds in every permission mode, and no project can lift it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from . import trial
from .settings import Settings, drop_if_empty, parse, read, restore

NAME = "Claude Code"
SERVER = ["mcp", "--keep-cwd"]
_ID = "corral"

_DENIED = [
    *("Bash", "PowerShell", "Monitor", "Read", "Write", "Edit", "NotebookEdit", "Glob", "Grep"),
    *("LSP", "EnterWorktree", "WebFetch", "Workflow", "Artifact"),
    # With these arguments, Claude Code itself runs git, or leaves prompts for later sessions.
    *("Agent(isolation:worktree)", "CronCreate(durable:true)"),
]
_REPLACED = {"Bash": "exec_command", "Read": "Read", "Write": "Write", "Edit": "Edit"}
# These touch neither files nor the host's network. A hook refuses all others, such as new ones.
_HARMLESS = (
    "mcp__.*|Agent|Task.*|TodoWrite|AskUserQuestion|(Enter|Exit)PlanMode|Skill|ToolSearch|WebSearch"
    "|SendMessage|ListAgents|ReportFindings|ScheduleWakeup|Cron.*|.*Mcp.*|StructuredOutput"
    "|ReadNotifications|PushNotification"
)
_REFUSAL = "echo 'That tool runs outside the sandbox. Use the tools of mcp__corral.' >&2; exit 2"
_HOOK = {"matcher": f"^(?!({_HARMLESS})$)", "hooks": [{"type": "command", "command": _REFUSAL}]}
_ENTRIES: dict[tuple[str, str], list[Any]] = {
    ("permissions", "deny"): _DENIED,
    ("permissions", "allow"): [f"mcp__{_ID}"],  # Corral asks its own questions.
    ("hooks", "PreToolUse"): [_HOOK],
}


def files() -> list[Settings]:
    moved, home = os.environ.get("CLAUDE_CONFIG_DIR"), os.path.expanduser("~")
    settings = os.path.abspath(os.path.join(moved or f"{home}/.claude", "settings.json"))
    state = os.path.abspath(os.path.join(moved or home, ".claude.json"))
    return [Settings(settings, _add_rules, _remove_rules), Settings(state, _add, _remove)]


def _add_rules(document: Any, argv: list[str]) -> None:
    for (section, key), entries in _ENTRIES.items():
        listed = document.setdefault(section, {}).setdefault(key, [])
        listed.extend([entry for entry in entries if entry not in listed])


def _remove_rules(document: Any, before: Any) -> None:
    present = [document.get(section, {}).get(key, ()) for section, key in _ENTRIES]
    if not any(f"mcp__{_ID}" in listed or _HOOK in listed for listed in present):
        return  # Any deny rule is then the user's own.
    for (section, key), entries in _ENTRIES.items():
        table, earlier = document.get(section, {}), before.get(section, {})
        if key in table:
            table[key] = [e for e in table[key] if e not in entries or e in earlier.get(key, ())]
        drop_if_empty(table, earlier, key)
        drop_if_empty(document, before, section)


def _add(document: Any, argv: list[str]) -> None:
    # Without alwaysLoad, the first request does not wait for a server that is slow to start.
    server = {"type": "stdio", "command": argv[0], "args": argv[1:], "alwaysLoad": True}
    document.setdefault("mcpServers", {})[_ID] = server


def _remove(document: Any, before: Any) -> None:
    servers = document.get("mcpServers", {})
    if SERVER[-1] in servers.get(_ID, {}).get("args", ()):
        restore(servers, before.get("mcpServers", {}), _ID)
        drop_if_empty(document, before, "mcpServers")


def warnings() -> Iterator[str]:
    document, state = (parse(each.path, read(each.path)) for each in files())
    permissions = document.get("permissions", {})
    rules = [*permissions.get("deny", ()), *permissions.get("ask", ())]
    if idle := [str(r) for r in rules if str(r).partition("(")[0] in _DENIED and r not in _DENIED]:
        yield (
            f"these rules do not apply to Corral's tools: {', '.join(idle)}. "
            "Put such paths in a profile's files.deny, and such commands in Corral's rules"
        )
    if matchers := [each for each in _matchers(document) if _is_idle(each)]:
        yield (
            f"your hooks for {', '.join(dict.fromkeys(matchers))} do not see Corral's tools. "
            "Move them to Corral's hooks, or match mcp__corral__exec_command, mcp__corral__Edit "
            "and the like"
        )
    for folder, project in state.get("projects", {}).items():
        if _ID in project.get("mcpServers", ()):
            yield (
                f"{folder} has its own MCP server `corral`, which comes before this setup. "
                "In that folder, run: claude mcp remove --scope local corral"
            )
        if _ID in project.get("disabledMcpServers", ()):
            yield f"{folder} has no shell or file tools until you enable `corral` there with /mcp"


def _matchers(document: Any) -> Iterator[str]:
    for groups in document.get("hooks", {}).values():
        for group in groups if isinstance(groups, list) else ():
            if isinstance(group, dict) and group != _HOOK:
                yield str(group.get("matcher"))


def _is_idle(matcher: str) -> bool:
    """Whether it matches a tool that is now off, and not the one that took its place."""
    with suppress(re.error):
        return any(
            re.fullmatch(matcher, old) and not re.fullmatch(matcher, f"mcp__{_ID}__{new}")
            for old, new in _REPLACED.items()
        )
    return False


def check(argv: list[str]) -> None:
    trial.check(argv, _dialogue)


def _dialogue(workspace: str, script: str) -> trial.Dialogue:
    client = {"name": "setup", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    call = {"name": "exec_command", "arguments": {"cmd": script}}
    rpc = {"jsonrpc": "2.0"}
    yield {**rpc, "id": 1, "method": "initialize", "params": hello}, lambda said: "id" in said
    yield {**rpc, "method": "notifications/initialized"}, None
    yield {**rpc, "id": 2, "method": "tools/call", "params": call}, lambda said: "id" in said
