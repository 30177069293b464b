"""How one session reaches a server: a program to start, or a URL.

A server usually runs with no sandbox, and sandboxed commands write the workspace. So nothing of
the workspace, not even as the current folder, gets into a server's start unless its table asks.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from corral_daemon.base.ostext import within
from corral_daemon.handlers.mcp.config import ServerTable, mistake
from corral_daemon.policy.place import Place
from corral_daemon.tools.context import Context

_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True)
class Program:
    argv: tuple[str, ...]
    cwd: str
    inherited: dict[str, str]
    given: dict[str, str]  # The table asks for these, so a profile does not take them away.
    profile: str | dict[str, Any] | None
    workspace: str | None  # Matters only to a profile.
    # Left out of the repr, which is what tells one server from another.
    place: Place = field(repr=False)
    umask: int = field(repr=False)


@dataclass(frozen=True)
class Remote:
    url: str
    headers: dict[str, str]


def endpoint_of(server: str, table: ServerTable, context: Context) -> Program | Remote:
    place = context.outside.place
    if table.url:
        return Remote(table.url, _headers(server, table, place.variables))
    assert table.command
    inherited = _pick(place.variables, _INHERITED) | {"PATH": _search_path(context)}
    given = _pick(place.variables, table.env_vars) | {str(k): v for k, v in table.env.items()}
    return Program(
        (_expand(table.command, place), *table.args),
        os.path.join(place.workspace, _expand(table.cwd, place)) if table.cwd else "/",
        inherited,
        given,
        table.profile,
        None if table.profile is None else place.workspace,
        place,
        context.outside.umask,
    )


def _pick(variables: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: variables[name] for name in names if name in variables}


def _expand(path: str, place: Place) -> str:
    return place.home + path[1:] if path == "~" or path.startswith("~/") else path


def _search_path(context: Context) -> str:
    """The session's PATH, less what its commands could plant a program in."""
    place = context.outside.place
    roots = {place.workspace}
    for environment in context.environments.values():
        roots |= {environment.cwd, *(rule.path for rule in environment.profile.write)}
    # Whoever can write the home folder needs no such trick, and the user's programs are there.
    roots = {root for root in roots if not within(os.path.realpath(place.home), root)}

    def trusted(folder: str) -> bool:
        # A link on the way may lead into a root and out again, as a command sees fit.
        parts = folder.split("/")
        way = (os.path.realpath("/".join(parts[: end + 1])) for end in range(1, len(parts)))
        return os.path.isabs(folder) and not any(within(at, root) for at in way for root in roots)

    return ":".join(filter(trusted, place.variables.get("PATH", "").split(":"))) or os.defpath


def _headers(server: str, table: ServerTable, variables: Mapping[str, str]) -> dict[str, str]:
    headers = {name.lower(): value.strip() for name, value in table.http_headers.items()}
    for name, variable in table.env_http_headers.items():
        if value := variables.get(variable, "").strip():
            headers[name.lower()] = value
    if (source := table.bearer_token_env_var) is not None:
        if not (token := variables.get(source, "").strip()):
            raise mistake(server, f"bearer_token_env_var: the session has no variable {source}")
        headers["authorization"] = f"Bearer {token}"
    for name, value in headers.items():
        # The HTTP library would refuse it too, but quote the value, which may be a secret.
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise mistake(server, f"the header {name!r} holds a character that HTTP does not allow")
    return headers
