"""The arguments that the seccomp filter refuses."""

import errno
import fcntl
import functools
import os
import socket
import termios
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from corral_daemon.local.sandbox.conditions import Above, Condition, Differs, Equals, holds
from corral_daemon.local.sandbox.notified import UNBLOCKABLE
from corral_native.cell import Broker

_NEW_NAMESPACE = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_CLONE_NEWTIME = 0x80  # To clone, this bit is part of the exit signal.
_SOCKET_TYPE = 0xF
_IOCTL_NAME = 0xFFFF  # Its type and number, whatever size its argument has.
# These need only a descriptor that is open for reading: flags, version, layout, verity, encryption,
# then btrfs's subvolumes, then FAT's attributes.
_METADATA_IOCTLS = (
    *(0x6602, 0x5820, 0x7602, 0x6604, 0x6609, 0x6685, 0x6613),
    *(0x9401, 0x940E, 0x940F, 0x9417, 0x9418, 0x941A, 0x9425, 0x943F),
    0x7211,
)
# Any descriptor on the file system will do for these, also on a read-only mount. Removing the
# user's key would lock an encrypted home folder.
_ENCRYPTION_KEY_IOCTLS = (0xC0506617, 0xC0406618)
_OWNER_IOCTLS = (0x8901, 0x8902)
_TIOCGPTPEER = 0x5441
_F_SETOWN_EX = 15
_SO_PEERPIDFD = 77
_SO_PASSPIDFD = 76
_TCP_FASTOPEN_CONNECT = 30
_NEW_LISTENER = 8
_NETLINK_SOCK_DIAG = 4
_PR_SET_DUMPABLE = 4
_IOPRIO_WHO_PROCESS = 1


class Refused(NamedTuple):
    call: str
    error: int
    when: tuple[Condition, ...]
    why: str


def refusals(abi: int, broker: Broker) -> Iterator[Refused]:
    yield from _always()
    if broker:
        # The kernel says the same, but only for as long as the broker lives.
        listening = (Equals(1, _NEW_LISTENER, _NEW_LISTENER),)
        yield Refused("seccomp", errno.EBUSY, listening, "answering in the broker's place")
    if Broker.ENFORCES in broker:
        yield from _on_a_shared_host(abi)
    else:
        yield Refused(
            "prlimit64", errno.EPERM, (Equals(0, 1), Differs(2, 0)), "limiting the reaper"
        )
    if abi < 9:
        # Landlock cannot tell the host's sockets from the session's. A datagram can be sent to any
        # address with no `connect`, so not even a broker makes those safe.
        why = "Unix sockets that could reach the host's"
        unix = Equals(0, socket.AF_UNIX)
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            for call in ("socket", "socketpair"):
                yield Refused(call, errno.EACCES, (unix, Equals(1, kind, _SOCKET_TYPE)), why)
        if Broker.CONNECTS not in broker:
            yield Refused("socket", errno.EACCES, (unix,), why)


def refusal_of(call: str, arguments: Sequence[int]) -> Refused | None:
    """Of a call that is known to have been refused, on whichever host."""
    for refused in _on_any_host():
        if refused.call == call and all(holds(t, arguments[t.argument]) for t in refused.when):
            return refused
    return None


@functools.cache
def _on_any_host() -> list[Refused]:
    return [*refusals(2, Broker.ENFORCES | Broker.CONNECTS), *refusals(2, Broker.NONE)]


def _always() -> Iterator[Refused]:
    for flag in _NEW_NAMESPACE:
        yield Refused("clone", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for flag in (*_NEW_NAMESPACE, _CLONE_NEWTIME):
        yield Refused("unshare", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for request in (termios.TIOCSTI, termios.TIOCLINUX, termios.TIOCCONS, termios.TIOCSETD):
        yield Refused("ioctl", errno.EPERM, (Equals(1, request),), "terminal injection")
    for request in _ENCRYPTION_KEY_IOCTLS:
        yield Refused("ioctl", errno.EPERM, (Equals(1, request),), "a file system's keyring")

    # Others, such as vsock, reach past a network namespace.
    families = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    why = "socket families other than Unix, IP, and netlink for routes and sockets"
    for family in range(max(families)):
        if family not in families:
            yield Refused("socket", errno.EAFNOSUPPORT, (Equals(0, family),), why)
    yield Refused("socket", errno.EAFNOSUPPORT, (Above(0, max(families)),), why)
    netlink = Equals(0, socket.AF_NETLINK)
    others: list[Condition] = [Equals(2, each) for each in range(1, _NETLINK_SOCK_DIAG)]
    for protocol in (*others, Above(2, _NETLINK_SOCK_DIAG)):
        yield Refused("socket", errno.EPROTONOSUPPORT, (netlink, protocol), why)
    yield Refused("socketpair", errno.EAFNOSUPPORT, (Differs(0, socket.AF_UNIX),), why)


def _on_a_shared_host(abi: int) -> Iterator[Refused]:
    """With no namespaces: the ways around the broker."""
    why = "IP traffic that needs no connect"
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind in (2, 3, 4, 5, 6, 10):  # All but streams.
            when = (Equals(0, family), Equals(1, kind, _SOCKET_TYPE))
            yield Refused("socket", errno.EPROTONOSUPPORT, when, why)
        yield Refused("socket", errno.EPROTONOSUPPORT, (Equals(0, family), Above(2, 6)), why)
    fast_open = int(socket.MSG_FASTOPEN)
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        yield Refused(call, errno.EOPNOTSUPP, (Equals(flags, fast_open, fast_open),), why)
    deferred = (Equals(1, socket.IPPROTO_TCP), Equals(2, _TCP_FASTOPEN_CONNECT))
    yield Refused("setsockopt", errno.EOPNOTSUPP, deferred, why)
    listing = (Equals(0, socket.AF_NETLINK), Equals(2, _NETLINK_SOCK_DIAG))
    yield Refused("socket", errno.EPROTONOSUPPORT, listing, "querying the host's sockets")
    why = "a Landlock domain of its own, which the broker would not heed"
    yield Refused("landlock_create_ruleset", errno.EOPNOTSUPP, (), why)

    for request in _METADATA_IOCTLS:
        named = (Equals(1, request, _IOCTL_NAME),)
        yield Refused("ioctl", errno.EPERM, named, "changing a file's attributes")
    # Programs fall back on forms that the broker can judge.
    yield Refused("openat2", errno.ENOSYS, (), "flags that are in memory")
    yield Refused("ioctl", errno.ENOSYS, (Equals(1, _TIOCGPTPEER),), "opening a terminal unseen")
    for call in ("mq_open", "mq_unlink"):
        yield Refused(call, errno.ENOSYS, (), "the host's message queues")
    hiding = (Equals(0, _PR_SET_DUMPABLE), Equals(1, 0))
    yield Refused("prctl", 0, hiding, "hiding from the broker, which succeeds and does nothing")

    why = "reaching the host's processes"
    yield Refused("setpriority", errno.EPERM, (Differs(0, os.PRIO_PROCESS),), why)
    yield Refused("ioprio_set", errno.EPERM, (Differs(0, _IOPRIO_WHO_PROCESS),), why)
    yield Refused("fcntl", errno.EINVAL, (Equals(1, fcntl.F_SETLEASE),), why)
    for number in UNBLOCKABLE:
        yield Refused("fcntl", errno.EINVAL, (Equals(1, fcntl.F_SETSIG), Equals(2, number)), why)
    peer = (Equals(1, socket.SOL_SOCKET), Equals(2, _SO_PEERPIDFD))  # That is the broker.
    yield Refused("getsockopt", errno.ENOPROTOOPT, peer, why)
    if abi < 6:
        yield Refused("fcntl", errno.EINVAL, (Equals(1, _F_SETOWN_EX),), why)
        for request in _OWNER_IOCTLS:
            yield Refused("ioctl", errno.EPERM, (Equals(1, request),), why)
        sender = (Equals(1, socket.SOL_SOCKET), Equals(2, _SO_PASSPIDFD))
        yield Refused("setsockopt", errno.ENOPROTOOPT, sender, why)
