"""How the tier is chosen, hosts that cannot confine, and a user who really is not root."""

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
from harness import NO_USER_NAMESPACES, UNPRIVILEGED, RpcError, until
from sandbox.tools import NO_NOTIFICATION, SECRET, on_hosts, put, under_filter


def with_broken(call, action):
    hurry = "from corral_daemon.base import limits; limits.SETUP_SECONDS = 1.5"
    return under_filter(f"({action}, {call!r})", hurry if action == "NOTIFY" else "")


ONLY_NAMESPACES = {"CORRAL_TIER": "namespaces"}
# Nobody answers a notification, so that call never returns.
CANNOT_CONFINE = {
    "no user namespaces": (NO_USER_NAMESPACES, ONLY_NAMESPACES, "user namespace.*corral doctor"),
    "neither those nor notification": (
        [*NO_USER_NAMESPACES, *NO_NOTIFICATION],
        {},
        "corral doctor.*a broker is needed.*seccomp",
    ),
    "neither those nor reading memory": (
        [*NO_USER_NAMESPACES, *with_broken("process_vm_readv", "ERRNO(errno.EPERM)")],
        {},
        "a broker is needed.*ptrace_scope",
    ),
    "no Landlock": (with_broken(444, "ERRNO(errno.ENOSYS)"), {}, "no Landlock.*5.19"),
    "old Landlock": ((), {"CORRAL_LANDLOCK_MAX_ABI": "1"}, "ABI 1.*5.19"),
    "a stuck cell": (with_broken("mount", "NOTIFY"), ONLY_NAMESPACES, "stuck.*mounts private"),
    "a stuck view": (
        with_broken(446, "NOTIFY"),
        ONLY_NAMESPACES,
        "stuck.*enforce the Landlock",
    ),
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


NO_USE_FOR_NAMESPACES = {
    # AppArmor lets it be created, and denies the capabilities that it should bring.
    "as on Ubuntu": (with_broken("mount", "ERRNO(errno.EACCES)"), "make the mounts private"),
    # The kernel then refuses a fresh /proc, which would uncover the file.
    "part of /proc is covered": (
        [*UNPRIVILEGED, "--ro-bind", "/dev/null", "/proc/version"],
        "mount a private proc",
    ),
}


@pytest.mark.parametrize("case", NO_USE_FOR_NAMESPACES)
def test_a_namespace_that_can_be_made_but_not_used(case, start_daemon, root):
    wrapper, reason = NO_USE_FOR_NAMESPACES[case]
    daemon = start_daemon(wrapper)
    assert reason in daemon.connect().call("daemon.status")["host"]["problem"]
    ran = daemon.session().run("touch inside ../outside")
    assert ran["sandbox"]["tier"] == "brokered"
    assert (daemon.workspace / "inside").exists() and not (root / "outside").exists()


@on_hosts("no-notification")
def test_without_notification_what_needs_it_is_refused(open_session, root):
    with pytest.raises(RpcError, match=r"unsupported_host.*one Unix socket.*notification"):
        open_session(profile={"network": {"unix_sockets": [f"{root}/socket"]}}).start("true")


def test_a_result_says_what_was_enforced(host, session):
    told = session.run("true")["sandbox"]
    assert told["tier"] == ("brokered" if host.brokered else "namespaces")
    assert told["landlock_abi"] == host.abi
    assert {"files", "network", "unix_sockets", "processes", "syscalls"} <= {*told["enforced"]}
    assert ("private_tmp" in told["enforced"]) != host.brokered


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
@pytest.mark.parametrize("tier", ["namespaces", "brokered"])
def test_another_user(tier, root, home, workspace):
    python = install_for_everyone(root / "lib")
    put(home / ".ssh/key")
    (workspace / ".git").mkdir()
    subprocess.run(["chown", "-R", f"{UID}:{UID}", root], check=True)
    path = root / "run/daemon.sock"
    env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "CORRAL_SOCKET": str(path)}
    theirs = {"env": env | {"PYTHONPATH": str(root / "lib"), "CORRAL_TIER": tier}, "cwd": workspace}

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
