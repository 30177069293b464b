"""Turns the profile that a client names into the one that is enforced."""

import functools
import os
import pwd
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from corral import paths
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import convert, within
from corral_daemon.sandbox import caches, defaults
from corral_daemon.sandbox.profile import Profile, ProfileTable, Rule

BUILT_IN = ("read-only", "workspace", "danger-full-access")


@dataclass(frozen=True)
class Place:
    """What a profile's paths are relative to."""

    workspace: str
    variables: Mapping[str, str]
    # The running daemon's socket and the like.
    own: tuple[str, ...]

    @property
    def home(self) -> str:
        named = self.variables.get("HOME", "")
        return os.path.normpath(named if os.path.isabs(named) else os.path.expanduser("~"))

    @property
    def homes(self) -> list[str]:
        """Changing $HOME must not uncover the account's real credentials."""
        return list(dict.fromkeys([self.home, os.path.expanduser("~"), *_account_home()]))


@functools.cache
def _account_home() -> tuple[str, ...]:
    try:
        return (pwd.getpwuid(os.geteuid()).pw_dir,)
    except KeyError:  # Containers run as uids with no account.
        return ()


def invalid(message: str) -> Refusal:
    return Refusal("invalid_profile", message)


def resolve(wanted: str | Mapping[str, Any], place: Place) -> Profile:
    try:
        table = convert({"extends": wanted} if isinstance(wanted, str) else wanted, ProfileTable)
    except msgspec.ValidationError as error:
        raise invalid(f"profile: {error}") from None
    if table.extends not in BUILT_IN:
        raise invalid(f"no profile is named {table.extends!r}; there are {', '.join(BUILT_IN)}")
    profile = _apply(_built_in(table.extends, place), table, "profile", place)
    _check(profile, place)
    return profile


def without_writes(profile: Profile, place: Place) -> Profile:
    if not profile.confined:
        return _built_in("read-only", place)
    read = profile.read + profile.write
    return replace(profile, name="read-only", write=(), read=read, cache=None)


def _built_in(name: str, place: Place) -> Profile:
    if name == "danger-full-access":
        return Profile(name, False, place.workspace)
    writable = name == "workspace"
    return Profile(
        name,
        True,
        place.workspace,
        write=(Rule(place.workspace, "the workspace"),) if writable else (),
        read=(Rule("/", "everything is readable by default"),),
        credentials=_credentials(tuple(place.homes)) + tuple(_moved_credentials(place.variables)),
        own=tuple(Rule(path, "Corral's own files") for path in _own_paths(place)),
        cache=caches.folder_for(place.workspace) if writable else None,
    )


@functools.lru_cache(maxsize=8)
def _credentials(homes: tuple[str, ...]) -> tuple[Rule, ...]:
    found = [os.path.join(home, name) for home in homes for name in defaults.CREDENTIALS]
    if os.geteuid() == 0:
        found += defaults.ROOT_CREDENTIALS
    return tuple(Rule(path, "well-known credentials") for path in found)


def _moved_credentials(variables: Mapping[str, str]) -> Iterator[Rule]:
    for variable, usual in defaults.MOVED_BY.items():
        # KUBECONFIG is a list.
        for moved in filter(os.path.isabs, variables.get(variable, "").split(":")):
            for name in defaults.CREDENTIALS:
                if within(name, usual):
                    path = os.path.normpath(moved + name.removeprefix(usual))
                    yield Rule(path, f"credentials under ${variable}")


def _own_paths(place: Place) -> Iterable[str]:
    """This daemon's, and those of a daemon that the client's variables would start."""
    found = [*place.own, paths.config_folder(), paths.state_folder()]
    found.append(paths.fallback_socket_folder())
    for home in place.homes:
        found += [os.path.join(home, ".config/corral"), os.path.join(home, ".local/state/corral")]
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        if os.path.isabs(folder := place.variables.get(name, "")):
            found.append(os.path.join(folder, "corral"))
    return dict.fromkeys(map(os.path.normpath, found))


def _rules(written: Iterable[str], origin: str, place: Place, *, now: bool) -> tuple[Rule, ...]:
    rules = []
    for text in written:
        if not text:
            raise invalid(f"{origin}: a path is empty")
        path = place.home + text[1:] if text == "~" or text.startswith("~/") else text
        path = os.path.join(place.workspace, path)
        if not os.path.lexists(path) and ("*" in text or "?" in text or text[0] in "~$"):
            raise invalid(f"{origin}: {text!r}: patterns and variables are not expanded, only ~/")
        rules.append(Rule(os.path.realpath(path) if now else os.path.abspath(path), origin))
    return tuple(rules)


def _without(rules: tuple[Rule, ...], others: tuple[Rule, ...]) -> tuple[Rule, ...]:
    named = {rule.path for rule in others}
    return tuple(rule for rule in rules if rule.path not in named)


def _apply(base: Profile, table: ProfileTable, origin: str, place: Place) -> Profile:
    files = table.files
    if not base.confined:
        if files.read is not None or files.read_only or files.deny:
            raise invalid(f"{origin}: {base.name} has no sandbox, so it cannot restrict files")
        return base
    write = _rules(files.write, f"{origin}: files.write", place, now=True)
    read = _rules(files.read or (), f"{origin}: files.read", place, now=True)
    read_only = _rules(files.read_only, f"{origin}: files.read_only", place, now=False)
    return replace(
        base,
        write=_without(base.write, write) + write,
        read=base.read if files.read is None else read,
        read_only=_without(base.read_only, write) + read_only,
        deny=base.deny + _rules(files.deny, f"{origin}: files.deny", place, now=False),
        passed_variables=base.passed_variables + table.env.passed,
    )


def _check(profile: Profile, place: Place) -> None:
    if sum(map(len, (profile.write, profile.read, profile.read_only, profile.deny))) > (
        limits.PROFILE_PATHS
    ):
        raise invalid(f"a profile may name at most {limits.PROFILE_PATHS} paths")
    for path, origin in (*profile.deny, *profile.read_only):
        if defaults.is_replaced(path):
            raise invalid(f"{origin}: {path} is the sandbox's own, and cannot be restricted")
    for path, origin in profile.write:
        if not os.path.exists(path):
            raise invalid(f"{origin}: {path} does not exist")
        if defaults.is_replaced(path) or within(path, "/sys"):
            raise invalid(f"{origin}: {path} belongs to the kernel, and cannot be made writable")
        if origin == "the workspace" and any(
            within(os.path.realpath(home), path) for home in place.homes
        ):
            raise invalid(
                f"the workspace {path} holds the home folder, which commands could then change. "
                "Work in a project's folder, or name this one with --write (files.write)"
            )
