"""Turns what a broker reported into denials, whose evidence is exact."""

import errno
import os
import re
from collections.abc import Iterator

from corral_daemon.base import limits
from corral_daemon.local.denials.inferred import user_could
from corral_daemon.local.denials.messages import Message
from corral_daemon.local.denials.unseen import host_listeners
from corral_daemon.local.sandbox import seccomp_filter
from corral_daemon.local.sandbox.broker import Report
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.sandbox.seccomp_rules import Equals, refusal_of
from corral_daemon.local.sandbox.verdict import smallest_grant
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import MAX_DENIALS, Denial, Operation, because
from corral_native.cell import Denied

_ON_PATHS: dict[Denied, Operation] = {
    Denied.READ: "read",
    Denied.WRITE: "write",
    Denied.REPLACE: "write",
    Denied.CONNECT: "connect",
}
_ONLY_OWN_UDP = because(
    "UDP reaches only the session's own sockets, and with no namespaces only by sendto or sendmsg"
)
_LOOPBACK = ("127.0.0.1:", "[::1]:")


def all_denials(reports: list[Report], paths: ResolvedPaths) -> Iterator[Denial]:
    if len(reports) >= limits.TRACED_DENIALS:
        most = f"{limits.TRACED_DENIALS:,}"
        why = f"the trace is not whole: it holds at most {most} denials"
        yield Denial("more", f"than {most} operations", why, None)
    # Both are a `write`, and the grant for replacing a file also allows changing it.
    replaced = {report.target for report in reports if report.operation is Denied.REPLACE}
    for report in reports:
        call, target = seccomp_filter.name_of(report.call), report.target
        if report.operation is Denied.WRITE and target in replaced:
            continue
        evidence = f"the sandbox refused {call}()"
        if report.operation is Denied.SYSCALL:
            name = _refused_call(call, target)
            if name:
                yield Denial("syscall", name, evidence, None)
        elif report.operation not in _ON_PATHS:
            yield Denial(report.operation.name.lower(), target, evidence, None)
        elif target.startswith("udp://"):
            yield Denial("connect", target, _ONLY_OWN_UDP, None)
        elif not target.startswith("/"):
            yield Denial("connect", target, evidence, _grant_for_address(target))
        else:
            operation, replacing = _ON_PATHS[report.operation], report.operation is Denied.REPLACE
            grant = None
            if user_could(operation, target, replacing):
                grant = smallest_grant(paths, operation, target, replacing=replacing)
            yield Denial(operation, target, evidence, grant)


def _refused_call(call: str, in_hex: str) -> str | None:
    """None for what programs try first, before they fall back on a call that works."""
    arguments = [int(word, 16) for word in in_hex.split()]
    refused = refusal_of(call, arguments) if arguments else None
    if not refused:
        return None if call == "clone3" else call
    if call in ("openat2", "ioctl") and refused.error == errno.ENOSYS:
        return None
    shown = (
        f"arg{test.argument}={test.value if type(test) is Equals else arguments[test.argument]:#x}"
        for test in refused.when
    )
    return f"{call}({', '.join(shown)}): {refused.why}"


def likely_causes(
    reports: list[Report], paths: ResolvedPaths, output: bytes, needed_index: bool
) -> list[Denial]:
    """Of a failure. Programs try much that they can do without, and say nothing of it."""
    reports = _without_closed_ports(reports)
    named = [r for r in reports if os.fsencode(os.path.basename(r.target)) in output]
    causes = named or [report for report in reports if not _is_routine(report, needed_index)]
    return list(all_denials(causes[-MAX_DENIALS:], paths))


def complained_of(
    reports: list[Report], paths: ResolvedPaths, messages: list[Message]
) -> list[Denial]:
    """After an exit with 0, only what an error message names, or the lines just above it."""
    text = "\n".join(line for each in messages for line in (*each.above, each.line))
    named = []
    for report in _without_closed_ports(reports):
        # A file's name, or a port.
        name = report.target.rpartition("/" if report.target.startswith("/") else ":")[2]
        if report.operation is Denied.SYSCALL or defaults.is_replaced(report.target):
            name = report.target if report.target.startswith("/dev/") else ""
        if name and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", text):
            named.append(report)
    return list(all_denials(named[-MAX_DENIALS:], paths))


def _without_closed_ports(reports: list[Report]) -> list[Report]:
    """Where nothing listens, the connection would have been refused with no sandbox too."""
    to_loopback = {r for r in reports if r.target.startswith(_LOOPBACK)}
    listeners = host_listeners() if to_loopback else set()
    return [r for r in reports if r not in to_loopback or r.target in listeners]


def _is_routine(report: Report, needed_index: bool) -> bool:
    if report.target.endswith("/index.lock"):
        return not needed_index  # `git status` and `git diff` refresh the index if they can.
    if report.operation in (Denied.READ, Denied.CONNECT) and report.target.startswith("/"):
        return True  # Optional settings, and caches such as nscd.
    return "/__pycache__" in report.target or defaults.is_replaced(report.target)


def _grant_for_address(target: str) -> dict[str, object] | None:
    """Only the host's loopback can be opened to a program that does not use the proxy."""
    return {"network": {"allow": [target]}} if target.startswith(_LOOPBACK) else None
