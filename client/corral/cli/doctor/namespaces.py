"""How to get the faster tier, on a host that refuses user namespaces."""

import re
from pathlib import Path
from typing import Any, NamedTuple

_SETTINGS = Path("/proc/sys")
_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 15_000}
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_APPARMOR_FILE = "/etc/apparmor.d/corral-cell"


class Advice(NamedTuple):
    steps: list[str]
    apparmor_profile: str | None = None


def advice(host: dict[str, Any]) -> Advice | None:
    """`host` is from `daemon.status`."""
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
