"""The three built-in profiles."""

import functools
import os
import pwd
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from corral import paths
from corral_daemon.base.ostext import within
from corral_daemon.local.workspace import caches, toolchains
from corral_daemon.local.workspace.git.folders import find_repository
from corral_daemon.policy import defaults
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import EVERYTHING, WORKSPACE, Profile, Rule, unconfined


def account_homes() -> tuple[str, ...]:
    return (os.path.expanduser("~"), *_passwd_home())


@functools.cache
def _passwd_home() -> tuple[str, ...]:
    try:
        return (pwd.getpwuid(os.geteuid()).pw_dir,)
    except KeyError:  # Containers run as uids with no account.
        return ()


def without_writes(profile: Profile, where: PathContext) -> Profile:
    if not profile.confined:
        read_only = replace(built_in("read-only", where), limits=profile.limits)
        return toolchains.with_toolchains(read_only, where)
    read = profile.read + tuple(rule for rule in profile.write if rule.origin != WORKSPACE)
    reach = replace(profile, devices=(), unix_sockets=(), hosts=(), publish=(), git_commit=False)
    return replace(reach, name="read-only", base="read-only", write=(), read=read, cache=None)


def built_in(name: str, where: PathContext) -> Profile:
    if name == "danger-full-access":
        return unconfined(where.workspace)
    writable = name == "workspace"
    return Profile(
        name,
        True,
        where.workspace,
        base=name,
        write=(Rule(where.workspace, WORKSPACE),) if writable else (),
        read=(Rule("/", EVERYTHING),),
        credentials=_credentials(tuple(where.homes)) + tuple(_moved_credentials(where.variables)),
        own=tuple(Rule(path, "Corral's own files") for path in _own_paths(where)),
        repository=find_repository(where.workspace, where.homes),
        cache=caches.folder_for(where.workspace) if writable else None,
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


def _own_paths(where: PathContext) -> Iterable[str]:
    """This daemon's, and those of a daemon that the client's variables would start."""
    found = [*where.own, paths.config_folder(), paths.state_folder()]
    found.append(paths.fallback_socket_folder())
    for home in where.homes:
        found += [os.path.join(home, ".config/corral"), os.path.join(home, ".local/state/corral")]
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        folder = where.variables.get(name, "")
        if os.path.isabs(folder):
            found.append(os.path.join(folder, "corral"))
    return dict.fromkeys(map(os.path.normpath, found))
