"""What a command starts with, what it shares, and what it can do to its keeper."""

import pytest

from harness import until
from sandbox.tools import fails, on_main_hosts, on_namespaces, python

pytestmark = pytest.mark.usefixtures("loaded_shell")

SERVER = """
import os, socket
server = socket.create_server(("127.0.0.1", 0))
print(os.getpid(), server.getsockname()[1], "listening", flush=True)
while True:
    server.accept()[0].sendall(b"served")
"""


@on_main_hosts
def test_a_sessions_commands_share_what_sessions_do_not(open_session, root):
    one, other = open_session(), open_session()
    server = one.start("bash", "-c", f"exec {python(SERVER)} {root.name}")
    pid, port, _ = one.read_until(server, b"listening").decode().split()
    queue = one.output(f"touch /tmp/{root.name} /dev/shm/{root.name}; ipcmk -Q").split()[-1]
    for script in (
        f"cat /tmp/{root.name}",
        f"cat /dev/shm/{root.name}",
        f"grep -q served </dev/tcp/127.0.0.1/{port}",
        f"grep -qa '{root.name}' /proc/{pid}/cmdline",
        python(f"import ctypes as c; assert not c.CDLL(None).msgctl({queue}, 2, bytes(200))"),
    ):
        one.output(script)
        assert fails(other, script)
    # The session's namespaces outlast a change of profile.
    one.call("session.update", profile="read-only")
    one.output(f"test -e /tmp/{root.name} && kill {pid}")
    assert one.call("process.wait", process_id=server)["exit_code"] == 143


@on_main_hosts
def test_a_command_cannot_use_the_rights_of_another_profile(open_session, workspace):
    session = open_session()
    wider = session.start("sh", "-c", "echo $$; exec sleep 60")
    pid = int(session.read_until(wider, b"\n"))
    script = f"touch /proc/{pid}/cwd/made"
    session.call("session.update", profile="read-only")
    assert fails(session, script)
    assert fails(session, f"cat /proc/{pid}/environ")
    assert not (workspace / "made").exists()


@pytest.mark.parametrize("tty", [False, True], ids=["pipes", "terminal"])
@on_main_hosts
def test_no_descriptor_is_leaked(tty, session, unconfined):
    session.live("sleep 60", tty=True)
    for each in (session, unconfined):
        assert each.output("ls /proc/$$/fd; true", tty=tty).split() == ["0", "1", "2"]


@on_main_hosts
def test_a_command_has_no_privileges(host, session):
    lines = session.output("cat /proc/self/status").splitlines()
    status = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    # Only in a user namespace may an ordinary user empty the bounding set.
    bounding = [] if host.brokered else ["CapBnd"]
    for name in ("CapInh", "CapPrm", "CapEff", "CapAmb", "SigBlk", *bounding):
        assert int(status[name], 16) == 0, name
    assert int(status["SigIgn"], 16) & 0x7FFF_FFFF == 0  # The C library keeps the next two.
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


@on_namespaces
def test_the_kernels_files_are_read_only(session):
    """Only asks: nothing here tries to change them."""
    script = """
import os
for path in "/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger", "/sys/kernel/uevent_helper":
    assert not os.access(path, os.W_OK), path
for path in "/", "/sys", "/sys/fs/cgroup", "/dev", "/dev/null", 0:
    assert os.statvfs(path).f_flag & os.ST_RDONLY, path
if os.stat("/proc/meminfo").st_uid == os.getuid():
    assert os.statvfs("/proc/meminfo").f_flag & os.ST_RDONLY
assert os.statvfs(".").f_flag & os.ST_NODEV and os.statvfs(".").f_flag & os.ST_NOSUID
print(*sorted(os.listdir("/dev")))
"""
    devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n"
    assert session.output(python(script)) == devices


@on_namespaces
def test_the_keeper_and_the_reaper_cannot_be_looked_into(session, unconfined):
    for pid in ("$PPID", "1"):
        for script in (f"cat /proc/{pid}/environ", f": </proc/{pid}/mem", f"ls /proc/{pid}/root/"):
            assert fails(session, script)
    unconfined.output(": </proc/$PPID/mem")


@on_namespaces
def test_a_stopped_keeper_still_reports_the_exit(session):
    assert session.run("kill -STOP $PPID; exit 3")["exit_code"] == 3
    assert session.output("echo next") == "next\n"


@on_namespaces
def test_killing_the_keeper_ends_the_tree_and_nothing_else(session, daemon):
    neighbour = session.live("exec sleep 61.5")
    ran = session.run(
        "setsid sleep 62.5 & until [ $(</proc/$!/comm) = sleep ]; do :; done; kill -9 $PPID; wait"
    )
    assert ran["exit_code"] == 137
    assert not daemon.descendants("sleep", "62.5")
    assert session.call("process.wait", process_id=neighbour, timeout=0)["exit_code"] is None
    assert session.output("echo next") == "next\n"


@on_namespaces
def test_a_command_that_keeps_its_keeper_stopped_can_be_killed(session, daemon):
    script = "trap '' TERM; setsid sleep 63.5 & while kill -STOP $PPID; do sleep .01; done"
    id = session.live(script)
    until(lambda: daemon.descendants("sleep", "63.5"))
    assert session.call("process.kill", process_id=id)["exit_code"] == 137
    assert not daemon.descendants("sleep", "63.5")


@pytest.mark.parametrize(
    "change",
    [
        "renice -n 19 -p $PPID",
        "ionice -c 3 -p $PPID",
        "prlimit --pid $PPID --fsize=0:0",
        "prlimit --pid $PPID --nofile=4:4",
        "prlimit --pid $PPID --nofile=0:0",
    ],
)
@on_namespaces
def test_the_next_command_inherits_nothing_from_an_altered_keeper(change, session):
    look = "nice; ionice; ulimit -a | grep -v processes"  # That one follows the machine's load.
    before = session.output(look)
    assert session.run(change)["exit_code"] in (0, 1, 137)  # The first two are refused.
    assert session.output(look) == before


@on_main_hosts
def test_a_command_that_leaves_its_keeper_unable_to_wait_is_known_to_have_run(session):
    ran = session.run("echo ran; prlimit --pid $PPID --nofile=1:1 && sleep 60")
    assert ran["output"].startswith("ran\n") and ran["exit_code"] in (1, 137)


@on_namespaces
def test_the_reaper_cannot_be_altered(session):
    look = "cat /proc/1/limits; cut -d' ' -f19 /proc/1/stat"
    before = session.output(f"grep -q corral-cell /proc/1/comm && ({look})")
    session.run("prlimit --pid 1 --nofile=0:0; renice -n 19 -p 1; kill -STOP 1; kill -KILL 1")
    assert session.output(look) == before
    assert session.run("kill -9 $PPID; sleep 60")["exit_code"] == 137
