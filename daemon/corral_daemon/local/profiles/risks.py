"""What `corral policy show` points out: rules that are risky, or that are probably a mistake."""

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within, within_any
from corral_daemon.executor.interface import Remark
from corral_daemon.executor.process import ExecPlan, Running
from corral_daemon.local.profiles import slips
from corral_daemon.local.sandbox.paths import with_parents
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import EVERYTHING, WORKSPACE, Profile

Spawn = Callable[[ExecPlan], Awaitable[Running]]

_GIT_SECONDS = 20
_MOST_NAMED = 5
_RUN_AT_LOGIN = (
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".gitconfig"),
    *(".config/fish", ".config/autostart", ".config/systemd"),
)
# Every file that any commit has added, also one that only a reflog or a stash still leads to.
_ADDED = (
    *("git", "log", "--all", "--reflog", "--full-history", "--root", "-m"),
    *("--no-renames", "--no-show-signature", "--diff-filter=A", "--format=", "--name-only", "-z"),
)


class _Denied(NamedTuple):
    value: str
    pathspecs: list[str]  # They may match more than the rule does.
    covers: Callable[[str], bool]


async def find(profile: Profile, where: PathContext, spawn: Spawn) -> list[Remark]:
    found = await trio.to_thread.run_sync(lambda: list(_in_rules(profile, where)))
    return found + await _in_history(profile, spawn)


def _in_rules(profile: Profile, where: PathContext) -> Iterator[Remark]:
    if not profile.confined:
        yield Remark("extends", profile.base, "commands can do all that you can")
        return
    yield from _wide_paths(profile, where)
    for host in profile.hosts:
        if host.host.startswith("*") and host.host.count(".") < 2:
            why = "anyone can own such a host, so commands can send them what they read"
            yield Remark("network.allow", str(host), why)
    for problem in profile.set_problems:
        yield Remark("network.allow", "@", problem)
    for name in profile.passed_variables:
        if "*" in name:
            why = "commands see every secret whose name matches, also those that you add later"
            yield Remark("env.pass", name, why)
    yield from slips.find(profile, where)


def _wide_paths(profile: Profile, where: PathContext) -> Iterator[Remark]:
    homes = list(map(os.path.realpath, where.homes))
    on_path = where.variables.get("PATH", "").split(":")
    programs = [os.path.realpath(folder) for folder in on_path if os.path.isabs(folder)]
    started = [f"{home}/{name}" for home in homes for name in _RUN_AT_LOGIN]
    for path, origin in profile.write:
        if any(within(home, path) for home in homes):
            why = "the home folder is writable, so a command can change what your shell runs"
        elif any(within(each, path) for each in started):
            why = "your shell or your desktop runs what it holds, outside the sandbox"
        elif origin != WORKSPACE and any(within(folder, path) for folder in programs):
            why = "it holds a folder of your PATH, so a command can replace programs that you run"
        else:
            continue
        yield Remark("files.write", path, why)
    for key, rules in (("files.read", profile.read), ("files.write", profile.write)):
        for path, _ in rules:
            if within_any(path, (os.path.realpath(rule.path) for rule in profile.credentials)):
                yield Remark(key, path, "it opens credentials")
    for path, origin in profile.read:
        if origin != EVERYTHING and any(within(home, path) for home in homes):
            why = "the home folder is readable, with its histories and other projects"
            yield Remark("files.read", path, why)
    for path, _ in profile.unix_sockets:
        why = "its server acts outside the sandbox, with whatever rights it has"
        yield Remark("network.unix_sockets", path, why)


async def _in_history(profile: Profile, spawn: Spawn) -> list[Remark]:
    """Git runs in the sandbox, as a repository's config can name programs.

    It then also finds only what a command could.
    """
    by_repository: dict[str, list[_Denied]] = defaultdict(list)
    for rule in profile.deny:
        path = os.path.realpath(rule.path)
        top = _repository_of(os.path.dirname(path))
        spec = f":(literal){os.path.relpath(path, top or '/')}"
        by_repository[top].append(_Denied(path, [spec], partial(within, folder=path)))
    for pattern in (each for each in profile.patterns if each.denies):
        top = _repository_of(pattern.folder) or _repository_of(profile.workspace)
        specs = [f":(glob)**/{pattern.parts[-1]}{beneath}" for beneath in ("", "/**")]
        by_repository[top].append(_Denied(str(pattern), specs, pattern.covers))
    by_repository.pop("", None)

    found = []
    for top, rules in by_repository.items():
        argv = [*_ADDED, "--", *(spec for denied in rules for spec in denied.pathspecs)]
        try:
            git = await spawn(ExecPlan("", argv, top, timeout=_GIT_SECONDS))
        except Refusal:
            continue  # With no git, or no way into the folder, a command finds nothing either.
        try:
            await git.gone.wait()
        finally:
            await git.kill()
        _, listing = git.outputs[0].read(0, git.outputs[0].size)
        added = sorted(set(os.fsdecode(listing).split("\0")) - {""})
        for denied in rules:
            inside = [name for name in added if denied.covers(os.path.join(top, name))]
            if inside:
                why = f"commands can read it from git's history: {', '.join(inside[:_MOST_NAMED])}"
                found.append(Remark("files.deny", denied.value, why))
            elif git.status.timed_out:
                why = f"git's history may hold it, and was not searched in {_GIT_SECONDS} seconds"
                found.append(Remark("files.deny", denied.value, why))
    return found


def _repository_of(folder: str) -> str:
    """The top of the innermost one, or an empty text."""
    tops = (top for top in with_parents([folder]) if os.path.exists(f"{top}/.git"))
    return max(tops, key=len, default="")
