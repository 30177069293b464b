"""Hosts that cannot confine, and a user who really is not root."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

import corral
import corral_daemon
import corral_native
from harness import NO_USER_NAMESPACES, RpcError, until
from sandbox.tools import SECRET, put


def with_broken(call, action):
    """A wrapper for the daemon, under which the kernel answers `call` with a seccomp action."""
    source = f"""
import errno, runpy, sys
from pyseccomp import *
from corral_daemon.base import limits
limits.SETUP_SECONDS = 1.5
broken = SyscallFilter(ALLOW)
broken.add_rule({action}, {call!r})
broken.load()
del sys.argv[1:4]
runpy.run_module("corral_daemon", run_name="__main__")
"""
    return [sys.executable, "-c", source]


# Nobody answers a notification, so that call never returns.
CANNOT_CONFINE = {
    "no user namespaces": (NO_USER_NAMESPACES, {}, "user namespace.*sysctl"),
    "no Landlock": (with_broken(444, "ERRNO(errno.ENOSYS)"), {}, "no Landlock.*5.19"),
    "old Landlock": ((), {"CORRAL_LANDLOCK_MAX_ABI": "1"}, "ABI 1.*5.19"),
    "a stuck cell": (with_broken("mount", "NOTIFY"), {}, "stuck.*make the mounts private"),
    "a stuck view": (with_broken(446, "NOTIFY"), {}, "stuck.*enforce the Landlock ruleset"),
}


@pytest.mark.parametrize("case", CANNOT_CONFINE)
def test_a_host_that_cannot_confine_says_why_and_runs_nothing(case, start_daemon):
    wrapper, variables, reason = CANNOT_CONFINE[case]
    daemon = start_daemon(wrapper, **variables)
    assert not daemon.descendants()
    assert daemon.connect().call("daemon.status")["host"]["tier"] is None
    for profile in ("workspace", "read-only"):
        with pytest.raises(RpcError, match=f"unsupported_host.*{reason}"):
            daemon.session(profile=profile).start("touch", "made")
    assert not (daemon.workspace / "made").exists()
    ran = daemon.session(profile="danger-full-access").run("true")
    assert (ran["exit_code"], ran["sandbox"]["enforced"]) == (0, [])


UID = 54321
AS_STRANGER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
NEEDED = "_cffi_backend* attr attrs idna jsonschema_rs msgpack msgspec outcome psutil pyseccomp.py"
NEEDED += " sniffio sortedcontainers trio typing_extensions.py"
SCRIPT = """
id -u; echo written >file; cat file; t=$(mktemp); echo temporary >$t; cat $t; rm $t
echo streams >/dev/stdout; script -qec 'test -t 0' /dev/null </dev/null && echo terminal
exec 2>&-
cat ~/.ssh/key; touch ~/outside .git/config; chmod 700 ~/.ssh && echo opened; true
"""


def install_for_everyone(folder):
    """The checkout, and the Python that runs these tests, may be closed to other users."""
    packages = Path(msgpack.__file__).parents[1]
    sources = [package.__path__[0] for package in (corral, corral_daemon, corral_native)]
    sources += [path for pattern in NEEDED.split() for path in packages.glob(pattern)]
    folder.mkdir()
    subprocess.run(["cp", "-r", *sources, folder], check=True)
    name = f"python3.{sys.version_info.minor}"
    if system := shutil.which(name, path="/usr/bin"):
        return system
    shutil.copytree(sys.base_prefix, folder / "python", symlinks=True)
    return folder / "python/bin" / name


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user(root, home, workspace):
    python = install_for_everyone(root / "lib")
    put(home / ".ssh/key")
    (workspace / ".git").mkdir()
    subprocess.run(["chown", "-R", f"{UID}:{UID}", root], check=True)
    path = root / "run/daemon.sock"
    env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "CORRAL_SOCKET": str(path)}
    theirs = {"env": env | {"PYTHONPATH": str(root / "lib")}, "cwd": workspace}

    def run(command, profile, **options):
        argv = [*command, "-m", "corral", "run", "--profile", profile, "--", "bash", "-c", SCRIPT]
        return subprocess.run(argv, input="", capture_output=True, text=True, **options)

    def listens():
        with socket.socket(socket.AF_UNIX) as trial:
            return trial.connect_ex(str(path)) == 0

    with subprocess.Popen([*AS_STRANGER, python, "-m", "corral_daemon"], **theirs) as daemon:
        try:
            until(listens)
            # Root gets past the socket's mode, so it is the check of the uid that refuses.
            with socket.socket(socket.AF_UNIX) as raw:
                raw.settimeout(30)
                raw.connect(str(path))
                assert raw.recv(1) == b""
            refused = run([sys.executable], "workspace", env=env, cwd=workspace)
            assert refused.returncode == 125
            assert f"another user (uid {UID})" in refused.stderr
            assert not (workspace / "file").exists()

            ran = run([*AS_STRANGER, python], "workspace", **theirs)
            printed = [str(UID), "written", "temporary", "streams", "terminal"]
            assert ran.stdout.split() == printed, ran.stderr
            changed = [home / "outside", workspace / ".git/config"]
            assert not any(file.exists() for file in changed)

            ran = run([*AS_STRANGER, python], "danger-full-access", **theirs)
            assert f"{SECRET}opened" in ran.stdout
            assert all(file.exists() for file in changed)
        finally:
            daemon.terminate()
