"""Compiles the seccomp filter, once for each kind of view.

It is up to three programs, as libseccomp cannot say "allow, except": the list of calls, the
arguments that are refused, and what goes to the broker. The kernel takes the strictest answer.
"""

import errno
import functools
import os
import struct
from collections.abc import Iterable
from typing import Any

from corral_daemon.sandbox import syscalls
from corral_daemon.sandbox.conditions import Above, Condition, Equals
from corral_daemon.sandbox.notified import notified
from corral_daemon.sandbox.refusals import refusals
from corral_native.cell import Broker, Program

# Elsewhere the arguments of clone differ, or socketcall hides those of socket.
MACHINES = ("x86_64", "aarch64")

_ALLOW, _NOTIFY, _ERRNO = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000
_TRACED_REFUSALS = ("clone", "unshare")
_CALL_NUMBERS = range(1024)
_MACHINE_AT = 12  # The constant of the second instruction.

Rule = tuple[int, str | int, tuple[Condition, ...]]


@functools.cache
def programs(abi: int, broker: Broker, machine: str = "NATIVE") -> tuple[int, ...]:
    """Memory files that hold them, in the order of `Program`. They stay open for good."""
    refused: list[Rule] = [(_ERRNO | r.error, r.call, r.when) for r in refusals(abi, broker)]
    sent: list[Rule] = [(_NOTIFY, call, when) for call, when in notified(abi, broker)]
    if Broker.TRACES in broker:
        # A trace must hear of what is refused, so the broker answers in the filter's place.
        allowed = {_number(call, machine) for call in _allowed()}
        sent += [(_NOTIFY, number, ()) for number in _CALL_NUMBERS if number not in allowed]
        sent += [(_NOTIFY, call, when) for _, call, when in refused if call in _TRACED_REFUSALS]
        refused = [rule for rule in refused if rule[1] not in _TRACED_REFUSALS]
    made = (_calls(machine), _compile(_ALLOW, refused, machine))
    return (*made, _compile(_ALLOW, sent, machine)) if broker else made


def loaded_by_view(broker: Broker) -> list[Program]:
    """The broker's comes first, as the arguments that load it are then refused."""
    if Broker.TRACES in broker:
        return [Program.NOTIFY, Program.ARGUMENTS]
    return [*([Program.NOTIFY] if broker else []), Program.ARGUMENTS, Program.CALLS]


@functools.lru_cache(maxsize=512)
def name_of(number: int) -> str:
    import ctypes

    import pyseccomp as seccomp

    for name, known in syscalls.NUMBERS.items():
        if known == number:
            return name
    # resolve_syscall hands the name to glibc's own free, which aborts under a preloaded malloc.
    found = seccomp._libseccomp.seccomp_syscall_resolve_num_arch(seccomp.Arch.NATIVE, number)
    if not found:
        return f"syscall_{number}"
    name = ctypes.string_at(found).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(found))
    return name


def _allowed() -> list[str]:
    return [call for group in syscalls.ALLOWED.values() for call in group]


@functools.cache
def _calls(machine: str) -> int:
    return _compile(_ERRNO | errno.ENOSYS, [(_ALLOW, call, ()) for call in _allowed()], machine)


def _number(call: str | int, machine: str) -> int:
    """Negative if the machine has no such call."""
    import pyseccomp as seccomp

    if isinstance(call, int):
        return call
    arch = getattr(seccomp.Arch, machine)
    return syscalls.NUMBERS.get(call) or int(seccomp.resolve_syscall(arch, call))


def _compile(default: int, rules: Iterable[Rule], machine: str) -> int:
    import pyseccomp as seccomp

    program = seccomp.SyscallFilter(default)
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    program.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.
    for action, call, when in rules:
        if (number := _number(call, machine)) >= 0:
            program.add_rule(action, number, *(_test(seccomp, test) for test in when))
    with open(os.memfd_create("corral-filter"), "wb") as file:
        program.export_bpf(file)
        if machine != "NATIVE":
            # libseccomp translates by name, and cannot name every call. So it was given the other
            # machine's numbers as its own, and only the opening check is left to change.
            file.seek(_MACHINE_AT)
            file.write(struct.pack("=I", getattr(seccomp.Arch, machine)))
            file.flush()
        return os.dup(file.fileno())


def _test(seccomp: Any, test: Condition) -> Any:
    if isinstance(test, Equals):
        return seccomp.Arg(test.argument, seccomp.MASKED_EQ, test.mask, test.value)
    return seccomp.Arg(test.argument, seccomp.GT if type(test) is Above else seccomp.NE, test.value)
