"""Finds what the host can enforce by really building a sandbox: version numbers lie."""

import os

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.sandbox import filter
from corral_daemon.sandbox.channel import SetupError
from corral_daemon.sandbox.host import Host
from corral_daemon.sandbox.profile import Profile, Rule
from corral_daemon.sandbox.sandbox import Sandbox
from corral_native import landlock

_TRIAL = Profile("probe", True, "/", read=(Rule("/", "the probe"),))


def _abi_ceiling() -> int | None:
    text = os.environ.get("CORRAL_LANDLOCK_MAX_ABI")
    if text and not text.isdecimal():
        raise Refusal("invalid_params", f"CORRAL_LANDLOCK_MAX_ABI must be a number, not {text!r}")
    return int(text) if text else None


async def probe(poller: Poller) -> Host:
    abi = landlock.working_abi(_abi_ceiling())
    if abi < 2:
        has = f"has Landlock ABI {abi}" if abi else "has no Landlock, or it is switched off"
        remedy = "Use Linux 5.19 or later, with landlock in the lsm= boot option"
        return Host(None, abi, f"the kernel {has}, and ABI 2 is needed. {remedy}")
    if (machine := os.uname().machine) not in filter.MACHINES:
        return Host(
            None, abi, f"the seccomp filter is for {' and '.join(filter.MACHINES)}, not {machine}"
        )
    try:
        filter.programs(abi)
    except (RuntimeError, OSError) as error:
        return Host(None, abi, f"{error}. Install libseccomp 2.5 or later")

    host = Host("namespaces", abi)
    sandbox = Sandbox(host, poller, None)
    try:
        (await sandbox.keeper(_TRIAL)).release()
    except SetupError as error:
        remedy = (
            "Allow unprivileged user namespaces (sysctl user.max_user_namespaces; on Ubuntu, "
            "kernel.apparmor_restrict_unprivileged_userns=0), then run `corral stop`"
        )
        return Host(None, abi, f"{error.cause}. {remedy}")
    finally:
        await sandbox.aclose()
    return host
