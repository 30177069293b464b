"""The system calls that go to the broker. native/src/cell/broker/calls.c handles the same.

masks.c, beside it, takes those that only a trace with namespaces needs.
"""

import fcntl
import os
import signal
import socket
from collections.abc import Iterator

from corral_daemon.local.sandbox.conditions import Condition, Differs, Equals
from corral_native.cell import Broker

_FILES = """
    creat execve execveat mkdir mkdirat mknod mknodat symlink symlinkat link linkat rename renameat
    renameat2 unlink unlinkat rmdir chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat
    utime utimes futimesat utimensat truncate setxattr lsetxattr fsetxattr removexattr lremovexattr
    fremovexattr
"""
# With namespaces, a mask stops these too. Without, Landlock does not judge them.
_MASKED = """
    open openat openat2 stat lstat newfstatat statx statfs access faccessat faccessat2 readlink
    readlinkat chdir getxattr lgetxattr listxattr llistxattr inotify_add_watch bind
"""
_SHARED_WITH_THE_HOST = """
    umask bind listen kill pidfd_open shmget shmat shmctl semget semop semtimedop semctl msgget
    msgsnd msgrcv msgctl
"""
# By the argument that is a pid. 0 there means the caller.
_ALTER_A_PROCESS = {
    **dict.fromkeys(("prlimit64", "sched_setaffinity", "sched_setattr"), 0),
    **dict.fromkeys(("sched_setparam", "sched_setscheduler"), 0),
    **dict.fromkeys(("setpriority", "ioprio_set", "setpgid"), 1),
}
# By the argument that is the signal.
_SIGNALS = {"tkill": 1, "tgkill": 2, "rt_sigqueueinfo": 1, "rt_tgsigqueueinfo": 2}
_PUNCH_HOLE = 2
_CELLS_OWN = int(socket.MSG_CMSG_CLOEXEC)  # See native/src/cell/message.c.
# The cell's own processes block all others. The C library keeps the last two for itself.
UNBLOCKABLE = (int(signal.SIGKILL), int(signal.SIGSTOP), 32, 33)


def notified(abi: int, broker: Broker) -> Iterator[tuple[str, tuple[Condition, ...]]]:
    if broker:
        yield "connect", ()
    if broker & (Broker.ENFORCES | Broker.TRACES):
        yield from ((call, ()) for call in _FILES.split())
    if Broker.TRACES in broker:
        yield "sendto", (Differs(4, 0),)
        yield "sendmsg", (Equals(2, 0, _CELLS_OWN),)
        yield "sendmmsg", ()
    if Broker.ENFORCES not in broker:
        if Broker.TRACES in broker:
            yield from ((call, ()) for call in _MASKED.split())
        return
    # A descriptor that only names a file gives no access to it.
    yield "open", (Equals(1, 0, os.O_PATH),)
    yield "openat", (Equals(2, 0, os.O_PATH),)
    yield from ((call, ()) for call in _SHARED_WITH_THE_HOST.split())
    yield "fallocate", (Equals(1, 0, _PUNCH_HOLE),)
    families = (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    yield from (("socket", (Equals(0, family),)) for family in families)
    yield from ((call, (Differs(pid, 0),)) for call, pid in _ALTER_A_PROCESS.items())
    if abi < 6:
        yield from ((call, ()) for call in _SIGNALS)
        yield "fcntl", (Equals(1, fcntl.F_SETOWN),)
    else:  # Landlock keeps signals within the cell, but that includes the broker and the keepers.
        for call, argument in _SIGNALS.items():
            yield from ((call, (Equals(argument, number),)) for number in UNBLOCKABLE)
