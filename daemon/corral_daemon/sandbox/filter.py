"""Compiles the seccomp filter, once.

It is two programs, as libseccomp cannot say "allow, except": the list of calls, and the arguments
that are refused. The kernel runs both and takes the stricter answer.
"""

import errno
import functools
import os
import socket
import termios
from collections.abc import Iterator
from typing import Any, NamedTuple

from corral_daemon.sandbox import syscalls

# Elsewhere the arguments of clone differ, or socketcall hides those of socket.
MACHINES = ("x86_64", "aarch64")

_NEW_NAMESPACE = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_CLONE_NEWTIME = 0x80  # To clone, this bit is part of the exit signal.
_INT = 0xFFFF_FFFF  # The kernel ignores the upper half of an int, so the filter must too.
_SOCKET_TYPE = 0xF


class Equals(NamedTuple):
    argument: int
    value: int
    mask: int = _INT


class Differs(NamedTuple):
    argument: int
    value: int


class Above(NamedTuple):
    argument: int
    value: int


class Refused(NamedTuple):
    call: str
    error: int
    when: tuple[Equals | Differs | Above, ...]
    why: str


def refusals(abi: int) -> Iterator[Refused]:
    for flag in _NEW_NAMESPACE:
        yield Refused("clone", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for flag in (*_NEW_NAMESPACE, _CLONE_NEWTIME):
        yield Refused("unshare", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for request in (termios.TIOCSTI, termios.TIOCLINUX, termios.TIOCCONS, termios.TIOCSETD):
        yield Refused("ioctl", errno.EPERM, (Equals(1, request),), "terminal injection")
    yield Refused("prlimit64", errno.EPERM, (Equals(0, 1), Differs(2, 0)), "limiting the reaper")

    # Others, such as vsock, reach past a network namespace.
    families = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    why = "socket families other than Unix, IP and route netlink"
    for family in range(max(families)):
        if family not in families:
            yield Refused("socket", errno.EAFNOSUPPORT, (Equals(0, family),), why)
    yield Refused("socket", errno.EAFNOSUPPORT, (Above(0, max(families)),), why)
    netlink = (Equals(0, socket.AF_NETLINK), Differs(2, socket.NETLINK_ROUTE))
    yield Refused("socket", errno.EPROTONOSUPPORT, netlink, why)
    yield Refused("socketpair", errno.EAFNOSUPPORT, (Differs(0, socket.AF_UNIX),), why)

    if abi < 9:
        # Landlock cannot tell the host's sockets from the session's. A connected pair is safe,
        # unless it carries datagrams: those can be sent to any address.
        why = "Unix sockets that could reach the host's"
        yield Refused("socket", errno.EACCES, (Equals(0, socket.AF_UNIX),), why)
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            yield Refused("socketpair", errno.EACCES, (Equals(1, kind, _SOCKET_TYPE),), why)


@functools.cache
def programs(abi: int) -> tuple[int, ...]:
    """Memory files holding the compiled programs, open for the life of the daemon."""
    import pyseccomp as seccomp

    calls = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    for names in syscalls.ALLOWED.values():
        for name in names:
            number = syscalls.NUMBERS.get(name) or seccomp.resolve_syscall(
                seccomp.Arch.NATIVE, name
            )
            if number >= 0:
                calls.add_rule(seccomp.ALLOW, number)

    arguments = seccomp.SyscallFilter(seccomp.ALLOW)
    for call, error, when, _ in refusals(abi):
        arguments.add_rule(seccomp.ERRNO(error), call, *(_test(seccomp, test) for test in when))
    return _export(seccomp, arguments), _export(seccomp, calls)


def _test(seccomp: Any, test: Equals | Differs | Above) -> Any:
    if isinstance(test, Equals):
        return seccomp.Arg(test.argument, seccomp.MASKED_EQ, test.mask, test.value)
    return seccomp.Arg(test.argument, seccomp.GT if type(test) is Above else seccomp.NE, test.value)


def _export(seccomp: Any, program: Any) -> int:
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    program.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.
    with open(os.memfd_create("corral-filter"), "wb") as file:
        program.export_bpf(file)
        return os.dup(file.fileno())
