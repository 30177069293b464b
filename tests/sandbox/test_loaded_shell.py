"""When a keeper loads a shell and when it does not, and what a command can do to one that has."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from harness import is_alive, until
from sandbox.shells import BASH, Shells, installed, run
from sandbox.tools import fails, on_hosts, on_main_hosts, on_namespaces, python

on_both_tiers = on_hosts("root", "brokered")
LOCAL_BASH = "/usr/local/bin/bash"


@pytest.fixture
def shells(session, workspace):
    return Shells(session, workspace)


def build(target, source, *flags):
    subprocess.run(["cc", "-xc", "-", "-o", target, *flags], input=source.encode(), check=True)


@on_both_tiers
def test_a_sessions_first_command_does_not_wait_for_it(shells):
    assert not shells.start().forked


@on_both_tiers
def test_variables_that_change_the_loading(shells, workspace):
    source = '__attribute__((constructor)) void greet(void) { __builtin_puts("preloaded"); }'
    build(workspace / "greet.so", source, "-shared", "-fPIC")
    shells.load()
    assert shells.never_forks(env={"LD_PRELOAD": "./greet.so"}).stdout == b"preloaded\n"
    for name in ("LD_LIBRARY_PATH", "GLIBC_TUNABLES", "MALLOC_PERTURB_", "LOCPATH", "GCONV_PATH"):
        assert shells.never_forks(f"echo ${name}", env={name: "1"}).stdout == b"1\n"


@on_both_tiers
def test_scripts_of_every_length(shells):
    assert shells.compare(f"a={'a' * 60_000}; echo ${{#a}}").stdout == b"60000\n"
    assert shells.never_forks(f"a={'a' * 70_000}; echo ${{#a}}").stdout == b"70000\n"
    assert shells.compare("echo $#", *[""] * 4000).stdout == b"3999\n"
    assert shells.never_forks("echo $#", *[""] * 30_000).stdout == b"29999\n"


@on_both_tiers
def test_a_shell_in_the_workspace(shells, workspace):
    shell = shutil.copy(BASH, workspace)
    assert shells.never_forks("echo $0", shell=shell).stdout.decode() == f"{shell}\n"


@on_both_tiers
def test_a_link_that_a_command_redirects(shells, workspace):
    link = workspace / "sh"
    link.symlink_to(BASH)
    shells.load()
    link.unlink()
    link.symlink_to(installed("dash"))
    assert shells.never_forks("echo ${BASH_VERSION-dash}", shell=str(link)).stdout == b"dash\n"


@on_hosts("root")
def test_with_no_sandbox(unconfined, workspace):
    assert Shells(unconfined, workspace).never_forks("echo plain").stdout == b"plain\n"


@on_both_tiers
def test_the_shell_in_use_takes_the_place_of_another(shells):
    for shell in (BASH, installed("dash"), BASH):
        assert shells.compare("echo $0", shell=shell).stdout.decode() == f"{shell}\n"


@pytest.fixture(params=["namespaces", "brokered"])
def system(request, root, start_daemon):
    """A daemon that sees the test's own files as /usr/local/bin and as bash's first library."""
    (root / "bin").mkdir()
    shutil.copy(BASH, root / "bin")
    library = re.search(r"=> (/\S+)", subprocess.check_output(["ldd", BASH], text=True))[1]
    shutil.copy(library, root / "library")
    binds = ["--bind", root / "bin", "/usr/local/bin"]
    binds += ["--bind", root / "library", os.path.realpath(library)]
    wrapper = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000", *map(str, binds)]
    return start_daemon(wrapper, CORRAL_TIER=request.param)


def test_a_shell_that_is_upgraded(system, root):
    shells = Shells(system.session(), system.workspace)
    shells.load(LOCAL_BASH)
    Path(shutil.copy(installed("dash"), root / "bin")).rename(root / "bin/bash")
    script = "echo ${BASH_VERSION-new}"
    assert shells.start(script, shell=LOCAL_BASH).ran.stdout == b"new\n"
    assert shells.forked(script, shell=LOCAL_BASH).ran.stdout == b"new\n"


def test_a_library_that_changes(system, root):
    shells = Shells(system.session(), system.workspace)
    shells.load()
    (root / "library").chmod(0)
    ran = run(shells.session, BASH, "-c", "true")
    assert ran.exit_code == 127 and b"error while loading shared libraries" in ran.stderr


def test_a_shell_that_ignores_the_library(system, root):
    build(root / "bin/sh", 'int main(void) { __builtin_puts("static"); }', "-static")
    session = system.session()
    for _ in range(5):
        assert run(session, "/usr/local/bin/sh", "-c", "true") == (0, b"static\n", b"")


@pytest.mark.parametrize("act", ["pause()", "fork() || pause()"], ids=["hangs", "forks"])
def test_a_shell_that_lingers_as_it_is_tried(act, system, root):
    source = f"#include <unistd.h>\nint main(int n, char **v) {{ return n == 2 ? {act} : 5; }}"
    build(root / "bin/sh", source, "-static")
    session = system.session()
    for _ in range(5):
        assert run(session, "/usr/local/bin/sh", "-c", "true").exit_code == 5
    until(lambda: not system.descendants("corral-cell", "--version"))


def test_a_shell_that_commands_can_write(system, root):
    shells = Shells(system.session(cwd="/usr/local/bin"), root / "bin")
    assert shells.never_forks("echo plain", shell=LOCAL_BASH).stdout == b"plain\n"
    shells.load(BASH)


@on_main_hosts
def test_it_cannot_be_looked_into(shells):
    for look in ("cat /proc/$PPID/environ", ": </proc/$PPID/mem", "ls /proc/$PPID/root/"):
        assert shells.forked(look).ran.exit_code != 0, look
    assert fails(shells.session, "cat /proc/$PPID/maps")


# It says each way in that opens, for as long as nothing more is typed.
PROWLER = """
import ctypes, os, select, sys
libc = ctypes.CDLL(None, use_errno=True)
byte = ctypes.create_string_buffer(1)
here, nowhere = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), (ctypes.c_size_t * 2)(0, 1)
print("up", flush=True)
for line in sys.stdin:
    pid, opened = int(line), set()
    pidfd = libc.syscall(434, pid, 0)
    print("watching", pid, flush=True)
    while not select.select([0], [], [], 0)[0]:
        if libc.ptrace(0x4206, pid, 0, 0) == 0:
            opened.add("ptrace")
        if libc.process_vm_writev(pid, here, 1, nowhere, 1, 0) < 0 and ctypes.get_errno() == 14:
            opened.add("process_vm_writev")
        if "mem" not in opened and libc.open(b"/proc/%d/mem" % pid, os.O_RDWR) >= 0:
            opened.add("mem")
        if "pidfd_getfd" not in opened and libc.syscall(438, pidfd, 0, 0) >= 0:
            opened.add("pidfd_getfd")
        if opened:
            break
    print("opened", sorted(opened), "in", pid, flush=True)
    sys.stdin.readline()
"""


@on_main_hosts
def test_it_is_out_of_reach_while_it_loads(shells):
    session = shells.session
    prowler = session.start("/usr/bin/env", "sh", "-c", f"exec {python(PROWLER)}", stdin=True)
    session.read_until(prowler, b"up")
    for _ in range(12):
        keeper = shells.start().keeper
        session.call("process.write", process_id=prowler, data=b"%d\n" % keeper)
        session.read_until(prowler, b"watching %d\n" % keeper)
        shells.load()
        session.call("process.write", process_id=prowler, data=b"\n")
        assert b"opened [] in %d\n" % keeper in session.read_until(prowler, b"in %d\n" % keeper)
        session.start("cat", stdin=True)  # It takes that keeper, so that the next one is new.


@on_namespaces
def test_one_that_is_stopped_or_killed(shells, daemon):
    assert shells.forked("kill -STOP $PPID; exit 3").ran.exit_code == 3
    script = (
        "setsid sleep 64.5 & until [ $(</proc/$!/comm) = sleep ]; do :; done; kill -9 $PPID; wait"
    )
    shells.load()
    assert shells.start(script).ran.exit_code == 137
    assert not daemon.descendants("sleep", "64.5")
    assert shells.compare("echo next").stdout == b"next\n"


def preforked(daemon, act=lambda process: None):
    """Acts on the one child of a keeper that runs nothing: it has its parent's name and session.

    One that goes meanwhile, as those of the previous test's session do, is passed over.
    """

    def find():
        for each in daemon.descendants():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if each.exe().endswith("bash") and os.getsid(each.pid) == each.ppid():
                    act(each)
                    return each
        return None

    return until(find)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
@on_both_tiers
def test_a_signal_to_the_preforked_child_reaches_no_command(number, shells, daemon, workspace):
    shells.load()
    preforked(daemon, lambda child: child.send_signal(number))
    assert shells.start("echo once >>runs; echo done").ran == (0, b"done\n", b"")
    assert (workspace / "runs").read_text() == "once\n"


@on_both_tiers
def test_a_limit_on_the_preforked_child_reaches_no_command(shells, daemon):
    before = shells.forked("ulimit -f").ran
    preforked(daemon, lambda child: child.rlimit(psutil.RLIMIT_FSIZE, (512, 512)))
    assert shells.start("ulimit -f").ran == before


@on_both_tiers
def test_a_command_is_no_older_than_its_call(shells, daemon):
    shells.load()
    preforked(daemon)
    ticks = os.sysconf("SC_CLK_TCK")
    called = int(time.clock_gettime(time.CLOCK_BOOTTIME) * ticks) + 2
    until(lambda: time.clock_gettime(time.CLOCK_BOOTTIME) * ticks > called)
    assert int(shells.start("cut -d' ' -f22 /proc/$$/stat").ran.stdout) >= called


@pytest.mark.parametrize("commands_before", [0, 1, 2], ids=["new", "about to load", "loaded"])
@pytest.mark.parametrize("limit", ["fsize=0:0", "nofile=4:4", "as=1000000:1000000", "stack=65536"])
@on_hosts("root")
def test_one_that_is_altered(limit, commands_before, shells):
    look = "ulimit -a | grep -v processes"  # That one follows the machine's load.
    before = shells.start(look, through=["/usr/bin/env"]).ran
    for _ in range(commands_before):
        shells.start()
    shells.start(f"prlimit --pid $PPID --{limit}")
    assert [shells.start(look).ran for _ in range(3)] == [before] * 3


@on_main_hosts
def test_its_commands_trees_are_ended(shells, daemon):
    shells.load()
    id = shells.session.live(
        "setsid sleep 65.5 & (trap '' TERM; sleep 65.5) & (sleep 65.5 &); wait"
    )
    until(lambda: len(daemon.descendants("sleep", "65.5")) == 3)
    tree = daemon.descendants("sleep", "65.5")
    shells.session.call("process.kill", process_id=id)
    assert not any(map(is_alive, tree))


@on_both_tiers
def test_loading_leaves_no_denial_or_output(session):
    for _ in range(5):
        ran = session.run("exit 1")
        assert (ran["output"], ran["denials"]) == ("", [])
