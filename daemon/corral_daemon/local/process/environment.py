"""An environment: a named place to run, with its profile and variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.process import variables as defaults
from corral_daemon.local.process.shell import find_shell
from corral_daemon.local.workspace import caches
from corral_daemon.policy.place import Place
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.resolve import resolve
from corral_native.cell import pack_strings


@dataclass(eq=False)
class Environment:
    name: str
    place: Place
    profile: Profile
    umask: int
    # What a login shell changes, once one has been asked for. Never written to disk.
    login: dict[str, str] | None = None
    _packed: dict[tuple[Profile, bool, bool, bool], bytes] = field(default_factory=dict)

    @property
    def cwd(self) -> str:
        return self.place.workspace

    def shell(self, wanted: str = "") -> str:
        return find_shell(wanted, self.place.variables.get("SHELL", ""))

    def variables(
        self, profile: Profile, *, plain: bool, login: bool = False, tty: bool = False
    ) -> dict[str, str]:
        given = {**self.place.variables, **(self.login or {})} if login else self.place.variables
        made = defaults.for_profile(given, profile)
        for name in ("PWD", "CORRAL_TOOL_CALL_ID"):  # These are each command's own.
            made.pop(name, None)
        if plain:
            made |= defaults.PLAIN_TERMINAL if tty else defaults.PLAIN
        return made | dict(profile.set_variables)

    def packed(
        self, profile: Profile, *, plain: bool, login: bool = False, tty: bool = False
    ) -> bytes:
        """The same, as a keeper takes them."""
        key = (profile, plain, login, tty)
        if key not in self._packed:
            if len(self._packed) > limits.VIEWS:
                self._packed.clear()
            variables = self.variables(profile, plain=plain, login=login, tty=tty)
            self._packed[key] = pack_variables(variables)
        return self._packed[key]


def pack_variables(variables: Mapping[Any, str]) -> bytes:
    return pack_strings(f"{name}={value}" for name, value in variables.items())


def check_names(variables: Mapping[Any, Any]) -> None:
    for name in variables:
        if not name or "=" in name:
            raise Refusal("invalid_params", f"env: {name!r} cannot be the name of a variable")


async def open_environment(
    name: str,
    cwd: str,
    wanted: str | Mapping[str, Any],
    variables: Mapping[str, str],
    umask: int,
    own: tuple[str, ...],
) -> Environment:
    if not os.path.isabs(cwd):
        raise Refusal("invalid_params", f"cwd must be an absolute path, not {cwd!r}")
    if not os.path.isdir(cwd):
        problem = "is not a folder" if os.path.lexists(cwd) else "does not exist"
        raise Refusal("invalid_params", f"cwd: {cwd} {problem}")
    place = Place(os.path.realpath(cwd), variables, own)
    profile = resolve(wanted, place)
    if profile.cache:
        await caches.share_host_stores(variables, place.home, profile.cache)
    return Environment(name, place, profile, umask)
