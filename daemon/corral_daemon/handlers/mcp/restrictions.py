"""Which of a server's tools its table turns off, asks about or limits.

People copy a tool's name from where they see it, as `mcp__docs__wipe` for the server's `wipe`. Only
the server's list can tell what an entry means, and the list may change. So an entry is resolved
against each list: exactly if a tool has its name, and else loosely, but only ever to restrict.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from corral_daemon.base import limits, spelling
from corral_daemon.base.spelling import folded
from corral_daemon.handlers.mcp.config import ApprovalMode, ServerTable, ToolTable
from corral_daemon.handlers.mcp.listing import Listed


class Restrictions:
    def __init__(
        self, server: str, namespace: str, table: ServerTable, names: dict[str, str]
    ) -> None:
        """`names` has the model's name for each of the server's."""
        self._table = table
        self._names = names
        owners = (server, f"mcp__{server}", namespace)
        self._prefixes = ["", *(owner + mark for owner in owners for mark in (".", "__"))]
        self.unmatched: list[tuple[str, str]] = []  # Entries that do nothing, and why.
        self._disabled = self._resolve("disabled_tools", table.disabled_tools)
        self._own = self._resolve("tools", table.tools)
        for entry in sorted((table.enabled_tools or frozenset()) - names.keys()):
            self._note("enabled_tools", entry)

    def why_off(self, tool: str) -> str | None:
        if tool in self._table.disabled_tools:
            return "it is in its server's disabled_tools"
        if tool in self._disabled:
            return f"its server's disabled_tools has {self._disabled[tool][0]!r}, which means it"
        if self._table.enabled_tools is not None and tool not in self._table.enabled_tools:
            return "it is not in its server's enabled_tools"
        return None

    def asks(self, tool: Listed) -> bool:
        exact = self._table.tools.get(tool.name, ToolTable()).approval_mode
        modes: list[ApprovalMode | None] = [exact or self._table.default_tools_approval_mode]
        modes += [table.approval_mode for table in self._tables(tool.name)]
        asking = {"prompt": True, "writes": not tool.read_only, "auto": not tool.harmless}
        return any(asking.get(mode or "") for mode in modes)

    def tokens(self, tool: str) -> int:
        given = filter(None, (table.output_token_limit for table in self._tables(tool)))
        return min([limits.MCP_TEXT_TOKENS, *given])

    def _tables(self, tool: str) -> list[ToolTable]:
        return [self._table.tools[entry] for entry in self._own.get(tool, ())]

    def _resolve(self, key: str, entries: Iterable[str]) -> dict[str, list[str]]:
        """The entries, by the tools that they mean."""
        found: dict[str, list[str]] = {}
        for entry in sorted(entries):
            tools = self._meant_by(entry)
            if not tools:  # It may be several names in one string.
                tools = [t for word in re.split(r"[,;|\s]+", entry) for t in self._meant_by(word)]
            if not tools:
                self._note(key, entry)
            for tool in tools:
                found.setdefault(tool, []).append(entry)
        return found

    def _meant_by(self, entry: str) -> list[str]:
        if entry in self._names:
            return [entry]
        spellings = [
            (tool, prefix + name)
            for tool, for_model in self._names.items()
            for name in {tool, for_model}
            for prefix in self._prefixes
        ]
        if "*" in entry or "?" in entry:
            pattern = entry.strip().strip("^$").replace(".*", "*").lower()
            # The prefix must be spelled out, or `doc*` would mean every tool of `docs`.
            whole = pattern.startswith(tuple(prefix.lower() for prefix in self._prefixes[1:]))
            candidates = (
                spellings if whole else [*self._names.items(), *((t, t) for t in self._names)]
            )
            return [tool for tool, name in candidates if fnmatchcase(name.lower(), pattern)]
        wanted = folded(entry)
        same = [tool for tool, name in spellings if wanted and folded(name) == wanted]
        return same or [tool for tool, name in spellings if spelling.is_slip(entry, name)]

    def _note(self, key: str, entry: str) -> None:
        near = next(iter(self._meant_by(entry)), None) or spelling.closest(entry, self._names, 0.6)
        advice = f"; the nearest is {near!r}" if near else ""
        self.unmatched.append((entry, f"`{key}` has {entry!r}, and no tool has that name{advice}"))
