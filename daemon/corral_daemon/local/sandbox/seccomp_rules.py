"""What the seccomp filter allows, refuses and sends to the broker.

A call that is not in ALLOWED gives ENOSYS, so a new one in the kernel is closed until it is listed.
`refusals` narrows some of the allowed calls by their arguments. Names that an architecture lacks
are skipped there.
"""

import errno
import fcntl
import functools
import os
import signal
import socket
import termios
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from corral_native.cell import COPY_DESCRIPTORS, KEEPER_HIDES, Broker, brokered_calls

_INT = 0xFFFF_FFFF  # The kernel ignores the upper half of an int, so the filter must too.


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


Condition = Equals | Differs | Above


def holds(test: Condition, value: int) -> bool:
    if isinstance(test, Equals):
        return value & test.mask == test.value
    return value > test.value if isinstance(test, Above) else value != test.value


_GROUPS = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
        faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync
        fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat
        getcwd getdents getdents64 getxattr ioctl lchown lgetxattr link linkat listxattr llistxattr
        lremovexattr lseek lsetxattr lstat memfd_create mkdir mkdirat mknod mknodat newfstatat open
        openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
        readlink readlinkat readv removexattr rename renameat renameat2 rmdir sendfile setxattr
        splice stat statfs statx symlink symlinkat sync sync_file_range syncfs tee truncate umask
        unlink unlinkat utime utimensat utimes vmsplice write writev cachestat fchmodat2
    """,
    "waiting": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        futex futex_waitv futex_wait futex_wake futex_requeue get_robust_list set_robust_list
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy
        io_getevents io_pgetevents io_setup io_submit pause poll ppoll pselect6 select
    """,
    "memory": """
        brk get_mempolicy madvise map_shadow_stack mbind membarrier mincore mlock mlock2 mlockall
        mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
        pkey_mprotect remap_file_pages set_mempolicy
    """,
    "processes": """
        arch_prctl capget capset clone execve execveat exit exit_group fork getcpu getpgid getpgrp
        getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set
        personality pidfd_open prctl prlimit64 restart_syscall rseq sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler
        sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler
        sched_yield set_tid_address setpgid setpriority setrlimit setsid unshare vfork wait4 waitid
    """,
    "debugging, which Landlock keeps to the view's own processes": """
        kcmp pidfd_getfd process_vm_readv process_vm_writev ptrace
    """,
    "confining oneself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp
    """,
    "identity": """
        getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid
        setgroups setregid setresgid setresuid setreuid setuid
    """,
    "signals": """
        kill pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
        rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4
        tgkill tkill
    """,
    "time and the machine": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer getrandom gettimeofday nanosleep
        setitimer sysinfo time timer_create timer_delete timer_getoverrun timer_gettime
        timer_settime timerfd_create timerfd_gettime timerfd_settime times uname
    """,
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown socket socketpair
    """,
    "System V and POSIX IPC": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
        msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget
    """,
}
ALLOWED = {group: tuple(names.split()) for group, names in _GROUPS.items()}

# Newer than libseccomp 2.5.0. From 424 on, every architecture shares one numbering.
NUMBERS = {
    "close_range": 436,
    "epoll_pwait2": 441,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "futex_waitv": 449,
    "cachestat": 451,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "mseal": 462,
}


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
_JOINS_GROUP = (
    (0, 35),
    (0, 39),
    (0, 42),
    (0, 46),
    (41, 20),
    (41, 42),
    (41, 46),
)  # In IPv4 and IPv6.
_NEW_LISTENER = 8
_NETLINK_SOCK_DIAG = 4
_PR_SET_DUMPABLE = 4
_IOPRIO_WHO_PROCESS = 1


class RefusedCall(NamedTuple):
    call: str
    error: int
    when: tuple[Condition, ...]
    why: str


def refusals(abi: int, broker: Broker) -> Iterator[RefusedCall]:
    yield from _always()
    if broker:
        # The kernel says the same, but only for as long as the broker lives.
        listening = (Equals(1, _NEW_LISTENER, _NEW_LISTENER),)
        yield RefusedCall("seccomp", errno.EBUSY, listening, "answering in the broker's place")
    if Broker.ENFORCES in broker:
        yield from _on_a_shared_host(abi)
    else:
        yield RefusedCall(
            "prlimit64", errno.EPERM, (Equals(0, 1), Differs(2, 0)), "limiting the reaper"
        )
    if abi < 9:
        # Landlock cannot tell the host's sockets from the session's. A datagram can be sent to any
        # address with no `connect`, so not even a broker makes those safe.
        why = "Unix sockets that could reach the host's"
        unix = Equals(0, socket.AF_UNIX)
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            when = (unix, Equals(1, kind, _SOCKET_TYPE))
            yield RefusedCall("socket", errno.EACCES, when, why)
            # A broker makes a pair of another type instead.
            if kind == socket.SOCK_RAW or Broker.CONNECTS not in broker:
                yield RefusedCall("socketpair", errno.EACCES, when, why)
        if Broker.CONNECTS not in broker:
            yield RefusedCall("socket", errno.EACCES, (unix,), why)


def refusal_of(call: str, arguments: Sequence[int]) -> RefusedCall | None:
    """Of a call that is known to have been refused, on whichever host."""
    for refused in _on_any_host():
        if refused.call == call and all(holds(t, arguments[t.argument]) for t in refused.when):
            return refused
    return None


@functools.cache
def _on_any_host() -> list[RefusedCall]:
    return [*refusals(2, Broker.ENFORCES | Broker.CONNECTS), *refusals(2, Broker.NONE)]


def _always() -> Iterator[RefusedCall]:
    for flag in _NEW_NAMESPACE:
        yield RefusedCall("clone", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for flag in (*_NEW_NAMESPACE, _CLONE_NEWTIME):
        yield RefusedCall("unshare", errno.EPERM, (Equals(0, flag, flag),), "new namespaces")
    for request in (termios.TIOCSTI, termios.TIOCLINUX, termios.TIOCCONS, termios.TIOCSETD):
        yield RefusedCall("ioctl", errno.EPERM, (Equals(1, request),), "terminal injection")
    for request in _ENCRYPTION_KEY_IOCTLS:
        yield RefusedCall("ioctl", errno.EPERM, (Equals(1, request),), "a file system's keyring")

    # Others, such as vsock, reach past a network namespace.
    families = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    why = "socket families other than Unix, IP, and netlink for routes and sockets"
    for family in range(max(families)):
        if family not in families:
            yield RefusedCall("socket", errno.EAFNOSUPPORT, (Equals(0, family),), why)
    yield RefusedCall("socket", errno.EAFNOSUPPORT, (Above(0, max(families)),), why)
    netlink = Equals(0, socket.AF_NETLINK)
    others: list[Condition] = [Equals(2, each) for each in range(1, _NETLINK_SOCK_DIAG)]
    for protocol in (*others, Above(2, _NETLINK_SOCK_DIAG)):
        yield RefusedCall("socket", errno.EPROTONOSUPPORT, (netlink, protocol), why)
    yield RefusedCall("socketpair", errno.EAFNOSUPPORT, (Differs(0, socket.AF_UNIX),), why)


def _on_a_shared_host(abi: int) -> Iterator[RefusedCall]:
    """With no namespaces: the ways around the broker."""
    why = "IP traffic that needs no connect"
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind in (3, 4, 5, 6, 10):  # All but streams and datagrams.
            when = (Equals(0, family), Equals(1, kind, _SOCKET_TYPE))
            yield RefusedCall("socket", errno.EPROTONOSUPPORT, when, why)
        others = (Equals(0, family), Above(2, socket.IPPROTO_UDP))
        yield RefusedCall("socket", errno.EPROTONOSUPPORT, others, why)
    for level, option in _JOINS_GROUP:
        joining = (Equals(1, level), Equals(2, option))
        yield RefusedCall("setsockopt", errno.ENODEV, joining, "multicast on the host's networks")
    fast_open = int(socket.MSG_FASTOPEN)
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        yield RefusedCall(call, errno.EOPNOTSUPP, (Equals(flags, fast_open, fast_open),), why)
    deferred = (Equals(1, socket.IPPROTO_TCP), Equals(2, _TCP_FASTOPEN_CONNECT))
    yield RefusedCall("setsockopt", errno.EOPNOTSUPP, deferred, why)
    listing = (Equals(0, socket.AF_NETLINK), Equals(2, _NETLINK_SOCK_DIAG))
    yield RefusedCall("socket", errno.EPROTONOSUPPORT, listing, "querying the host's sockets")
    why = "a Landlock domain of its own, which the broker would not heed"
    yield RefusedCall("landlock_create_ruleset", errno.EOPNOTSUPP, (), why)

    for request in _METADATA_IOCTLS:
        named = (Equals(1, request, _IOCTL_NAME),)
        yield RefusedCall("ioctl", errno.EPERM, named, "changing a file's attributes")
    # Programs fall back on forms that the broker can judge.
    yield RefusedCall("openat2", errno.ENOSYS, (), "flags that are in memory")
    yield RefusedCall(
        "ioctl", errno.ENOSYS, (Equals(1, _TIOCGPTPEER),), "opening a terminal unseen"
    )
    for call in ("mq_open", "mq_unlink"):
        yield RefusedCall(call, errno.ENOSYS, (), "the host's message queues")
    hiding = (Equals(0, _PR_SET_DUMPABLE), Equals(1, 0), Differs(2, KEEPER_HIDES))
    yield RefusedCall("prctl", 0, hiding, "hiding from the broker, which succeeds and does nothing")

    why = "reaching the host's processes"
    yield RefusedCall("setpriority", errno.EPERM, (Differs(0, os.PRIO_PROCESS),), why)
    yield RefusedCall("ioprio_set", errno.EPERM, (Differs(0, _IOPRIO_WHO_PROCESS),), why)
    yield RefusedCall("fcntl", errno.EINVAL, (Equals(1, fcntl.F_SETLEASE),), why)
    for number in _UNBLOCKABLE:
        yield RefusedCall(
            "fcntl", errno.EINVAL, (Equals(1, fcntl.F_SETSIG), Equals(2, number)), why
        )
    peer = (Equals(1, socket.SOL_SOCKET), Equals(2, _SO_PEERPIDFD))  # That is the broker.
    yield RefusedCall("getsockopt", errno.ENOPROTOOPT, peer, why)
    if abi < 6:
        yield RefusedCall("fcntl", errno.EINVAL, (Equals(1, _F_SETOWN_EX),), why)
        for request in _OWNER_IOCTLS:
            yield RefusedCall("ioctl", errno.EPERM, (Equals(1, request),), why)
        sender = (Equals(1, socket.SOL_SOCKET), Equals(2, _SO_PASSPIDFD))
        yield RefusedCall("setsockopt", errno.ENOPROTOOPT, sender, why)


_PUNCH_HOLE = 2
_PTRACE_ATTACH, _PTRACE_SEIZE = 16, 0x4206
_CELLS_OWN = int(socket.MSG_CMSG_CLOEXEC)  # See native/src/cell/message.c.
# The cell's own processes block all others. The C library keeps the last two for itself.
_UNBLOCKABLE = (int(signal.SIGKILL), int(signal.SIGSTOP), 32, 33)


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
    of_copy: Cases = [(Equals(argument, COPY_DESCRIPTORS[0], _INT & -len(COPY_DESCRIPTORS)),)]
    of_datagrams: Cases = [(Equals(argument, socket.SOCK_DGRAM, _SOCKET_TYPE),)]
    table: dict[str, dict[Broker, Cases]] = {
        # A descriptor that only names a file gives no access to it.
        "OPENS": {enforces: without(os.O_PATH), traces: _ALWAYS, guards: by_git},
        "CHANGES_PATH": {enforces | traces | guards: _ALWAYS},
        "SETS_TIMES": {enforces | traces: _ALWAYS, guards: unless_zero},
        "USES_FILE": {enforces | traces: _ALWAYS},
        # With namespaces a mask stops these. Without, Landlock does not judge them.
        "LOOKS": {enforces: [], traces: _ALWAYS},
        "STATS": {enforces: of_copy, traces: _ALWAYS},
        "STATS_COPY": {enforces: of_copy},
        "TESTS_ACCESS": {enforces: [(Equals(argument, os.W_OK, os.W_OK),)], traces: _ALWAYS},
        "ALLOCATES": {enforces: without(_PUNCH_HOLE)},
        "SYNCS": {guards: _ALWAYS},
        "ENDS_COMMAND": {guards: one_of(0xFFFF_FFFF)},
        "SHARES_HOST": {enforces: _ALWAYS},
        "MAKES_SOCKET": {enforces: one_of(socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)},
        "MAKES_PAIR": {Broker.CONNECTS: of_datagrams if abi < 9 else []},
        "BINDS": {enforces | traces: _ALWAYS},
        "CONNECTS": {Broker.CONNECTS | Broker.ROUTES | traces: _ALWAYS},
        "SENDS": {enforces | traces: _ALWAYS},
        "SENDS_TO": {enforces | traces: unless_zero},
        "SENDS_MESSAGE": {enforces | traces: without(_CELLS_OWN)},
        "ALTERS_PROCESS": {enforces: unless_zero},  # 0 means the caller.
        # From ABI 6 Landlock keeps signals within the cell, but that includes broker and keepers.
        "SIGNALS": {enforces: _ALWAYS if abi < 6 else one_of(*_UNBLOCKABLE)},
        "ATTACHES": {enforces: one_of(_PTRACE_ATTACH, _PTRACE_SEIZE)},
        "SETS_OWNER": {enforces: one_of(fcntl.F_SETOWN) if abi < 6 else []},
    }
    return next((cases for jobs, cases in table[when].items() if jobs & broker), [])
