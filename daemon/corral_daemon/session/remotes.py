"""A session's environments on other hosts, and what those hosts are told.

The client's variables hold its secrets, and describe this host. So a far side gets only those that
the user has named, and the `via` program only those that it needs to find its way. The names are
read from the profile on this side: a far side that resolved it could ask for any.
"""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Protocol

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Settings
from corral_daemon.executor.interface import Layers, Runtime
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Requirements

# What ssh, docker, podman and kubectl need.
_FOR_THE_PROGRAM = (
    *("HOME", "USER", "LOGNAME", "SSH_AUTH_SOCK", "KRB5CCNAME", "KUBECONFIG"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"),
    *("CONTAINER_HOST", "CONTAINER_CONNECTION"),
)

Via = tuple[str, ...]


class RemoteRuntime(Runtime, Protocol):
    program_variables: Mapping[str, str]  # For the next run of the `via` program.

    @property
    def is_connected(self) -> bool: ...

    async def check_settings(self, settings: Settings) -> None:
        """Refuses those that the far host's requirements forbid."""


class Remotes:
    """Environments with the same `via` share a runtime, as local ones do."""

    def __init__(self, open_runtime: Callable[[Via], RemoteRuntime]) -> None:
        self._open_runtime = open_runtime
        self._closed = False
        self._runtimes: dict[Via, RemoteRuntime] = {}

    def runtime(self, via: Via) -> RemoteRuntime:
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")
        if via not in self._runtimes:
            if sum(each.is_connected for each in self._runtimes.values()) >= limits.REMOTE_LINKS:
                raise Refusal("limit", f"a session has at most {limits.REMOTE_LINKS} links")
            self._runtimes[via] = self._open_runtime(via)
        return self._runtimes[via]

    async def aclose(self) -> None:
        self._closed = True
        if self._runtimes:
            async with trio.open_nursery() as nursery:
                for runtime in self._runtimes.values():
                    nursery.start_soon(runtime.aclose)


def program_variables(client: Mapping[Any, str], search_path: str) -> dict[str, str]:
    found = {name: client[name] for name in _FOR_THE_PROGRAM if name in client}
    return found | {"PATH": search_path}


def named_variables(
    layers: Layers, client: PathContext, requirements: Requirements
) -> dict[str, str]:
    """Those of `env.pass` and `[[credentials]]`. Refused if this host's ceiling lacks a name."""
    tables = layers.tables.values()
    passed = [str(name) for table in tables for name in table.env.passed]
    credentials = [entry.env for table in tables for entry in table.credentials]
    dropped = [name.upper() for table in tables for name in table.env.drop]
    # The far side checks the whole profile, but only once it has the values.
    is_confined = layers.base != "danger-full-access"
    names = (*passed, *credentials)
    asked = Profile("", is_confined, client.workspace, layers.base, passed_variables=names)
    requirements.cap_profile(asked, client, lambda path: path)
    patterns = [name for name in passed if name.strip("*")]  # `*` names nothing.
    return {
        name: value
        for name, value in client.variables.items()
        if name in credentials or (_among(name, patterns) and not _among(name.upper(), dropped))
    }


def _among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
