"""Explains errors that come from how the sandbox is built, and not from what a profile forbids.

No grant helps with these, so each is a notice that says what to do instead.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from corral_daemon.executor.process import ExecPlan
from corral_daemon.local.denials.messages import Message
from corral_daemon.local.sandbox.view import View


class _Limitation(NamedTuple):
    error: str  # A pattern for the message.
    applies: Callable[[ExecPlan, View], bool]
    notice: str
    call: str = ""  # A pattern for the message or the lines above it, if the error is a common one.


_LIMITATIONS = (
    _Limitation(
        r"(?i)cross-device link",
        lambda plan, view: True,
        "In the sandbox, /tmp, ~ and the workspace can be separate file systems, with no rename or "
        "hard link between them. Copy the file, or set TMPDIR to a folder in the workspace.",
    ),
    _Limitation(
        r"/dev/tty\b.*No such device or address|No such device or address.*/dev/tty\b",
        lambda plan, view: not plan.tty,
        "The command has no terminal. To give it one, use `corral run --tty`, or a call's `tty`.",
    ),
    _Limitation(
        r"(?i)permission denied\W*$",
        lambda plan, view: view.landlock_abi < 9,
        "On this kernel, the sandbox refuses Unix datagram sockets, as they could reach the "
        "host's. Use SOCK_STREAM or SOCK_SEQPACKET.",
        call=r"socket\.(socketpair|socket\.__init__)\(|socketpair(\(\))?:|unixgram|UnixDatagram",
    ),
    _Limitation(
        r"Interrupted system call|\bEINTR\b",
        lambda plan, view: not view.has_mounts,
        "On the brokered tier, a signal whose handler lacks SA_RESTART can interrupt a call on a "
        "file. Try again, or see `corral doctor` for how to enable namespaces.",
    ),
)


def limitations_met(messages: list[Message], plan: ExecPlan, view: View) -> Iterator[str]:
    for error, applies, notice, call in _LIMITATIONS:
        failures = (each for each in messages if re.search(error, each.line))
        is_met = any(re.search(call, "\n".join((*each.above, each.line))) for each in failures)
        if is_met and applies(plan, view):
            yield notice
