"""Finds what is left of a cell that was killed from outside.

Where there is no PID namespace, only the cell's own processes know which commands are theirs. If
all of them die at once, the commands pass to init. So a cell bears a mark that every descendant
inherits: a random value of RLIMIT_LOCKS, which Linux keeps and has not enforced since 2.4.
"""

import contextlib
import os
import random
import resource
import select
import signal

import trio

from corral_daemon.base import limits
from corral_native import descriptors

_RLIMIT_LOCKS = 10
# A limit can only be lowered, and a daemon that runs in another's cell bears a mark itself.
_HIGHEST = min(resource.getrlimit(_RLIMIT_LOCKS)[1] % 2**63, 2**62)
_random = random.SystemRandom()


def mark(pid: int) -> int | None:
    """None where the limit is set so low that a stranger's might be the same."""
    if _HIGHEST < 2**48:
        return None
    value = _random.randrange(_HIGHEST // 2, _HIGHEST)
    resource.prlimit(pid, _RLIMIT_LOCKS, (value, value))
    return value


async def end_all(value: int) -> None:
    """Returns once no live process bears the mark."""
    with trio.move_on_after(limits.SWEEP_SECONDS), contextlib.suppress(OSError):
        while sum(_kill(int(name), value) for name in os.listdir("/proc") if name.isdigit()):
            await trio.sleep(0.005)


def _kill(pid: int, value: int) -> bool:
    try:
        # First, so that the signal cannot reach the pid's next owner.
        pidfd = descriptors.pidfd_open(pid)
    except OSError:
        return False
    try:
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        if resource.prlimit(pid, _RLIMIT_LOCKS)[1] != value or ended.poll(0):
            return False
        descriptors.pidfd_send_signal(pidfd, signal.SIGKILL)
        return True
    except (ProcessLookupError, PermissionError):
        return False
    finally:
        os.close(pidfd)
