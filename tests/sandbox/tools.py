"""Small helpers for the sandbox tests."""

import shlex
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import NO_USER_NAMESPACES, PYTHON, UNPRIVILEGED

SECRET = "canary-7f3a"


def under_filter(rules, setup=""):
    """A wrapper for the daemon, under which the kernel answers calls with seccomp actions."""
    source = f"""
import errno, runpy, sys
from pyseccomp import *
{setup}
outer = SyscallFilter(ALLOW)
for rule in [{rules}]:
    outer.add_rule(*rule)
outer.load()
del sys.argv[1:4]
runpy.run_module("corral_daemon", run_name="__main__")
"""
    return (sys.executable, "-c", source)


# What Docker's default filter forbids, of all that Corral calls.
_FORBIDDEN = ("unshare", "setns", "mount", "pidfd_getfd", "kcmp")
CONTAINER = under_filter(", ".join(f"(ERRNO(errno.EPERM), {call!r})" for call in _FORBIDDEN))
# As under WSL2, the one listener that a process may have is taken.
NO_NOTIFICATION = under_filter("(NOTIFY, 'acct')")
_OLDER = {f"abi{abi}": {"CORRAL_LANDLOCK_MAX_ABI": str(abi)} for abi in (2, 4, 6)}

# For each, the daemon's wrapper and variables. The name says which tier it must get.
HOSTS = {
    "root": ((), {}),
    "user": (UNPRIVILEGED, {}),
    **{name: ((), variables) for name, variables in _OLDER.items()},
    "no-notification": (NO_NOTIFICATION, _OLDER["abi6"]),
    "brokered": (NO_USER_NAMESPACES, {}),
    "brokered-root": ((), {"CORRAL_TIER": "brokered"}),
    **{f"brokered-{name}": (NO_USER_NAMESPACES, variables) for name, variables in _OLDER.items()},
    "brokered-container": (CONTAINER, _OLDER["abi6"]),
}


def python(source):
    # Without site-packages, Python starts in a third of the time.
    return f"{PYTHON} -S -c {shlex.quote(source)}"


def put(path, text=SECRET):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def replace(path, text=SECRET):
    """Save as editors and login tools do: a new file, renamed over the old."""
    put(path.with_name("draft"), text).rename(path)


def snapshot(*folders):
    """Differs if anything in the folders was added, removed or changed in any way."""
    found = {}
    for path in (p for folder in folders for p in (folder, *folder.rglob("*"))):
        status = path.lstat()
        found[path] = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_nlink)
    return found


def fails(session, cmd):
    return session.run(cmd)["exit_code"] not in (0, None, 127)


def is_denied(session, path):
    output = session.run(f"cat {path}")["output"]
    return "Permission denied" in output and SECRET not in output


def waiting(session, cmd):
    """Starts a command that holds back until the returned function is called for its output."""
    id = session.start("bash", "-c", f"echo up; read; ({cmd}) 2>&1; echo over", stdin=True)
    session.read_until(id, b"up")

    def go():
        session.call("process.write", process_id=id, data=b"\n")
        return session.read_until(id, b"over").decode()

    return go


@contextmanager
def folder_in(parent):
    with tempfile.TemporaryDirectory(prefix="corral-test-", dir=parent) as folder:
        yield Path(folder)


def on_hosts(*names):
    return pytest.mark.parametrize("host", names, indirect=True)


# These leave out the Landlock ABIs between the oldest and the kernel's own, to save time.
on_namespaces = on_hosts("root", "user", "abi2")
on_brokered = on_hosts("brokered", "brokered-abi2", "brokered-container")
on_main_hosts = on_hosts("root", "user", "abi2", "brokered", "brokered-abi2")


def script(path, body="echo ran", interpreter="/bin/sh"):
    put(path, f"#!{interpreter}\n{body}\n").chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def installation(prefix):
    put(prefix / "share/greeting", "ran\n")
    script(prefix / "bin/tool", 'cat "$(dirname "$(readlink -f "$0")")/../share/greeting"')
    return prefix / "bin"
