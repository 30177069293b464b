"""Network sets: `@pypi` stands for the hosts that the user's own pip downloads from.

A list of the public registries' hosts would go stale, and would be wrong for everyone who uses a
mirror. So the user's tools say where their registries are, and each registry says where its files
are. That can take seconds, so it is remembered, and everything here is called in a thread.
"""

import contextlib
import glob
import os
import re
import threading
import time
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from corral import paths
from corral_daemon.base.errors import Refusal
from corral_daemon.local.proxy import roots
from corral_daemon.local.proxy.dial import Pins, load_pins
from corral_daemon.local.proxy.sets import registries, tools
from corral_daemon.local.proxy.sets.registries import Registry, place_of
from corral_daemon.local.proxy.sets.tools import Tools
from corral_daemon.local.workspace.git.folders import find_repository
from corral_daemon.policy.hosts import HostRule, is_literal
from corral_daemon.policy.paths import PathContext

T = TypeVar("T")

_LASTS_SECONDS = 3600
_RETRY_SECONDS = 60  # Where a registry did not answer.
_ABSENT_SECONDS = 5  # Where no tool was found, which the user may be installing.
_REMEMBERED = 64
_PER_RUN = re.compile(r"CORRAL_.*|(OLD)?PWD|SHLVL|_")


class _Kind(NamedTuple):
    registries: Callable[[Tools], list[str]]
    sample: Callable[[Registry], str | None]  # The URL of one file.
    programs: str  # That download from it.
    settings: str  # Files that a change of registry would alter. `+` is the user's config folder.


_KINDS = {
    "@pypi": _Kind(
        tools.pypi,
        registries.pypi,
        r"pip[\d.x]*|uvx?|poetry|pdm|pipenv|hatch",
        "+/pip/pip.conf ~/.pip/pip.conf /etc/pip.conf /etc/xdg/pip/* +/uv/uv.toml /etc/uv/uv.toml",
    ),
    "@npm": _Kind(
        tools.npm,
        registries.npm,
        r"(p?npm|p?npx|yarn|bun)(-cli)?(\.c?js)?",
        "~/.npmrc ~/.yarnrc* +/pnpm/rc",
    ),
    "@cargo": _Kind(tools.cargo, registries.cargo, "cargo", "$CARGO_HOME/config* ~/.cargo/config*"),
    "@go": _Kind(tools.go, registries.at("rsc.io/quote/@v/v1.5.2.zip"), "go", "+/go/env"),
    "@maven": _Kind(
        tools.maven,
        registries.at("junit/junit/4.13.2/junit-4.13.2.jar"),
        r".*\.(classworlds\.launcher\.Launcher|GradleDaemon|GradleMain|GradleWrapperMain)",
        "~/.m2/settings.xml ~/.gradle/init.gradle* ~/.gradle/init.d/*",
    ),
    "@conda": _Kind(
        tools.conda,
        registries.at("noarch/repodata.json"),
        "conda|(micro)?mamba",
        "~/.condarc ~/.mambarc ~/.conda/.condarc +/conda/*condarc /etc/conda/*condarc",
    ),
}


class HostSet(NamedTuple):
    hosts: tuple[HostRule, ...]
    problem: str | None = None  # Why some of its hosts may be missing.


_known: dict[object, tuple[float, Any]] = {}  # Each with the time at which it lapses.
_lock = threading.Lock()


def _remembered(key: object, work: Callable[[], tuple[T, float]]) -> T:
    lapses, known = _known.get(key, (0, None))
    value: T = known
    if lapses <= time.monotonic():
        value, seconds = work()
        with _lock:
            _known[key] = time.monotonic() + seconds, value
            if len(_known) > _REMEMBERED:
                del _known[next(iter(_known))]
    return value


def _tools(where: PathContext, writable: Iterable[str]) -> Tools:
    # An earlier session may have had the whole repository as its workspace.
    repository = find_repository(where.workspace, where.homes)
    top = [repository.top] if repository and repository.top not in where.homes else []
    variables = {n: value for n, value in where.variables.items() if not _PER_RUN.fullmatch(n)}
    return Tools(variables, [where.workspace, *top, *writable, paths.cache_folder()])


def _settings(kind: _Kind, user: Tools) -> Iterable[object]:
    folders = {
        "~": user.home,
        "+": user.config,
        "$CARGO_HOME": user.variables.get("CARGO_HOME", ""),
    }
    files = [value for value in user.variables.values() if os.path.isfile(value)]
    for pattern in kind.settings.split():
        top, _, rest = pattern.partition("/")
        files += glob.glob(f"{glob.escape(folders.get(top, top))}/{rest}")
    for path in files:
        with contextlib.suppress(OSError):
            yield path, os.stat(path).st_ctime_ns


def _registries(name: str, user: Tools) -> tuple[str, ...]:
    """Their URLs, with no use of the network. Raises ValueError."""
    kind = _KINDS[name]

    def ask() -> tuple[tuple[str, ...], float]:
        try:
            urls = tuple(dict.fromkeys(kind.registries(user)))
        except Refusal as refusal:
            raise ValueError(f"{name}: {refusal.message}") from None
        except (
            ValueError,
            SyntaxError,
            TypeError,
            AttributeError,
            OSError,
            zipfile.error,
        ) as error:
            raise ValueError(
                f"{name}: cannot read the package manager's settings: {error}"
            ) from None
        return urls, _LASTS_SECONDS if urls else _ABSENT_SECONDS

    return _remembered((name, *user.variables.items(), *_settings(kind, user)), ask)


def _explore(name: str, url: str, pins: Pins, bundles: list[str]) -> tuple[HostSet, float]:
    registry = Registry(url, pins, bundles)
    file = _KINDS[name].sample(registry)
    if file:
        registry.get(file, most=1)
    hosts = []
    for (host, port), addresses in registry.places.items():
        hosts.append(HostRule(host, port, name))
        if not is_literal(host):
            hosts += (HostRule(address, port, f"{name}, for {host}") for address in addresses)
    if registry.answered:
        return HostSet(tuple(hosts)), _LASTS_SECONDS
    problem = f"{name} may lack the host that has its files, as {place_of(url)[0]} did not answer."
    return HostSet(tuple(hosts), problem), _RETRY_SECONDS


def expand(name: str, where: PathContext, writable: Iterable[str] = ()) -> HostSet:
    """Raises ValueError."""
    if name not in _KINDS:
        raise ValueError(f"no set is named {name!r}; there are {', '.join(_KINDS)}")
    user, pins = _tools(where, writable), load_pins()
    bundles = list(roots.named_bundles(user.variables).values())
    found = [
        _remembered((name, url, repr(pins), *bundles), partial(_explore, name, url, pins, bundles))
        for url in _registries(name, user)
    ]
    if not found:
        problem = (
            f"{name} has no hosts: no package manager for it is on PATH, outside the workspace."
        )
        return HostSet((), problem)
    hosts = {rule[:2]: rule for each in found for rule in each.hosts}
    return HostSet(tuple(hosts.values()), " ".join(f.problem for f in found if f.problem) or None)


def used_by(words: Iterable[str]) -> list[str]:
    """The sets that programs with these words in their command lines download from."""
    names = set(map(os.path.basename, words))
    return [name for name, k in _KINDS.items() if any(re.fullmatch(k.programs, n) for n in names)]


def has_registry_at(
    name: str, host: str, port: int | None, where: PathContext, writable: Iterable[str]
) -> bool:
    with contextlib.suppress(ValueError):
        places = map(place_of, _registries(name, _tools(where, writable)))
        return any(each[0] == host and port in (None, each[1]) for each in places)
    return False
