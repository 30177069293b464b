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

from corral_daemon.local.sandbox import seccomp_rules
from corral_daemon.local.sandbox.seccomp_rules import Above, Condition, Equals, notified, refusals
from corral_native import descriptors
from corral_native.cell import Broker, Program

# Elsewhere the arguments of clone differ, or socketcall hides those of socket.
MACHINES = ("x86_64", "aarch64")

_ALLOW, _NOTIFY, _ERRNO = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000
_CALL_NUMBERS = range(1024)
_INSTRUCTION = struct.Struct("=HBBI")
_JUMP, _RETURN, _ACTION = 0x05, 0x06, 0xFFFF_0000

Rule = tuple[int, str | int, tuple[Condition, ...]]
Code = list[tuple[int, ...]]  # An operation, two jumps and a constant.


@functools.cache
def programs(abi: int, broker: Broker, machine: str = "NATIVE") -> tuple[int, ...]:
    """Memory files that hold them, in the order of `Program`. They stay open for good."""
    refused: list[Rule] = [(_ERRNO | r.error, r.call, r.when) for r in refusals(abi, broker)]
    sent: list[Rule] = [(_NOTIFY, call, when) for call, when in notified(abi, broker)]
    refusing = _compile(_ALLOW, refused, machine)
    made = (_calls(machine), _store(refusing))
    if Broker.TRACES not in broker:
        return (*made, _store(_compile(_ALLOW, sent, machine))) if broker else made
    # A trace must hear of what is refused, so the broker answers in the filter's place.
    allowed = {_number(call, machine) for call in _allowed()}
    sent += [(_NOTIFY, number, ()) for number in _CALL_NUMBERS if number not in allowed]
    return (*made, _store([*_notifying(refusing), *_compile(_ALLOW, sent, machine)]))


def loaded_by_view(broker: Broker) -> list[Program]:
    """The broker's comes first, as the arguments that load it are then refused."""
    if Broker.TRACES in broker:
        return [Program.NOTIFY]
    return [*([Program.NOTIFY] if broker else []), Program.ARGUMENTS, Program.CALLS]


@functools.lru_cache(maxsize=512)
def name_of(number: int) -> str:
    import ctypes

    import pyseccomp as seccomp

    for name, known in seccomp_rules.NUMBERS.items():
        if known == number:
            return name
    # resolve_syscall hands the name to glibc's own free, which aborts under a preloaded malloc.
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_num_arch
    resolve.restype = ctypes.c_void_p
    text = resolve(seccomp.Arch.NATIVE, number)
    if not text:
        return f"syscall_{number}"
    name = ctypes.string_at(text).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name


def _allowed() -> list[str]:
    return [call for group in seccomp_rules.ALLOWED.values() for call in group]


@functools.cache
def _calls(machine: str) -> int:
    rules: list[Rule] = [(_ALLOW, call, ()) for call in _allowed()]
    return _store(_compile(_ERRNO | errno.ENOSYS, rules, machine))


def _notifying(refusing: Code) -> Code:
    """The same tests. What they refuse goes to the broker, and the rest to the code after them."""
    code = list(refusing)
    for at, (operation, _, _, action) in enumerate(refusing):
        if operation == _RETURN and action == _ALLOW:
            code[at] = (_JUMP, 0, 0, len(code) - at - 1)
        elif operation == _RETURN and action & _ACTION == _ERRNO:
            code[at] = (_RETURN, 0, 0, _NOTIFY)
    return code


def _number(call: str | int, machine: str) -> int:
    """Negative if the machine has no such call."""
    import pyseccomp as seccomp

    if isinstance(call, int):
        return call
    arch = getattr(seccomp.Arch, machine)
    return seccomp_rules.NUMBERS.get(call) or int(seccomp.resolve_syscall(arch, call))


def _compile(default: int, rules: Iterable[Rule], machine: str) -> Code:
    import pyseccomp as seccomp

    program = seccomp.SyscallFilter(default)
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    program.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.
    for action, call, when in rules:
        number = _number(call, machine)
        if number >= 0:
            program.add_rule(action, number, *(_test(seccomp, test) for test in when))
    with open(descriptors.memfd_create("corral-filter"), "r+b", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        code: Code = list(_INSTRUCTION.iter_unpack(file.read()))
    if machine != "NATIVE":
        # libseccomp translates by name, and cannot name every call. So it was given the other
        # machine's numbers as its own, and only the opening check is left to change.
        code[1] = (*code[1][:3], getattr(seccomp.Arch, machine))
    return code


def _store(code: Code) -> int:
    with open(descriptors.memfd_create("corral-filter"), "wb") as file:
        file.write(b"".join(_INSTRUCTION.pack(*instruction) for instruction in code))
        return os.dup(file.fileno())


def _test(seccomp: Any, test: Condition) -> Any:
    if isinstance(test, Equals):
        return seccomp.Arg(test.argument, seccomp.MASKED_EQ, test.mask, test.value)
    return seccomp.Arg(test.argument, seccomp.GT if type(test) is Above else seccomp.NE, test.value)
