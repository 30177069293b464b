"""An `[mcp_servers.NAME]` table of config.toml."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from corral_daemon.base import config
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import OsText, convert
from corral_daemon.base.settings import Table
from corral_daemon.base.userfiles import invalid
from corral_daemon.tools.spec import Exposure

_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_KEYS_OF = {
    "command": ("args", "env", "env_vars", "cwd", "profile"),
    "url": ("bearer_token_env_var", "http_headers", "env_http_headers"),
}


class ServerTable(Table, frozen=True):
    command: OsText | None = None
    args: tuple[OsText, ...] = ()
    env: dict[OsText, OsText] = {}
    env_vars: tuple[str, ...] = ()
    cwd: OsText | None = None
    profile: str | dict[str, Any] | None = None

    url: Annotated[str, Meta(pattern=r"^https?://[^\s/]")] | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}

    enabled: bool = True
    required: bool = False
    startup_timeout_sec: _Seconds = 30
    tool_timeout_sec: _Seconds = 60
    enabled_tools: frozenset[str] | None = None
    disabled_tools: frozenset[str] = frozenset()
    supports_parallel_tool_calls: bool = False
    omit_tools_from: frozenset[Literal["direct", "deferred", "code_mode"]] = frozenset()
    direct_only: bool = False

    def why_off(self, tool: str) -> str | None:
        if tool in self.disabled_tools:
            return "it is in its server's disabled_tools"
        if self.enabled_tools is not None and tool not in self.enabled_tools:
            return "it is not in its server's enabled_tools"
        return None

    def exposure(self, *, can_search: bool) -> Exposure:
        omitted = self.omit_tools_from | ({"deferred", "code_mode"} if self.direct_only else set())
        scripts = "code_mode" not in omitted
        if can_search and "deferred" not in omitted:
            return Exposure.DEFERRED if scripts else Exposure.DEFERRED_MODEL_ONLY
        if "direct" not in omitted:
            return Exposure.DIRECT if scripts else Exposure.DIRECT_MODEL_ONLY
        return Exposure.CODE_MODE_ONLY if scripts else Exposure.HIDDEN


def mistake(server: str, problem: object) -> Refusal:
    return invalid(config.path(), f"mcp_servers.{server}: {problem}")


def says(entry: Any, key: str, value: bool) -> bool:
    """Reads a switch of an entry that may have mistakes elsewhere."""
    return isinstance(entry, dict) and entry.get(key) is value


def read_table(server: str, entry: Any) -> ServerTable:
    try:
        table = convert(entry, ServerTable)
    except msgspec.ValidationError as error:
        raise mistake(server, error) from None
    if bool(table.command) == bool(table.url):
        raise mistake(server, "it needs either `command` or `url`")
    other = "url" if table.command else "command"
    for key in _KEYS_OF[other]:
        if key in entry:
            raise mistake(server, f"`{key}` is only for a server with a `{other}`")
    for name in table.env:
        if not name or "=" in name:
            raise mistake(server, f"env: {name!r} cannot be the name of a variable")
    return table
