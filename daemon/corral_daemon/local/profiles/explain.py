"""The verdict on a path as a command would spell it, a host or a variable, and the rule for it."""

import os
from dataclasses import replace

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within
from corral_daemon.executor.interface import Explainable, Explanation
from corral_daemon.local.profiles.variables import fate_of
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import (
    MAX_LINKS,
    ResolvedPaths,
    closed_by,
    placeholder_of,
    private_folder,
)
from corral_daemon.local.sandbox.resolution import paths_now
from corral_daemon.local.sandbox.verdict import LISTED, Verdict, judge, smallest_grant
from corral_daemon.policy import defaults
from corral_daemon.policy import network as policy
from corral_daemon.policy.denial import Operation
from corral_daemon.policy.hosts import HostRule, is_literal
from corral_daemon.policy.paths import PathContext, absolute
from corral_daemon.policy.profile import Grant, Profile
from corral_daemon.policy.protected import RUN_OUTSIDE

SET_ASIDE = "the write succeeds, and what it made is then set aside"
_PATH_MAX = 4096


def explain(
    host: Host, profile: Profile, where: PathContext, operation: Explainable, target: str
) -> Explanation:
    if not 0 < len(target) < _PATH_MAX:
        raise Refusal("invalid_params", f"the target must have 1 to {_PATH_MAX - 1} characters")
    if operation == "env":
        return _explain_variable(profile, where, target)
    no_sandbox = f"{profile.base} has no sandbox"
    if operation == "connect" and not target.startswith(("/", "./", "../", "~/")):
        address = _host_and_port(target)
        if not profile.confined:
            return Explanation(str(address), True, None, no_sandbox)
        return _explain_host(profile, address)
    path = absolute(target, where.workspace, where.home)
    if not profile.confined:
        return Explanation(os.path.realpath(path), True, None, no_sandbox)
    paths = paths_now(profile)
    found = _explain_path(paths, host, operation, path)
    wide = profile.wide_folder(found.grant)
    if wide:
        return found._replace(grant=None, note=f"that takes all of {wide}, too much to propose")
    if not found.allowed or found.private:
        return found
    if found.target in paths.copies:
        return found._replace(
            note="commands read a copy. Granting this very file gives the real one"
        )
    part = paths.found.ungranted_part(found.target, [rule.path for rule in profile.write])
    if part and operation == "write":
        grant = {"files": {"write": [part]}}
        return Explanation(found.target, False, part, RUN_OUTSIDE, grant, note=SET_ASIDE)
    return _with_absent_rules(profile, operation, found)


def _explain_variable(profile: Profile, where: PathContext, name: str) -> Explanation:
    if not set(name).isdisjoint("$=* "):  # It is not quoted, as it may hold a value.
        raise Refusal("invalid_params", "give one variable's name, with no `$`, `=` or `*`")
    fate = fate_of(name, where.variables, profile)
    grant = {"env": {"pass": [name]}} if fate.state == "withheld" else None
    note = None if name in where.variables else "you have not set it, so only its name is judged"
    return Explanation(name, fate.is_seen, fate.rule, fate.origin, grant, note=note)


def _with_absent_rules(profile: Profile, operation: Operation, found: Explanation) -> Explanation:
    """A view knows only of the paths that exist, but a reviewer asks about the rule."""
    target, writes = found.target, operation == "write"
    absent = [
        (real, origin)
        for path, origin in (*profile.deny, *(profile.read_only if writes else ()))
        if within(target, real := os.path.realpath(path)) and not os.path.exists(real)
    ]
    if not os.path.lexists(target):
        patterns = (each for each in profile.patterns if each.denies or writes)
        absent += ((str(each), each.origin) for each in patterns if each.covers(target))
    if not absent:
        return found
    rule, origin = absent[0]
    if writes:
        note = f"a command can create it. Once it exists, the rule {rule} holds ({origin})"
        return found._replace(note=note)
    return Explanation(target, False, rule, origin, note="it does not exist yet")


def _explained(
    target: str, verdict: Verdict, grant: Grant | None = None, *, private: bool = False
) -> Explanation:
    return Explanation(target, verdict.allowed, verdict.path, verdict.rule, grant, private)


def _host_and_port(target: str) -> HostRule:
    try:
        address = HostRule.parse(target, "")
    except ValueError as error:
        raise Refusal("invalid_params", str(error)) from None
    if address.port is None or "*" in address.host:
        message = f"{target!r}: give one host:port, or a socket's path such as ./name"
        raise Refusal("invalid_params", message)
    return address


def _explain_path(
    paths: ResolvedPaths, host: Host, operation: Operation, written: str
) -> Explanation:
    # With no mounts, a denied folder can be passed through, but is never listed.
    mounted = host.tier is None or host.tier.has_mounts
    path, stopped = _walk(paths if mounted else replace(paths, masks={}, outline=[]), written)
    if operation == "connect" and host.abi < 9 and not host.notifies:
        why = f"named Unix sockets are off, as Landlock ABI {host.abi} cannot tell them apart"
        return _explained(path, Verdict(False, why))
    closed = closed_by(paths, path) or placeholder_of(paths, path)
    if stopped and mounted and closed:
        return _explained(path, judge(paths, "read", closed), smallest_grant(paths, "read", closed))
    if stopped:
        return _explained(path, Verdict(False, "it has too many links"))
    verdict = judge(paths, operation, path)
    if not mounted and verdict.rule == LISTED and verdict.path:
        verdict = Verdict(False, paths.deny[verdict.path], verdict.path)
    if verdict.allowed:
        private = private_folder(paths, path) is not None
        if private and not mounted:
            verdict = verdict._replace(rule="the session can use only its own entries there")
        return _explained(path, verdict, private=private)
    return _explained(path, verdict, smallest_grant(paths, operation, path))


def _walk(paths: ResolvedPaths, written: str) -> tuple[str, bool]:
    """Resolves a path as the kernel does in the view, and says whether it stopped on the way.

    `realpath` would also follow the links that a command cannot see.
    """
    at, todo, links = "/", written.split("/")[::-1], 0
    while todo:
        name = todo.pop()
        if name in ("", "."):
            continue
        if name == "..":
            if closed_by(paths, at) or placeholder_of(paths, at):
                return at, True
            at = os.path.dirname(at)
            continue
        folder, at = at, os.path.join(at, name)
        if defaults.is_replaced(at) or private_folder(paths, at) or not os.path.islink(at):
            continue
        links += 1
        if closed_by(paths, at) or placeholder_of(paths, folder) or links > MAX_LINKS:
            return at, True
        target = os.readlink(at)
        todo += target.split("/")[::-1]
        at = "/" if target.startswith("/") else folder
    return at, False


def _explain_host(profile: Profile, wanted: HostRule) -> Explanation:
    """As the proxy decides before any lookup. Nothing is dialled."""
    target = str(wanted)
    rule = policy.forbidding_rule(profile, wanted.host, wanted.port)
    if rule:
        return _explained(target, Verdict(False, rule.origin, str(rule)))
    rule = policy.allowing_rule(profile, wanted.host, wanted.port)
    if rule:
        return _explained(target, Verdict(True, rule.origin, str(rule)))
    why = "it is not in network.allow"
    if is_literal(wanted.host):
        why += ", where an address needs an entry of its own"
    return _explained(target, Verdict(False, why), {"network": {"allow": [target]}})
