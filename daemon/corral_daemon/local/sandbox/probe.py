"""Finds what the host can enforce by really building a sandbox: version numbers lie."""

import os
import tempfile
from dataclasses import replace

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.local.sandbox import filter
from corral_daemon.local.sandbox.channel import SetupError
from corral_daemon.local.sandbox.files import open_files
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.policy.profile import Profile, Rule
from corral_native import landlock
from corral_native.cell import Broker

_TIERS = ("namespaces", "brokered")
_ALLOW_NAMESPACES = "Allow unprivileged user namespaces (`corral doctor` says how)"


def _setting(name: str, valid: bool, wanted: str) -> str:
    if (text := os.environ.get(name, "")) and not valid:
        raise Refusal("invalid_params", f"{name} must be {wanted}, not {text!r}")
    return text


async def probe(poller: Poller, scratch: str) -> Host:
    name = "CORRAL_LANDLOCK_MAX_ABI"
    ceiling = _setting(name, os.environ.get(name, "").isdecimal(), "a number")
    only = _setting("CORRAL_TIER", os.environ.get("CORRAL_TIER") in _TIERS, " or ".join(_TIERS))
    host = Host(None, landlock.working_abi(int(ceiling) if ceiling else None), scratch)
    if problem := _missing_basics(host.abi):
        return replace(host, problem=problem)

    no_namespaces = "CORRAL_TIER is brokered"
    if only != "brokered":
        # Tried as at an ABI that needs a broker, as a trace needs one at any.
        for notifies in (True, False):
            candidate = replace(host, tier="namespaces", notifies=notifies)
            if (failure := await _try(replace(candidate, abi=min(host.abi, 8)), poller)) is None:
                return candidate
            if "seccomp" not in failure:
                break
        no_namespaces = f"{failure}. {_ALLOW_NAMESPACES}"
    if only == "namespaces":
        return replace(host, problem=no_namespaces)
    candidate = replace(host, tier="brokered", problem=no_namespaces)
    if (failure := await _try(candidate, poller)) is None:
        return candidate
    return replace(
        host, problem=f"{no_namespaces}. Without them a broker is needed, which {failure}"
    )


def _missing_basics(abi: int) -> str | None:
    if abi < 2:
        has = f"has Landlock ABI {abi}" if abi else "has no Landlock, or it is switched off"
        remedy = "Use Linux 5.19 or later, with landlock in the lsm= boot option, and outside any"
        remedy += " sandbox that hides it, as Corral's brokered tier does"
        return f"the kernel {has}, and ABI 2 is needed. {remedy}"
    if (machine := os.uname().machine) not in filter.MACHINES:
        return f"the seccomp filter is for {' and '.join(filter.MACHINES)}, not {machine}"
    try:
        filter.programs(abi, Broker.NONE)
        filter.programs(abi, Broker.CONNECTS)  # For sessions with a toolchain in /tmp.
    except (RuntimeError, OSError) as error:
        return f"{error}. Install libseccomp 2.5 or later"
    return None


async def _try(host: Host, poller: Poller) -> str | None:
    """Make a folder from inside a sandbox. The reason, if that fails."""
    with tempfile.TemporaryDirectory(dir=host.scratch) as folder:
        everything, trial = (Rule("/", "the probe"),), (Rule(folder, "the probe"),)
        profile = Profile("probe", True, folder, read=everything, write=trial)
        sandbox = Sandbox(host, poller, None)
        try:
            async with open_files(sandbox, profile, 0o077) as files:
                await files.mkdir(f"{folder}/made")
        except SetupError as error:
            return error.cause
        except OSError as error:
            remedy = "kernel.yama.ptrace_scope must be 0 or 1, and process_vm_readv allowed"
            return f"could not act for a command: {error.strerror} ({remedy})"
        finally:
            await sandbox.aclose()
    return None
