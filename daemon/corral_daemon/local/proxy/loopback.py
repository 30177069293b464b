"""Finds out whose a port is.

Plain HTTP does not say who answers. A command can listen on the host's loopback, through a
published port or on the brokered tier, and would be handed any credential that was sent there.
Nor does a datagram say which command sent it.
"""

import contextlib
import glob
import os
from collections.abc import Sequence

_LISTENING, _ANY_STATE = "0A", ""

published: set[int] = set()  # The inodes of this daemon's listeners.


def _inodes(table: str, port: int, state: str) -> list[int]:
    """`table` is one of the kernel's lists of sockets, which has a twin for IPv6."""
    inodes, ending = [], f":{port:04X}"
    for path in (table, f"{table}6"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(path) as file:
            rows = [line.split() for line in file if ending in line]
            inodes += [int(r[9]) for r in rows if r[1].endswith(ending) and r[3].startswith(state)]
    return inodes


def is_the_users(port: int) -> bool:
    """Ask once connected: a listener that has gone since then may have been a command's."""
    # Each broker records its session's listeners: see PrivateFolder in sandbox/brokered.py.
    claims = f"/tmp/corral-{os.geteuid()}-*/*/claims/listener"
    inodes = _inodes("/proc/net/tcp", port, _LISTENING)
    return bool(inodes) and not any(
        inode in published or glob.glob(f"{claims}/{inode}") for inode in inodes
    )


def holds_udp_port(pids: Sequence[int], port: int) -> bool:
    """Whether one of these processes does, in the network that they share."""
    tables = (_inodes(f"/proc/{pid}/net/udp", port, _ANY_STATE) for pid in pids[:1])
    links = {f"socket:[{inode}]" for inodes in tables for inode in inodes}
    for pid in reversed(pids):
        for path in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                if os.readlink(path) in links:
                    return True
    return False
