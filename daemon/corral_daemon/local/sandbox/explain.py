"""The verdict on a path as a command would spell it, or on a host."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from corral_daemon.local.proxy import policy
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import closed_by, private_folder
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.local.sandbox.verdict import (
    LISTED,
    Operation,
    Verdict,
    judge,
    smallest_grant,
)
from corral_daemon.policy import defaults
from corral_daemon.policy.hosts import HostRule, is_literal
from corral_daemon.policy.profile import Profile

_MAX_LINKS = 40


class Explanation(NamedTuple):
    target: str  # Resolved.
    verdict: Verdict
    grant: dict[str, Any] | None = None
    private: bool = False  # The command gets the session's own, and not the host's.


def explain_path(found: Survey, host: Host, operation: Operation, written: str) -> Explanation:
    # With no mounts, a denied folder can be passed through, but is never listed.
    mounted = host.tier != "brokered"
    path, stopped = _walk(found if mounted else replace(found, masks={}), written)
    if operation == "connect" and host.abi < 9 and not host.notifies:
        why = f"named Unix sockets are off, as Landlock ABI {host.abi} cannot tell them apart"
        return Explanation(path, Verdict(False, why))
    if stopped and mounted and (closed := closed_by(found, path)):
        return Explanation(
            path, judge(found, "read", closed), smallest_grant(found, "read", closed)
        )
    if stopped:
        return Explanation(path, Verdict(False, "it has too many links"))
    verdict = judge(found, operation, path)
    if not mounted and verdict.rule == LISTED and verdict.path:
        verdict = Verdict(False, found.deny[verdict.path], verdict.path)
    if verdict.allowed:
        private = private_folder(found, path) is not None
        if private and not mounted:
            verdict = verdict._replace(rule="the session can use only its own entries there")
        return Explanation(path, verdict, private=private)
    return Explanation(path, verdict, smallest_grant(found, operation, path))


def _walk(found: Survey, written: str) -> tuple[str, bool]:
    """Resolves a path as the kernel does in the view, and says whether it stopped on the way.

    `realpath` would also follow the links that a command cannot see.
    """
    at, todo, links = "/", written.split("/")[::-1], 0
    while todo:
        name = todo.pop()
        if name in ("", "."):
            continue
        if name == "..":
            if closed_by(found, at):
                return at, True
            at = os.path.dirname(at)
            continue
        folder, at = at, os.path.join(at, name)
        if defaults.is_replaced(at) or private_folder(found, at) or not os.path.islink(at):
            continue
        links += 1
        if closed_by(found, at) or links > _MAX_LINKS:
            return at, True
        target = os.readlink(at)
        todo += target.split("/")[::-1]
        at = "/" if target.startswith("/") else folder
    return at, False


def explain_host(profile: Profile, wanted: HostRule) -> Explanation:
    """As the proxy decides before any lookup. Nothing is dialled."""
    target = str(wanted)
    if rule := policy.forbidding_rule(profile, wanted.host, wanted.port):
        return Explanation(target, Verdict(False, rule.origin, str(rule)))
    if rule := policy.allowing_rule(profile, wanted.host, wanted.port):
        return Explanation(target, Verdict(True, rule.origin, str(rule)))
    why = "it is not in network.allow"
    if is_literal(wanted.host):
        why += ", where an address needs an entry of its own"
    return Explanation(target, Verdict(False, why), {"network": {"allow": [target]}})
