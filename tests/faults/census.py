"""A daemon whose every leftover can be counted, whatever else runs on the machine."""

import os
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

from harness import INSTALLED_IN_TMP, UNPRIVILEGED, until

TIERS = ("namespaces", "brokered")

# Adopts what the daemon loses track of, which would otherwise vanish among init's children.
_ADOPTER = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
if (daemon := os.fork()) == 0:
    os.execvp(sys.argv[1], sys.argv[1:])
os.closerange(3, 1024)
statuses = {}
try:
    while True:
        statuses.update([os.wait()])
except ChildProcessError:
    sys.exit(os.waitstatus_to_exitcode(statuses[daemon]) & 255)
"""


def small_disk(folder, size=256 << 10):
    return ["--size", str(size), "--tmpfs", str(folder)]


class Census:
    """Starts an ordinary user's daemon that has a /tmp, a /dev/shm and terminals of its own."""

    def __init__(self, start_daemon, tier, mounts=()):
        own = ["--tmpfs", "/tmp", "--dev", "/dev", *mounts]
        for folder in INSTALLED_IN_TMP:
            own += ["--bind", folder, folder]
        wrapper = [*UNPRIVILEGED, *own, sys.executable, "-ISc", _ADOPTER]
        self.daemon = start_daemon(wrapper, **({"CORRAL_TIER": tier} if tier == "brokered" else {}))
        self.observer = self.daemon.connect()
        assert self.observer.call("daemon.status")["host"]["tier"] == tier
        self._adopter = self.daemon.process.parent()
        self.baseline = None
        while (now := until(self._try_to_take)) != self.baseline:  # It tidies up after its start.
            self.baseline = now
            time.sleep(0.03)

    def inside(self, path):
        """`path` as the daemon sees it."""
        return Path(f"/proc/{self._adopter.pid}/root{path}")

    @contextmanager
    def keeping(self, folder):
        """The same for a folder, which stays when the daemon has gone."""
        fd = os.open(self.inside(folder), os.O_RDONLY)
        try:
            yield Path(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)

    def exit_code(self):
        """The daemon's, once all that it started has gone too."""
        return self.daemon._child.wait(20)

    def processes(self):
        """All that the daemon has started, zombies too."""
        return [p for p in self._adopter.children(recursive=True) if p != self.daemon.process]

    def _is_own(self, mount):
        """The daemon inherits the mounts of tests that run beside this one, and those go away."""
        return "/corral-test-" not in mount or str(self.daemon.root) in mount

    def temporary_files(self):
        """All that is in its /tmp and /dev/shm, but for a checkout that is mounted there."""
        found, todo = [], [self.inside("/tmp"), self.inside("/dev/shm")]
        mounted = set(map(self.inside, INSTALLED_IN_TMP))
        while todo:
            entries = [path for path in todo.pop().glob("*") if path not in mounted]
            found += entries
            todo += (path for path in entries if path.is_dir() and not path.is_symlink())
        return found

    def take(self):
        proc = Path(f"/proc/{self.daemon.process.pid}")
        found = {
            "descriptor": self.daemon.descriptors(),
            "terminal": os.listdir(self.inside("/dev/pts")),
            "process": [(p.pid, p.status(), *p.cmdline()) for p in self.processes()],
            "mount": filter(self._is_own, (proc / "mountinfo").read_text().splitlines()),
            "file": self.temporary_files(),
            "session": [s["session"] for s in self.observer.call("daemon.status")["sessions"]],
        }
        return Counter((kind, each) for kind, things in found.items() for each in things)

    def _try_to_take(self):
        """None if something went while it was counted."""
        try:
            return self.take()
        except (OSError, psutil.NoSuchProcess):
            return None

    def assert_at_baseline(self, seconds=20):
        """Once every session and connection has been closed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._try_to_take() == self.baseline:
                return
            time.sleep(0.02)
        now = self.take()
        assert now == self.baseline, f"new: {now - self.baseline}, gone: {self.baseline - now}"

    def kill_what_is_left(self):
        """So that a test that fails leaves nothing either."""
        for process in self.processes() if self._adopter.is_running() else ():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
