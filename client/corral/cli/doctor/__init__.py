"""`corral doctor`: tries each guarantee in the sandbox and with none, and says what that shows.

An attempt that fails in the sandbox proves nothing by itself, as it may fail everywhere. So each
runs a second time with no sandbox, where it should succeed.
"""

import re
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._dial import dial
from ..._display import print_json, print_table, printable
from ..._wire import SimpleConnection
from ...errors import CorralError
from .. import _flags, _trial
from . import credentials, planted  # noqa: F401  They add their checks.
from .checks import CHECKS, Check, Fixtures
from .finding import BLOCKED, BREACH, UNPROVEN, Finding
from .profile import examine_profile

_SETTINGS = Path("/proc/sys")
_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 15_000}
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_APPARMOR_FILE = "/etc/apparmor.d/corral-cell"


class Advice(NamedTuple):
    steps: list[str]
    apparmor_profile: str | None = None


def main(options: Namespace) -> int:
    _trial.clean_up_on_signals()
    with dial() as daemon:
        host = daemon.call("daemon.status")["host"]
        profile, grant = _flags.profile(options), _flags.grant(options)
        if profile or grant:
            findings = examine_profile(daemon, profile, grant)
        else:
            findings = [examine(daemon, check, host["problem"]) for check in CHECKS]
    results = [finding.result for finding in findings]
    healthy = "ok" in results and set(results) <= {"ok", "skipped"}
    faster = _namespace_advice(host)
    if options.json:
        checks = [finding._asdict() for finding in findings]
        steps = faster._asdict() if faster else None
        print_json({"ok": healthy, "host": host, "checks": checks, "namespaces": steps})
        return int(not healthy)

    print(f"sandbox: {host['tier'] or 'unavailable'}, Landlock ABI {host['landlock_abi']}\n")
    # One cause often fails every check, so each remedy is given once.
    remedies = list(dict.fromkeys(finding.remedy for finding in findings if finding.remedy))
    print_table(
        ["RESULT", "REMEDY", "NO SANDBOX", "GUARANTEE"],
        (
            [f.result, remedies.index(f.remedy) + 1 if f.remedy else None, f.control, f.guarantee]
            for f in findings
        ),
    )
    print()
    for number, remedy in enumerate(remedies, 1):
        print(f"{number}. {printable(remedy)}")
    print(f"{results.count('ok')} of {len(results)} guarantees were shown to hold.")
    if faster:
        print("\nThe faster tier needs user namespaces, which this host refuses.")
        print(*(f"- {step}" for step in faster.steps), sep="\n")
        if faster.apparmor_profile:
            print("", *map(printable, faster.apparmor_profile.splitlines()), sep="\n")
    return int(not healthy)


def _happens(daemon: SimpleConnection, check: Check, *, confined: bool) -> bool:
    with _trial.scratch("doctor") as scratch, ExitStack() as stack:
        return check.attempt(Fixtures(daemon, scratch, stack, confined))


def examine(daemon: SimpleConnection, check: Check, host_problem: str | None) -> Finding:
    finding = Finding(check.name, check.guarantee, "ok")
    try:
        happened = _happens(daemon, check, confined=True)
        finding = finding._replace(control=_control(daemon, check))
    except (CorralError, OSError) as error:
        code = error.code if isinstance(error, CorralError) else None
        if code == "disconnected":
            raise
        if code == "unsupported_host":
            problem = f"No confined command runs here: {host_problem or error}"
            return finding._replace(result="unavailable", remedy=problem)
        return finding._replace(
            result="skipped" if code == "forbidden" else "error", remedy=f"Not tried: {error}"
        )
    if happened != check.wanted:
        return finding._replace(result="FAILED", remedy=BREACH if happened else BLOCKED)
    if finding.control == "fails" and not check.host_may_refuse:
        return finding._replace(result="unproven", remedy=UNPROVEN)
    return finding


def _control(daemon: SimpleConnection, check: Check) -> Literal["succeeds", "fails", "not allowed"]:
    try:
        return "succeeds" if _happens(daemon, check, confined=False) else "fails"
    except CorralError as error:
        if error.code != "forbidden":
            raise
        return "not allowed"


def _namespace_advice(host: dict[str, Any]) -> Advice | None:
    """How to get the faster tier, on a host that refuses user namespaces."""
    if "user namespaces" not in (host["problem"] or ""):
        return None
    steps = [
        f"As root, run `sysctl {name}={value}`, and keep it in /etc/sysctl.d."
        for name, value in _SWITCHES.items()
        if _setting(name) == "0"
    ]
    profile = None
    if _setting(_APPARMOR) == "1":
        profile = _apparmor_profile(host["program"])
        steps.append(
            f"AppArmor restricts them. As root, save the profile below as {_APPARMOR_FILE}, and "
            f"run `apparmor_parser -r {_APPARMOR_FILE}`. Whoever can run or replace the program "
            "that it names can then make user namespaces too."
        )
    if not steps:
        steps.append(
            "No setting of the kernel's forbids them, so look at what confines the daemon: a "
            "container's seccomp profile and masked /proc, or a service's RestrictNamespaces."
        )
    return Advice([*steps, "Then run `corral stop`, so that the next daemon tries again."], profile)


def _setting(name: str) -> str | None:
    path = _SETTINGS / name.replace(".", "/")
    try:
        return path.read_text().strip()
    except OSError:  # Each is in only some kernels.
        return None


def _apparmor_profile(program: str) -> str:
    # To AppArmor the path is a pattern.
    path = re.sub(r'[][*?{}^"\\]', r"\\\g<0>", program)
    return (
        "abi <abi/4.0>,\n"
        "include <tunables/global>\n\n"
        f'profile corral-cell "{path}" flags=(unconfined) {{\n'
        "  userns,\n"
        "}\n"
    )
