"""An `[mcp_servers.NAME]` table of config.toml, and the program or URL that it gives a session.

A server usually runs with no sandbox, and sandboxed commands write the workspace. So nothing of
the workspace, not even as the current folder, gets into a server's start unless its table asks.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from corral_daemon.base import config
from corral_daemon.base.config import invalid
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Table
from corral_daemon.base.text import OsText, convert, within
from corral_daemon.policy.paths import PathContext
from corral_daemon.tools.context import Context
from corral_daemon.tools.spec import Exposure

_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Url = Annotated[str, Meta(pattern=r"^https?://[^\s/]")]
_KEYS_OF = {
    "command": ("args", "env", "env_vars", "cwd", "profile"),
    "url": (
        "bearer_token_env_var",
        "http_headers",
        "env_http_headers",
        "oauth",
        "scopes",
        "oauth_resource",
    ),
}
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


# Keys of Codex's that change nothing here.
_HELPER = "Corral runs no such helper, so give the headers in env_http_headers"
_IGNORED = {
    "auth": "a server that asks for OAuth gets it, unless it is given a token",
    **dict.fromkeys(("http_headers_helper", "http_headers_helper_env_vars"), _HELPER),
    "startup_readiness": "a step waits for a server that is `required`, and briefly for others",
    "tool_input_schema_max_bytes": "schemas are passed on whole",
}

ApprovalMode = Literal["auto", "prompt", "writes", "approve"]


class ToolTable(Table, frozen=True):
    approval_mode: ApprovalMode | None = None
    output_token_limit: Annotated[int, Meta(ge=1)] | None = None


class _Variable(Table, frozen=True):
    name: str
    source: Literal["local"] = "local"


class OAuthTable(Table, frozen=True):
    client_id: str | None = None
    client_secret_env_var: str | None = None
    private_key_env_var: str | None = None
    client_metadata_url: Annotated[str, Meta(pattern=r"^https://[^\s/]+/\S")] | None = None
    issuer: _Url | None = None
    callback_port: Annotated[int, Meta(ge=0, le=65_535)] = 0
    callback_url: _Url | None = None
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"

    @property
    def secret_variable(self) -> str | None:
        return self.client_secret_env_var or self.private_key_env_var


class ServerTable(Table, frozen=True):
    command: OsText | None = None
    args: tuple[OsText, ...] = ()
    env: dict[OsText, OsText] = {}
    env_vars: tuple[str | _Variable, ...] = ()
    cwd: OsText | None = None
    profile: str | dict[str, Any] | None = None

    url: _Url | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    oauth: OAuthTable = OAuthTable()
    scopes: tuple[Annotated[str, Meta(pattern=r"^\S+\Z")], ...] | None = None
    oauth_resource: str | None = None

    enabled: bool = True
    required: bool = False
    startup_timeout_sec: _Seconds | None = None
    startup_timeout_ms: Annotated[int, Meta(gt=0, le=86_400_000)] = 30_000
    tool_timeout_sec: _Seconds = 60
    enabled_tools: frozenset[str] | None = None
    disabled_tools: frozenset[str] = frozenset()
    supports_parallel_tool_calls: bool = False
    omit_tools_from: frozenset[Literal["direct", "deferred", "code_mode"]] = frozenset()
    direct_only: bool = False
    default_tools_approval_mode: ApprovalMode = "approve"
    tools: dict[str, ToolTable] = {}

    # Accepted, as Codex's files have them. A server meant for another machine must not run here.
    name: str | None = None
    type: Literal["stdio", "http", "streamable_http", "streamable-http"] | None = None
    environment_id: Literal["local"] = "local"
    experimental_environment: Literal["local"] = "local"

    @property
    def startup_seconds(self) -> float:
        return self.startup_timeout_sec or self.startup_timeout_ms / 1000

    def exposure(self, *, can_search: bool) -> Exposure:
        omitted = self.omit_tools_from | ({"deferred", "code_mode"} if self.direct_only else set())
        scripts = "code_mode" not in omitted
        if can_search and "deferred" not in omitted:
            return Exposure.DEFERRED if scripts else Exposure.DEFERRED_MODEL_ONLY
        if "direct" not in omitted:
            return Exposure.DIRECT if scripts else Exposure.DIRECT_MODEL_ONLY
        return Exposure.CODE_MODE_ONLY if scripts else Exposure.HIDDEN


def _mistake(server: str, problem: object) -> Refusal:
    return invalid(config.path(), f"mcp_servers.{server}: {problem}")


def has_switch(entry: Any, key: str, value: bool) -> bool:
    """Reads a switch of an entry that may have mistakes elsewhere."""
    return isinstance(entry, dict) and entry.get(key) is value


def ignored_keys(entry: Any) -> dict[str, str]:
    """Each with the reason."""
    return {key: why for key, why in _IGNORED.items() if isinstance(entry, dict) and key in entry}


def read_table(server: str, entry: Any) -> ServerTable:
    if ignored_keys(entry):
        entry = {key: value for key, value in entry.items() if key not in _IGNORED}
    try:
        table = convert(entry, ServerTable)
    except msgspec.ValidationError as error:
        raise _mistake(server, config.with_hint(error, ServerTable)) from None
    if bool(table.command) == bool(table.url):
        raise _mistake(server, "it needs either `command` or `url`")
    other = "url" if table.command else "command"
    for key in _KEYS_OF[other]:
        if key in entry:
            raise _mistake(server, f"`{key}` is only for a server with a `{other}`")
    oauth = table.oauth
    if oauth.client_secret_env_var and oauth.private_key_env_var:
        raise _mistake(server, "oauth: a client has a secret or a private key, not both")
    if oauth.secret_variable and not (oauth.client_id and oauth.issuer):
        # Or the server could choose who gets the secret.
        raise _mistake(server, "oauth: a secret or a private key needs `client_id` and `issuer`")
    if oauth.grant == "client_credentials" and not oauth.secret_variable:
        raise _mistake(server, "oauth: client_credentials needs a secret or a private key")
    for name in table.env:
        if not name or "=" in name:
            raise _mistake(server, f"env: {name!r} cannot be the name of a variable")
    return table


@dataclass(frozen=True)
class Program:
    argv: tuple[str, ...]
    cwd: str
    inherited: dict[str, str]
    given: dict[str, str]  # The table asks for these, so a profile does not take them away.
    profile: str | dict[str, Any] | None
    workspace: str | None  # Matters only to a profile.
    # Left out of the repr, which is what tells one server from another.
    path_context: PathContext = field(repr=False)
    umask: int = field(repr=False)


@dataclass(frozen=True)
class Login:
    table: OAuthTable
    secret: str | None  # The client's secret or private key.
    scopes: tuple[str, ...] | None
    resource: str | None


@dataclass(frozen=True)
class Remote:
    url: str
    headers: dict[str, str]
    login: Login | None  # Unless the headers have a token.


def endpoint_of(server: str, table: ServerTable, context: Context) -> Program | Remote:
    path_context = context.outside.path_context
    if table.url:
        headers = _headers(server, table, path_context.variables)
        login = (
            None if "authorization" in headers else _login(server, table, path_context.variables)
        )
        return Remote(table.url, headers, login)
    assert table.command
    inherited = _pick(path_context.variables, _INHERITED) | {"PATH": search_path(context)}
    passed = tuple(entry if isinstance(entry, str) else entry.name for entry in table.env_vars)
    given = _pick(path_context.variables, passed) | {str(k): v for k, v in table.env.items()}
    return Program(
        (_expand(table.command, path_context), *table.args),
        os.path.join(path_context.workspace, _expand(table.cwd, path_context))
        if table.cwd
        else "/",
        inherited,
        given,
        table.profile,
        None if table.profile is None else path_context.workspace,
        path_context,
        context.outside.umask,
    )


def _login(server: str, table: ServerTable, variables: Mapping[str, str]) -> Login:
    source = table.oauth.secret_variable
    secret = variables.get(source, "").strip() if source else None
    if secret == "":
        raise _mistake(server, f"oauth: the session has no variable {source}")
    return Login(table.oauth, secret, table.scopes, table.oauth_resource)


def _pick(variables: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: variables[name] for name in names if name in variables}


def _expand(path: str, path_context: PathContext) -> str:
    return path_context.home + path[1:] if path == "~" or path.startswith("~/") else path


def search_path(context: Context) -> str:
    """The session's PATH, less what its commands could plant a program in."""
    path_context = context.outside.path_context
    roots = {path_context.workspace}
    for environment in context.environments.values():
        if not environment.via:
            roots |= {environment.cwd, *(rule.path for rule in environment.profile.write)}
    # A container may have its workspace mounted from here. What a far side says of it is not used.
    remote = (each for each in context.settings.environments or () if each.via)
    roots |= {os.path.realpath(os.path.join(context.settings.cwd, e.cwd or "")) for e in remote}
    # Whoever can write the home folder needs no such trick, and the user's programs are there.
    roots = {root for root in roots if not within(os.path.realpath(path_context.home), root)}

    def trusted(folder: str) -> bool:
        # A link on the way may lead into a root and out again, as a command sees fit.
        parts = folder.split("/")
        way = (os.path.realpath("/".join(parts[: end + 1])) for end in range(1, len(parts)))
        return os.path.isabs(folder) and not any(within(at, root) for at in way for root in roots)

    return (
        ":".join(filter(trusted, path_context.variables.get("PATH", "").split(":"))) or os.defpath
    )


def _headers(server: str, table: ServerTable, variables: Mapping[str, str]) -> dict[str, str]:
    headers = {name.lower(): value.strip() for name, value in table.http_headers.items()}
    for name, variable in table.env_http_headers.items():
        value = variables.get(variable, "").strip()
        if value:
            headers[name.lower()] = value
    source = table.bearer_token_env_var
    if source is not None:
        token = variables.get(source, "").strip()
        if not token:
            raise _mistake(server, f"bearer_token_env_var: the session has no variable {source}")
        headers["authorization"] = f"Bearer {token}"
    for name, value in headers.items():
        # The HTTP library would refuse it too, but quote the value, which may be a secret.
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise _mistake(
                server, f"the header {name!r} holds a character that HTTP does not allow"
            )
    return headers
