"""Each limit, on both tiers, with no cgroup."""

import time

import pytest

import corral
from harness import RpcError, until
from resources.tools import MIB, audited, holding, met, spinning
from sandbox.tools import HOSTS, put, python


@pytest.fixture(params=["user", "brokered"])
def daemon(request, shared_daemons):
    wrapper, variables = HOSTS[request.param]
    return shared_daemons(wrapper, **variables)


def test_a_command_that_takes_too_much_memory_is_the_only_one_stopped(limited, session, daemon):
    assert session.run(holding(100, 0))["limit"] is None
    small = limited(memory="64MiB")
    bystander = small.live("sleep 600")
    result = small.exec(f"trap '' TERM; setsid {holding(100)}; echo went on")
    ran = result["exec"]
    assert (ran["exit_code"], ran["output"], ran["process_id"]) == (137, "", None)
    assert (met(ran), ran["limit"]["value"]) == ("memory", 64 * MIB)
    assert ran["peak_memory"] > 64 * MIB
    assert "Limit reached: the command was stopped for using more than 64MiB" in result["output"]
    for type in ("exit", "outcome"):
        record = audited(daemon, small, type)
        assert all(record[key] == ran[key] for key in ("limit", "cpu_time", "peak_memory"))
    assert small.call("process.wait", process_id=bystander, timeout=0)["exit_code"] is None
    assert small.run("true")["limit"] is None


def test_memory_is_that_of_the_whole_tree(limited):
    ran = limited(memory="64MiB").run(f"for i in 1 2 3; do {holding(25)} & done; wait")
    assert met(ran) == "memory" and ran["peak_memory"] > 64 * MIB


def test_reserved_space_mapped_files_and_pages_shared_by_a_fork_do_not_add_up(limited):
    source = """import mmap, os, time
reserved = mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE | 0x4000, 0)
with open('file', 'wb+') as file:
    file.truncate(80 << 20)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
mapped[::4096]
shared = b'a' * (30 << 20)
parent = os.fork() and os.fork()
time.sleep(0.4)
parent and (os.wait(), os.wait())"""
    ran = limited(memory="64MiB").run(python(source))
    assert (ran["exit_code"], ran["limit"]) == (0, None)


def test_what_is_left_in_the_background_is_limited_too(limited, daemon):
    session = limited(memory="64MiB")
    ran = session.run(f"(until [ -e go ]; do sleep 0.02; done; {holding(100)}) &")
    assert (ran["exit_code"], ran["limit"]) == (0, None)
    session.output("touch go")
    assert met(audited(daemon, session, "limit")) == "memory"
    assert "Limit reached" in session.write(ran["process_id"])["output"]


@pytest.mark.parametrize(
    "cmd",
    [
        "for i in $(seq 30); do setsid sleep 20.5 & done; wait",
        python(
            "import _thread, time\n"
            "for i in range(30): _thread.start_new_thread(time.sleep, (20,))\n"
            "time.sleep(20)"
        ),
    ],
    ids=["processes", "threads"],
)
def test_too_many_tasks(limited, daemon, cmd):
    session = limited(processes=10)
    assert session.run("for i in $(seq 9); do sleep 0.2 & done; wait")["limit"] is None
    ran = session.run(cmd)
    assert (ran["exit_code"], met(ran)) == (137, "processes")
    assert not daemon.descendants("sleep", "20.5")


def test_the_kernel_bounds_a_fork_bomb_that_outruns_the_watchdog(session):
    most = int(session.output("ulimit -Hu"))
    shown = {entry["key"]: entry["value"] for entry in session.call("policy.show")["limits"]}
    assert 2 * int(shown["limits.processes"]) <= most < 4 * int(shown["limits.processes"])


def test_cpu_time_adds_up_over_a_tree_but_not_over_commands(limited):
    session = limited(cpu_seconds=1)
    first = session.run(spinning(0.5))
    assert first["limit"] is None and 0.5 <= first["cpu_time"] < 1
    ran = session.run(f"for i in $(seq 20); do {spinning(0.3)}; echo $i; done")
    assert (ran["exit_code"], met(ran)) == (137, "cpu_seconds")
    assert ran["cpu_time"] >= 1 and "2" in ran["output"]


def filling(path, mib=16):
    return f"for i in $(seq {mib}); do head -c 1M /dev/zero >>{path} || exit; done; sleep 20"


@pytest.mark.parametrize("folder", ["$TMPDIR", "/tmp", "/dev/shm"])
def test_temporary_files(limited, folder):
    session = limited(tmp="4MiB")
    path = f"{folder}/corral-test-{session.id}"
    bystander = session.live("sleep 600")
    session.output(f"head -c 8M /dev/zero >in-the-workspace; head -c 2M /dev/zero >{path}")
    ran = session.run(filling(path))
    assert ran["exit_code"] != 0 and (met(ran), ran["limit"]["value"]) == ("tmp", 4 * MIB)
    assert session.run(f"sleep 0.1; rm {path}")["exit_code"] == 0
    assert session.call("process.wait", process_id=bystander, timeout=0)["exit_code"] is None
    assert session.run("false")["limit"] is None


MAPPING = """
import mmap, os, sys, time
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 64 << 20)
memory = mmap.mmap(file, 0)
for at in range(0, 64 << 20, 1 << 20):
    memory[at : at + (1 << 20)] = bytes(1 << 20)
    time.sleep(0.02)
"""


@pytest.mark.parametrize("daemon", ["brokered"], indirect=True)
@pytest.mark.parametrize("folder", ["$TMPDIR", "/dev/shm"])
@pytest.mark.parametrize("grow", ["fallocate -l 8M", python(MAPPING)], ids=["fallocate", "mmap"])
def test_temporary_files_that_grow_with_no_write(limited, folder, grow):
    session = limited(tmp="4MiB")
    path = f"{folder}/corral-test-{session.id}"
    bystander = session.live("fallocate -l 8M in-the-workspace; sleep 600")
    session.output(f"fallocate -l 1M {path}; sleep 0.1")
    assert met(session.run(f"{grow} {path}; sleep 3")) == "tmp"
    assert session.run(f"sleep 0.1; rm {path}")["exit_code"] == 0
    assert session.call("process.wait", process_id=bystander, timeout=0)["exit_code"] is None


def test_temporary_files_with_no_name(limited):
    session = limited(tmp="4MiB")
    write = "dd if=/dev/zero of=$TMPDIR/x bs=1M count=16"
    # Where the kernel refuses the write, the file is gone by the exit and only the error is left.
    cmd = f"exec 3>$TMPDIR/x; {write} || failed=1; rm $TMPDIR/x; [ -z $failed ] && sleep 20"
    assert met(session.run(cmd)) == "tmp"


def test_an_update_changes_the_limits(limited):
    session = limited(tmp="2MiB", memory="32MiB")
    session.call("session.update", profile={"limits": {"tmp": "16MiB"}})
    session.output(f"head -c 8M /dev/zero >$TMPDIR/x && {holding(50, 0.1)}")
    if session.run("true")["sandbox"]["tier"] == "namespaces":
        with pytest.raises(RpcError, match="already hold"):
            session.call("session.update", profile={"limits": {"tmp": "2MiB"}})
    session.output("rm $TMPDIR/x")
    session.call("session.update", profile={"limits": {"tmp": "2MiB"}})
    assert met(session.run(filling("$TMPDIR/x"))) == "tmp"


def test_programs_and_people_are_told(daemon, workspace, root):
    profile = put(root / "small.toml", 'limits.memory = "64MiB"')
    with (
        corral.connect(daemon.socket, start=False) as client,
        client.session(cwd=workspace, profile=str(profile)) as session,
    ):
        brief = session.exec("true")
        assert brief.limit is None and 0 < brief.peak_memory < 32 * MIB and brief.cpu_time < 1
        assert session.exec(holding(100)).limit.name == "memory"
        ended = session.start(["sh", "-c", holding(100)]).wait()
        assert (ended.exit_code, ended.limit.value) == (137, 64 * MIB) and ended.cpu_time > 0
    ran = daemon.cli("run", "--profile", profile, "--", "sh", "-c", holding(100))
    assert ran.returncode == 137 and "64MiB of memory (limits.memory)" in ran.stderr


def test_a_program_with_a_huge_address_space_runs_under_a_small_limit(limited, workspace):
    put(workspace / "main.c", "int main(void) { return 0; }")
    build = "cc -fsanitize=address main.c && ASAN_OPTIONS=detect_leaks=0 setarch -R ./a.out"
    limited(memory="256MiB").output(build)


def test_a_crowd_of_sleepers_does_not_hide_a_runaway(open_session, limited):
    for session in [open_session() for _ in range(3)]:
        for _ in range(50):
            session.start("sleep", "600")
    assert met(limited(memory="64MiB").run(f"sleep 0.1; {holding(100, 1.5)}")) == "memory"


def test_the_watchdog_sleeps_once_nothing_runs(start_daemon):
    daemon = start_daemon()
    daemon.session().output("sleep 0.3")

    def still():
        before = daemon.process.num_ctx_switches()
        time.sleep(0.6)
        return daemon.process.num_ctx_switches() == before

    until(still, 5)
