"""Answers a reviewer's questions about a profile, as its paths stand on the host now."""

import contextlib
import os
from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Explanation, ProfileSource
from corral_daemon.local.profiles.sources import layers
from corral_daemon.local.sandbox import describe
from corral_daemon.local.sandbox.explain import explain_host, explain_path
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.survey import Survey, survey
from corral_daemon.policy.denial import Operation
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.paths import PathContext, absolute
from corral_daemon.policy.profile import Profile
from corral_native.watch import Watch

_PATH_MAX = 4096


def describe_profile(host: Host, profile: Profile, source: ProfileSource) -> dict[str, Any]:
    try:
        _, tables = layers(source)
    except Refusal:
        tables = {}  # A file has changed since the session read it.
    return {
        **host.describe(profile),
        "base": profile.base,
        "workspace": profile.workspace,
        "cache": profile.cache,
        "rules": describe.rules(profile, _survey(profile), tables),
        "limits": describe.limits(profile, host),
        "cgroup": host.cgroups.describe() if host.cgroups else None,
        "syscalls": describe.system_calls(host, profile) if profile.confined else None,
    }


def explain(
    host: Host, profile: Profile, where: PathContext, operation: Operation, target: str
) -> Explanation:
    if not 0 < len(target) < _PATH_MAX:
        raise Refusal("invalid_params", f"the target must have 1 to {_PATH_MAX - 1} characters")
    no_sandbox = f"{profile.base} has no sandbox"
    if operation == "connect" and not target.startswith(("/", "./", "../", "~/")):
        address = _host_and_port(target)
        if not profile.confined:
            return Explanation(str(address), True, None, no_sandbox)
        found = explain_host(profile, address)
    else:
        path = absolute(target, where.workspace, where.home)
        if not profile.confined:
            return Explanation(os.path.realpath(path), True, None, no_sandbox)
        found = explain_path(_survey(profile), host, operation, path)
    allowed, origin, rule = found.verdict
    return Explanation(found.target, allowed, rule, origin, found.grant, found.private)


def _host_and_port(target: str) -> HostRule:
    try:
        address = HostRule.parse(target, "")
    except ValueError as error:
        raise Refusal("invalid_params", str(error)) from None
    if address.port is None or "*" in address.host:
        message = f"{target!r}: give one host:port, or a socket's path such as ./name"
        raise Refusal("invalid_params", message)
    return address


def _survey(profile: Profile) -> Survey:
    if not profile.confined:
        return Survey()
    with contextlib.closing(Watch()) as watch:
        return survey(profile, None, watch)
