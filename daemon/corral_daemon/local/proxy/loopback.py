"""Tells a server of the user's from a sandboxed command's, on the host's loopback.

Plain HTTP does not say who answers. A command can listen on the host's loopback, through a
published port or on the brokered tier, and would be handed any credential that was sent there.
"""

import contextlib
import glob
import os

_LISTENING = "0A"

published: set[int] = set()  # The inodes of this daemon's listeners.


def _listeners(port: int) -> list[int]:
    inodes = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as file:
            rows = [line.split() for line in file if f":{port:04X} " in line]
            inodes += [int(row[9]) for row in rows if row[3] == _LISTENING and _is_on(row[1], port)]
    return inodes


def _is_on(address: str, port: int) -> bool:
    return int(address.rpartition(":")[2], 16) == port


def is_the_users(port: int) -> bool:
    """Ask once connected: a listener that has gone since then may have been a command's."""
    # Each broker records its session's listeners: see PrivateFolder in sandbox/brokered.py.
    claims = f"/tmp/corral-{os.geteuid()}-*/*/claims/listener"
    inodes = _listeners(port)
    return bool(inodes) and not any(
        inode in published or glob.glob(f"{claims}/{inode}") for inode in inodes
    )
