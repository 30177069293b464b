"""The folder of a cell that has no namespaces: its TMPDIR, and what it has claimed on the host.

The cell's reaper removes it. native/src/cell/broker/registry.c describes the claims.
"""

import contextlib
import os
import shutil
import tempfile

import trio

from corral_daemon.local.resources.shared_tmp import SharedTmp
from corral_native import cell

_KINDS = (
    "tmp-file",
    "shm-file",
    "socket",
    "terminal",
    "listener",
    "shm",
    "sem",
    "msg",
    "allocation",
)


class PrivateFolder:
    def __init__(self, scratch: str) -> None:
        os.makedirs(scratch, 0o700, exist_ok=True)
        self.path = tempfile.mkdtemp(prefix="", dir=scratch)
        self.tmp = f"{self.path}/tmp"
        self.kept = SharedTmp(self.path)
        try:
            os.mkdir(self.tmp, 0o700)
            for kind in ("", *_KINDS):  # A broker would make them under its caller's umask.
                os.mkdir(f"{self.path}/claims/{kind}", 0o700)
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)
            raise

    async def remove(self) -> None:
        """Does the reaper's work, if that was killed or never began."""
        if os.path.exists(self.path):
            with contextlib.suppress(OSError):
                await trio.to_thread.run_sync(os.waitpid, cell.start_remover(self.path), 0)

    def open_terminal(self) -> tuple[int, int]:
        """A master and its slave, which the broker lets the session open by name."""
        master, slave = os.openpty()
        self._claim("terminal", os.path.basename(os.ttyname(slave)), os.fstat(slave).st_ctime_ns)
        return master, slave

    def claim_listener(self, fd: int) -> None:
        """Let the session connect to a socket of the daemon's."""
        self._claim("listener", str(os.fstat(fd).st_ino), "-")

    def _claim(self, kind: str, name: str, identity: object) -> None:
        path = f"{self.path}/claims/{kind}/{name}"
        # A claim that cannot be written only leaves the thing closed to the session.
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(str(identity), path)
