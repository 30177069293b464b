"""Where a profile comes from: a built-in one at the bottom, and the tables that extend it."""

import functools
import glob
import os
import pwd
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import msgspec

from corral import paths
from corral_daemon.base import limits
from corral_daemon.base.config import parse_toml, read_text
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import convert, within, within_any
from corral_daemon.executor.interface import Layers, ProfileSource
from corral_daemon.local.profiles import agents
from corral_daemon.local.workspace import caches, toolchains
from corral_daemon.local.workspace.git.folders import find_repository
from corral_daemon.policy import defaults, home
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import (
    EVERYTHING,
    WORKSPACE,
    Home,
    Profile,
    ProfileTable,
    Rule,
    unconfined,
)

BUILT_IN = ("read-only", "workspace", "danger-full-access")
INLINE = "profile"
# Services' accounts have their home in such a place, and closing it would stop every program.
_SYSTEM_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/lib", "/etc", "/var/tmp", "/sys", "/run/lock")


def invalid(message: str) -> Refusal:
    return Refusal("invalid_profile", message)


def layers(wanted: ProfileSource) -> Layers:
    if isinstance(wanted, Layers):
        return wanted
    tables: dict[str, ProfileTable] = {}
    origin = INLINE
    if not isinstance(wanted, str):
        try:
            tables[INLINE] = convert(wanted, ProfileTable)
        except msgspec.ValidationError as error:
            raise invalid(f"{INLINE}: {error}") from None
        wanted = tables[INLINE].extends
    while wanted not in BUILT_IN:
        path = _locate(wanted, origin)
        # The user's own file of that name comes first, and may extend this one.
        if wanted in agents.AGENTS and (path in tables or not os.path.lexists(path)):
            tables[wanted] = ProfileTable()  # `resolve` fills it in, from the client's variables.
            wanted = tables[wanted].extends
            break
        if path in tables:
            raise invalid(f"{origin}: extends: {wanted!r} leads back to itself")
        if len(tables) >= limits.PROFILE_EXTENDS_DEPTH:
            raise invalid(
                f"{origin}: extends: more than {limits.PROFILE_EXTENDS_DEPTH} profiles deep"
            )
        tables[path] = _read(path, wanted, origin)
        origin, wanted = path, tables[path].extends
    ignored = _locate(wanted, origin)
    if os.path.lexists(ignored):
        raise invalid(f"{ignored}: {wanted} is a built-in profile; give this one another name")
    return Layers(wanted, dict(reversed(tables.items())))


def _named_folder() -> str:
    return os.path.join(paths.config_folder(), "profiles")


def _locate(name: str, origin: str) -> str:
    if not name or "\0" in name:
        raise invalid(f"{origin}: a profile's name is empty, or holds a NUL (see `extends`)")
    if "/" not in name and not name.endswith(".toml"):
        return os.path.join(_named_folder(), f"{name}.toml")
    # Never from the workspace, where a command could have written it.
    if origin == INLINE and not os.path.isabs(name):
        raise invalid(f"{origin}: a profile's file must be given by its absolute path: {name}")
    return os.path.abspath(os.path.join(os.path.dirname(origin), name))


def _read(path: str, name: str, origin: str) -> ProfileTable:
    try:
        text = read_text(path)
        if text is not None:
            return parse_toml(path, text, ProfileTable)
    except Refusal as refusal:
        raise invalid(refusal.message) from None
    where = "" if origin == INLINE else f"{origin}: extends: "
    if os.path.basename(path) != f"{name}.toml":
        raise invalid(f"{where}{path} does not exist")
    named = {f[:-5] for f in glob.glob("*.toml", root_dir=_named_folder())}
    known = [*BUILT_IN, *sorted({*named, *agents.AGENTS})]
    raise invalid(f"{where}no profile is named {name!r}; there are {', '.join(known)}")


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
        read_only = replace(
            built_in("read-only", where), limits=profile.limits, checkpoints=profile.checkpoints
        )
        return toolchains.with_toolchains(read_only, where)
    read = profile.read + tuple(rule for rule in profile.write if rule.origin != WORKSPACE)
    reach = replace(profile, devices=(), unix_sockets=(), hosts=(), publish=(), git_commit=False)
    # With no host each is sent nowhere, and commands still get its stand-in.
    unsent = tuple(credential._replace(hosts=()) for credential in profile.proxy_credentials)
    reach = replace(reach, proxy_credentials=unsent)
    return replace(reach, name="read-only", base="read-only", write=(), read=read, cache=None)


def built_in(name: str, where: PathContext) -> Profile:
    if name == "danger-full-access":
        return unconfined(where.workspace)
    writable = name == "workspace"
    users = _home(where)
    return Profile(
        name,
        True,
        where.workspace,
        base=name,
        write=(Rule(where.workspace, WORKSPACE),) if writable else (),
        read=(Rule("/", EVERYTHING),),
        credentials=_credentials(users.folders) + tuple(_moved_credentials(where.variables)),
        own=tuple(Rule(path, "Corral's own files") for path in _own_paths(where)),
        repository=find_repository(where.workspace, where.homes),
        home=users,
        cache=caches.folder_for(where.workspace) if writable else None,
    )


def _home(where: PathContext) -> Home:
    folders = tuple(dict.fromkeys(map(os.path.realpath, where.homes)))
    given = filter(os.path.isabs, (where.variables.get(v, "") for v in home.PRIVATE_VARIABLES))
    usual = (f"{folders[0]}/{name}" for name in (".config", ".cache", ".local"))
    named = [*given, *filter(os.path.islink, usual)]
    named += filter(os.path.isdir, [f"/run/user/{os.geteuid()}"])
    private: list[str] = []
    for folder in sorted({*folders, *map(os.path.realpath, named)}):
        shared = any(within(f, folder) for f in (*_SYSTEM_FOLDERS, *defaults.PRIVATE_FOLDERS))
        if not (shared or defaults.is_replaced(folder) or within_any(folder, private)):
            private.append(folder)
    variables = (
        (name, value)
        for name, value in sorted(where.variables.items())
        if "/" in value and (name in defaults.MOVED_BY or home.is_about_paths(name))
    )
    return Home(folders, tuple(private), tuple(variables))


@functools.lru_cache(maxsize=8)
def _credentials(homes: tuple[str, ...]) -> tuple[Rule, ...]:
    found = [os.path.join(folder, name) for folder in homes for name in defaults.CREDENTIALS]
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
    for folder in where.homes:
        found += [f"{folder}/.config/corral", f"{folder}/.local/state/corral"]
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        folder = where.variables.get(name, "")
        if os.path.isabs(folder):
            found.append(os.path.join(folder, "corral"))
    return dict.fromkeys(map(os.path.normpath, found))
