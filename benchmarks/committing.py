"""What the commit grant costs, on each tier.

Both sides run with the settings that the grant makes, so neither starts git's maintenance.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import corral
from corral_daemon.local.workspace.git.names import SETTINGS_UNDER_THE_GRANT
from measure import Bench, Daemon, Figure, run

_TIERS = ("namespaces", "brokered")
_GRANT = {"git": "commit"}
_FILES, _FOLDERS = 1000, 50
_REFS = 20_000
_FEW, _MANY = 20, 200
_SCRIPTS = {"git status": "git status", "git commit": "git commit -qam edit"}


def _make_repository(folder: Path, *, refs: int = 0, submodules: int = 0) -> Path:
    for number in range(_FILES):
        path = folder / f"part-{number % _FOLDERS}/file-{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number}\n" * 100)
    git = partial(run, "git", cwd=folder)
    git("init")
    settings = {"user.name": "n", "user.email": "n@example.invalid", **SETTINGS_UNDER_THE_GRANT}
    for key, value in settings.items():
        git("config", key, value)
    git("add", ".")
    git("commit", "-m", "start")
    branches = "".join(f"create refs/heads/b{number} HEAD\n" for number in range(refs))
    git("update-ref", "--stdin", input=branches.encode())
    if submodules:
        library = folder.with_name(f"{folder.name}-library")
        run("git", "clone", "--no-checkout", str(folder), str(library))
        identity = ("-c", "user.name=n", "-c", "user.email=n@example.invalid")
        run("git", *identity, "commit", "-m", "empty", cwd=library)
        for number in range(submodules):
            git("-c", "protocol.file.allow=always", "submodule", "add", str(library), f"m/{number}")
        git("commit", "-m", "submodules")
    # Git reads again each file that is no older than the index.
    time.sleep(1.1)
    git("status")
    return folder


def _confined(session: corral.Session, script: str) -> None:
    result = session.exec(script)
    if result.exit_code != 0:
        raise RuntimeError(result.output)


def _after_an_edit(folder: Path, action: Callable[[], object]) -> float:
    (folder / "part-0/file-0").write_bytes(os.urandom(16))
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _true_under_the_grant(bench: Bench, daemon: Daemon, label: str, folder: Path) -> Figure:
    with (
        daemon.client.session(cwd=folder) as plain,
        daemon.client.session(cwd=folder, profile=_GRANT) as granted,
    ):
        actions: dict[str, Callable[[], object]] = {
            f"{label}: true": partial(_confined, plain, "true"),
            f"{label}: true, granted": partial(_confined, granted, "true"),
        }
        without, within = bench.interleave(actions, 600).values()
    return Figure(f"{label}: true, to no grant", within.p50 / without.p50, at_most=1.1)


def _git_against_plain(
    bench: Bench, daemon: Daemon, label: str, folder: Path, rounds: int
) -> dict[str, float]:
    ratios = {}
    with daemon.client.session(cwd=folder, profile=_GRANT) as session:
        for name, script in _SCRIPTS.items():
            ways = {
                "no sandbox": partial(run, "bash", "-c", script, cwd=folder),
                "granted": partial(_confined, session, script),
            }
            actions = {
                f"{label}: {name}, {way}": partial(_after_an_edit, folder, action)
                for way, action in ways.items()
            }
            plain, ours = bench.interleave(actions, rounds).values()
            ratios[name] = ours.p50 / plain.p50
    return ratios


def measure(bench: Bench) -> Iterator[Figure]:
    plain = _make_repository(bench.root / "plain")
    branched = _make_repository(bench.root / "branched", refs=_REFS)
    nested = {n: _make_repository(bench.root / f"nested-{n}", submodules=n) for n in (_FEW, _MANY)}
    for tier in _TIERS:
        with bench.daemon(CORRAL_TIER=tier) as daemon:
            yield _true_under_the_grant(bench, daemon, f"git, {tier}", plain)
            yield _true_under_the_grant(bench, daemon, f"git, {tier}, {_REFS:,} refs", branched)
            for name, ratio in _git_against_plain(
                bench, daemon, f"git, {tier}", plain, 150
            ).items():
                yield Figure(f"git, {tier}: {name}, to no sandbox", ratio, at_most=1.5)
            few, many = (
                _git_against_plain(bench, daemon, f"git, {tier}, {count} submodules", folder, 15)
                for count, folder in nested.items()
            )
            for name in _SCRIPTS:
                label = f"git, {tier}: {name}"
                yield Figure(f"{label}, {_MANY} submodules, to no sandbox", many[name], at_most=1.5)
                growth = f"{label}, growth from {_FEW} to {_MANY} submodules, to git's own"
                yield Figure(growth, many[name] / few[name], at_most=1)
