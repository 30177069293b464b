"""The three built-in profiles."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from corral import paths
from corral_daemon.base.ostext import within
from corral_daemon.local.workspace import caches, toolchains
from corral_daemon.local.workspace.git.folders import find_repository
from corral_daemon.policy import defaults
from corral_daemon.policy.place import Place
from corral_daemon.policy.profile import EVERYTHING, WORKSPACE, Profile, Rule


def unconfined(workspace: str) -> Profile:
    return Profile("danger-full-access", False, workspace, base="danger-full-access")


def without_writes(profile: Profile, place: Place) -> Profile:
    if not profile.confined:
        return replace(built_in("read-only", place), limits=profile.limits)
    read = profile.read + tuple(rule for rule in profile.write if rule.origin != WORKSPACE)
    reach = replace(profile, devices=(), unix_sockets=(), hosts=(), publish=(), git_commit=False)
    return replace(reach, name="read-only", base="read-only", write=(), read=read, cache=None)


def built_in(name: str, place: Place) -> Profile:
    if name == "danger-full-access":
        return unconfined(place.workspace)
    writable = name == "workspace"
    profile = Profile(
        name,
        True,
        place.workspace,
        base=name,
        write=(Rule(place.workspace, WORKSPACE),) if writable else (),
        read=(Rule("/", EVERYTHING),),
        credentials=_credentials(tuple(place.homes)) + tuple(_moved_credentials(place.variables)),
        own=tuple(Rule(path, "Corral's own files") for path in _own_paths(place)),
        repository=find_repository(place.workspace, place.homes),
        cache=caches.folder_for(place.workspace) if writable else None,
    )
    return toolchains.with_toolchains(profile, place)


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
