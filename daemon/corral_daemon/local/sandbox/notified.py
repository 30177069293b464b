"""The system calls that go to the broker. native/src/cell/broker/calls.c handles the same.

masks.c, beside it, takes those that only a trace with namespaces needs.
"""

import fcntl
import os
import signal
import socket
from collections.abc import Iterator

from corral_daemon.local.sandbox.conditions import Condition, Differs, Equals
from corral_native.cell import Broker, brokered_calls

_PUNCH_HOLE = 2
_CELLS_OWN = int(socket.MSG_CMSG_CLOEXEC)  # See native/src/cell/message.c.
# The cell's own processes block all others. The C library keeps the last two for itself.
UNBLOCKABLE = (int(signal.SIGKILL), int(signal.SIGSTOP), 32, 33)


# Any one of these sends a call to the broker.
Cases = list[tuple[Condition, ...]]
_ALWAYS: Cases = [()]


def notified(abi: int, broker: Broker) -> Iterator[tuple[str, tuple[Condition, ...]]]:
    """The calls that go to the broker, from native/src/common/brokered_calls.h."""
    for call, when, argument in brokered_calls():
        for case in _cases(when, argument, abi, broker):
            yield call, case


def _cases(when: str, argument: int, abi: int, broker: Broker) -> Cases:
    """The first of the broker's jobs that needs the call decides."""
    enforces, traces, guards = Broker.ENFORCES, Broker.TRACES, Broker.GUARDS_GIT

    def one_of(*values: int) -> Cases:
        return [(Equals(argument, value),) for value in values]

    def without(flags: int) -> Cases:
        return [(Equals(argument, 0, flags),)]

    unless_zero: Cases = [(Differs(argument, 0),)]
    # Git reads with no O_CLOEXEC, and what it reads may differ from the real file. The loader and
    # most other programs do set it, and are spared.
    by_git = without(os.O_CLOEXEC | os.O_DIRECTORY)
    by_git += [(Equals(argument, flag, flag),) for flag in (os.O_WRONLY, os.O_RDWR, os.O_CREAT)]
    table: dict[str, dict[Broker, Cases]] = {
        # A descriptor that only names a file gives no access to it.
        "OPENS": {enforces: without(os.O_PATH), traces: _ALWAYS, guards: by_git},
        "CHANGES_PATH": {enforces | traces | guards: _ALWAYS},
        "SETS_TIMES": {enforces | traces: _ALWAYS, guards: unless_zero},
        "USES_FILE": {enforces | traces: _ALWAYS},
        # With namespaces a mask stops these. Without, Landlock does not judge them.
        "LOOKS": {enforces: [], traces: _ALWAYS},
        "TESTS_ACCESS": {enforces: [(Equals(argument, os.W_OK, os.W_OK),)], traces: _ALWAYS},
        "MAKES_FILES": {enforces | guards: _ALWAYS},
        "ALLOCATES": {enforces: without(_PUNCH_HOLE)},
        "SYNCS": {guards: _ALWAYS},
        "ENDS_COMMAND": {guards: one_of(0xFFFF_FFFF)},
        "SHARES_HOST": {enforces: _ALWAYS},
        "MAKES_SOCKET": {enforces: one_of(socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)},
        "BINDS": {enforces | traces: _ALWAYS},
        "CONNECTS": {Broker.CONNECTS | traces: _ALWAYS},
        "SENDS": {traces: _ALWAYS},
        "SENDS_TO": {traces: unless_zero},
        "SENDS_MESSAGE": {traces: without(_CELLS_OWN)},
        "ALTERS_PROCESS": {enforces: unless_zero},  # 0 means the caller.
        # From ABI 6 Landlock keeps signals within the cell, but that includes broker and keepers.
        "SIGNALS": {enforces: _ALWAYS if abi < 6 else one_of(*UNBLOCKABLE)},
        "SETS_OWNER": {enforces: one_of(fcntl.F_SETOWN) if abi < 6 else []},
    }
    return next((cases for jobs, cases in table[when].items() if jobs & broker), [])
