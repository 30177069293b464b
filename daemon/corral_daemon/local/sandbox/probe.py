"""Finds what the host can enforce by really building a sandbox: version numbers lie."""

import os
import tempfile
from dataclasses import replace

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.local.sandbox import seccomp_filter
from corral_daemon.local.sandbox.channel import SetupError
from corral_daemon.local.sandbox.file_server import open_file_server
from corral_daemon.local.sandbox.host import BROKERED, NAMESPACES, Host, Tier
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.policy.profile import Profile, Rule
from corral_native import landlock
from corral_native.cell import Broker

_ALLOW_NAMESPACES = "Allow unprivileged user namespaces (`corral doctor` says how)"


async def probe(poller: Poller, scratch: str) -> Host:
    """The one place that chooses the tier."""
    allowed = _allowed_tiers()
    host = Host(None, landlock.working_abi(_highest_abi()), scratch)
    problem = _missing_basics(host.abi)
    if problem:
        return replace(host, problem=problem)

    no_namespaces = "CORRAL_TIER is brokered"
    if NAMESPACES in allowed:
        for notifies in (True, False):
            candidate = replace(host, tier=NAMESPACES, notifies=notifies)
            # Tried as at an ABI that needs a broker, as a trace needs one at any.
            failure = await _try(replace(candidate, abi=min(host.abi, 8)), poller)
            if failure is None:
                return candidate
            if "seccomp" not in failure:
                break
        no_namespaces = f"{failure}. {_ALLOW_NAMESPACES}"
    if BROKERED not in allowed:
        return replace(host, problem=no_namespaces)
    candidate = replace(host, tier=BROKERED, problem=no_namespaces)
    failure = await _try(candidate, poller)
    if failure is None:
        return candidate
    problem = f"{no_namespaces}. Without them a broker is needed, which {failure}"
    return replace(host, problem=problem)


def _allowed_tiers() -> list[Tier]:
    wanted = os.environ.get("CORRAL_TIER", "")
    allowed = [tier for tier in (NAMESPACES, BROKERED) if wanted in ("", tier.name)]
    if not allowed:
        message = f"CORRAL_TIER must be namespaces or brokered, not {wanted!r}"
        raise Refusal("invalid_params", message)
    return allowed


def _highest_abi() -> int | None:
    text = os.environ.get("CORRAL_LANDLOCK_MAX_ABI", "")
    if text and not text.isdecimal():
        raise Refusal("invalid_params", f"CORRAL_LANDLOCK_MAX_ABI must be a number, not {text!r}")
    return int(text) if text else None


def _missing_basics(abi: int) -> str | None:
    if abi < 2:
        has = f"has Landlock ABI {abi}" if abi else "has no Landlock, or it is switched off"
        remedy = "Use Linux 5.19 or later, with landlock in the lsm= boot option, and outside any"
        remedy += " sandbox that hides it, as Corral's brokered tier does"
        return f"the kernel {has}, and ABI 2 is needed. {remedy}"
    machine = os.uname().machine
    if machine not in seccomp_filter.MACHINES:
        return f"the seccomp filter is for {' and '.join(seccomp_filter.MACHINES)}, not {machine}"
    try:
        seccomp_filter.programs(abi, Broker.NONE)
        seccomp_filter.programs(abi, Broker.CONNECTS)  # For sessions with a toolchain in /tmp.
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
            async with open_file_server(sandbox, profile, 0o077) as files:
                await files.mkdir(f"{folder}/made")
        except SetupError as error:
            return error.cause
        except OSError as error:
            remedy = "kernel.yama.ptrace_scope must be 0 or 1, and process_vm_readv allowed"
            return f"could not act for a command: {error.strerror} ({remedy})"
        finally:
            await sandbox.aclose()
    return None
