"""The seccomp filter. Probes have invalid arguments: errno tells, and nothing is done."""

import fcntl
import json
import os
import signal
import socket
import termios

import pyseccomp

from sandbox.tools import HOSTS, on_hosts, on_main_hosts, python

BAD = -1
NEW_NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
CLONE_THREAD = 0x10000  # Invalid on its own.
HIGH = 1 << 32  # The kernel ignores this bit of an int, and a careless filter does not.

ABSENT = """mount umount2 open_tree move_mount fsconfig mount_setattr chroot setns clone3 keyctl
    add_key request_key io_uring_enter bpf perf_event_open open_by_handle_at"""
REFUSED = [
    *(("clone", flag | CLONE_THREAD) for flag in NEW_NAMESPACES),
    *(("unshare", flag | 1) for flag in (*NEW_NAMESPACES, 0x80)),
    *(("ioctl", BAD, r | high) for r in (termios.TIOCSTI, termios.TIOCLINUX) for high in (0, HIGH)),
    *(("ioctl", BAD, request) for request in (0xC0506617, 0xC0406618)),  # Encryption keys.
    *(
        ("socket", family | high, BAD)
        for family in (socket.AF_VSOCK, socket.AF_PACKET, socket.AF_ALG, socket.AF_APPLETALK)
        for high in (0, HIGH)
    ),
    ("socket", socket.AF_NETLINK, BAD, 15),
    ("socket", socket.AF_NETLINK | HIGH, BAD, 15),
    ("socketpair", socket.AF_TIPC, BAD),
]
ALLOWED = [
    ("clone", CLONE_THREAD),
    ("unshare", 1),
    ("ioctl", BAD, termios.TIOCGWINSZ),
    ("socket", socket.AF_INET, BAD),
    ("socket", socket.AF_INET6, BAD),
    ("socket", socket.AF_NETLINK, BAD, 0),
    ("socketpair", socket.AF_UNIX, socket.SOCK_STREAM | 0x100),
]
NEED_A_BROKER = [
    ("socket", socket.AF_UNIX, BAD),
    ("socketpair", socket.AF_UNIX, socket.SOCK_DGRAM | 0x100),
]
DATAGRAMS = [
    ("socket", socket.AF_UNIX, socket.SOCK_DGRAM | 0x100),
    ("socket", socket.AF_UNIX, socket.SOCK_RAW | 0x100),
    ("socketpair", socket.AF_UNIX, socket.SOCK_RAW | 0x100),
]
AROUND_THE_BROKER = [
    ("socket", socket.AF_INET, socket.SOCK_DGRAM | 0x100, socket.IPPROTO_UDPLITE),
    ("setsockopt", BAD, socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP),
    ("socket", socket.AF_INET6, socket.SOCK_RAW | 0x100),
    ("socket", socket.AF_INET, socket.SOCK_STREAM | 0x100, socket.IPPROTO_SCTP),
    ("socket", socket.AF_NETLINK, BAD, 4),
    ("sendto", BAD, 0, 0, socket.MSG_FASTOPEN),
    ("sendmsg", BAD, 0, socket.MSG_FASTOPEN),
    ("ioctl", BAD, 0x40086602),  # Sets a file's flags.
    ("ioctl", BAD, 0x6609),  # Converts it to extents.
    ("openat2", BAD),
    ("fcntl", BAD, fcntl.F_SETLEASE),
    ("fcntl", BAD, fcntl.F_SETSIG, signal.SIGKILL),
    ("getsockopt", BAD, socket.SOL_SOCKET, 77),  # The peer's pidfd.
]
PROBE = """
import ctypes, errno, json
syscall = ctypes.CDLL(None, use_errno=True).syscall
def error(call):
    assert syscall(*map(ctypes.c_long, call + [0] * (7 - len(call)))) == -1, call
    return errno.errorcode[ctypes.get_errno()]
print(json.dumps([error(call) for call in %s]))
"""


def probe(session, calls):
    numbered = [[pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, c[0]), *c[1:]] for c in calls]
    return dict(
        zip(calls, json.loads(session.output(python(PROBE % json.dumps(numbered)))), strict=True)
    )


# Under a container's own filter, some calls are refused with no sandbox too.
@on_hosts(*(name for name in HOSTS if name != "brokered-container"))
def test_the_filter_refuses_these_and_only_these(host, session, unconfined):
    absent = [(name, *[BAD] * 5) for name in ABSENT.split()]
    refused = [
        *REFUSED,
        *(NEED_A_BROKER if host.name == "no-notification" else []),
        *(DATAGRAMS if host.abi < 9 else []),
        *(AROUND_THE_BROKER if host.brokered else []),
    ]
    calls = absent + REFUSED + NEED_A_BROKER + DATAGRAMS + AROUND_THE_BROKER + ALLOWED
    inside, outside = probe(session, calls), probe(unconfined, calls)
    assert {inside[call] for call in absent} == {"ENOSYS"}
    # A kernel may be built without some of them, but not without these.
    assert "ENOSYS" not in [outside[call] for call in absent[:6]]
    changed = [call for call in calls if call not in absent and inside[call] != outside[call]]
    assert changed == refused


@on_main_hosts
def test_the_calls_of_a_foreign_architecture_are_fatal(session, unconfined):
    # getpid as x32 numbers it. Elsewhere that is one more unknown call.
    script = python("import ctypes; ctypes.CDLL(None).syscall(0x40000027)")
    assert session.run(f"ulimit -c 0; {script}")["exit_code"] == (
        128 + 31 if os.uname().machine == "x86_64" else 0
    )
    unconfined.output(script)


@on_main_hosts
def test_a_debugger_works_on_its_own_child(session):
    script = "gdb -nx -batch -ex starti -ex 'p $pc != 0' -ex continue --args /bin/echo traced"
    output = session.output(script)
    assert "$1 = 1" in output
    assert "traced\n" in output
