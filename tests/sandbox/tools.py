"""Small helpers for the sandbox tests."""

import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import PYTHON, UNPRIVILEGED

SECRET = "canary-7f3a"

# For each, the daemon's wrapper and variables.
HOSTS = {
    "root": ((), {}),
    "user": (UNPRIVILEGED, {}),
    **{f"abi{abi}": ((), {"CORRAL_LANDLOCK_MAX_ABI": str(abi)}) for abi in (2, 4, 6)},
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


# Leaves out the Landlock ABIs between the oldest and the kernel's own, to save time.
on_main_hosts = pytest.mark.parametrize(
    "host", [h for h in HOSTS if not h.endswith(("abi4", "abi6", "-root"))], indirect=True
)
