"""The broker serves every command of a view, so none may hold it up, kill it or mislead it."""

import json
import os
import socket

import psutil
import pytest

from harness import is_alive, until
from sandbox.tools import fails, on_brokered, on_hosts, python

# It needs the broker's loop, and one of its threads.
ORDINARY = "echo fine >file; cat file; " + python(
    "from socket import *; import os; os.openpty(); s = create_server(('127.0.0.1', 0));"
    "create_connection(s.getsockname())"
)
# It says so once a call has failed: the waiting ones then have all the threads that they can get.
IN_THREADS = """
import os, socket, threading, time
%s
failed = threading.Event()
def forever():
    while True:
        try:
            %s
        except OSError:
            failed.set()
            %s
for _ in range(%d):
    threading.Thread(target=forever).start()
failed.wait()
print("busy", flush=True)
"""
NUISANCES = {
    "FIFOs with no writer": ("os.mkfifo('fifo')", "open('fifo')", "return", 300),
    "a full backlog": (
        "server = socket.create_server('full', family=socket.AF_UNIX, backlog=0)",
        "socket.socket(socket.AF_UNIX).connect('full')",
        "return",
        300,
    ),
    "a flood of writes": ("", "open('flood', 'w').close(); os.mkdir('flood')", "pass", 4),
    "a flood of denials": ("", "open('../%f' % time.time(), 'w')", "pass", 4),
}


@on_brokered
@pytest.mark.parametrize("nuisance", NUISANCES)
def test_one_command_holds_up_no_other(nuisance, session):
    id = session.start("bash", "-c", f"exec {python(IN_THREADS % NUISANCES[nuisance])}")
    session.read_until(id, b"busy")
    assert session.output(ORDINARY) == "fine\n"
    assert session.call("process.kill", process_id=id)["exit_code"] == 143


@on_hosts("abi2")
def test_a_connect_that_waits_holds_up_no_other(session):
    test_one_command_holds_up_no_other("a full backlog", session)


@on_brokered
def test_a_call_that_waits_takes_signals(session):
    source = """
import os, signal, sys
os.mkfifo("fifo")
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])
signal.setitimer(signal.ITIMER_REAL, 0.05)
open("fifo")
"""
    assert session.run(python(source))["exit_code"] == 7


@on_brokered
def test_a_large_program_in_tmp_runs(session):
    script = "p=$(mktemp -p /tmp); cp /bin/echo $p; truncate -s 20M $p; chmod +x $p; $p a; $p b"
    assert session.output(script) == "a\nb\n"


@on_brokered
def test_a_new_file_has_the_umask_of_its_thread(session):
    source = """
import concurrent.futures, os
def make(name):
    return oct(os.fstat(os.open(name, os.O_CREAT, 0o666)).st_mode & 0o777)
with concurrent.futures.ThreadPoolExecutor(1) as other:
    for mask in 0o022, 0o077, 0o002:
        os.umask(mask)
        print(other.submit(make, str(mask)).result())
"""
    assert session.output(python(source)).split() == ["0o644", "0o600", "0o664"]


SIGNALS = """
import ctypes, fcntl, json, os, signal, socket
libc = ctypes.CDLL(None)
tkill, tgkill = (200, 234) if os.uname().machine == "x86_64" else (130, 131)
def checked(result):
    if result < 0:
        raise OSError
    return result
def by_pidfd(fd):  # Not every Python has these calls.
    checked(libc.syscall(424, fd, NUMBER, None, 0))
def by_input(pid):
    near, far = socket.socketpair()
    fcntl.fcntl(near, fcntl.F_SETOWN, pid)
    fcntl.fcntl(near, fcntl.F_SETSIG, NUMBER)
    fcntl.fcntl(near, fcntl.F_SETFL, os.O_ASYNC)
    far.send(b".")
    near.close()
WAYS = {
    "kill": lambda pid: os.kill(pid, NUMBER),
    "tkill": lambda pid: checked(libc.syscall(tkill, pid, NUMBER)),
    "tgkill": lambda pid: checked(libc.syscall(tgkill, pid, pid, NUMBER)),
    "sigqueue": lambda pid: checked(libc.sigqueue(pid, NUMBER, 0)),
    "pidfd": lambda pid: by_pidfd(checked(libc.syscall(434, pid, 0))),
    "/proc": lambda pid: by_pidfd(os.open(f"/proc/{pid}", os.O_RDONLY)),
    "input": by_input,
}
def accepted(way, pid):
    try:
        WAYS[way](pid)
    except OSError:
        return False
    return True
"""
at_every_abi = on_hosts("brokered", "brokered-abi2", "brokered-abi4", "brokered-abi6")


def signal_from(session, number, pids, more=""):
    """The ways that were not refused."""
    source = f"NUMBER = {number}{SIGNALS}{more}\n"
    source += f"print(json.dumps([w for w in WAYS for pid in {pids} if accepted(w, pid)]))"
    return json.loads(session.output(python(source)))


@at_every_abi
def test_signals_stay_within_the_session(session, open_session, unconfined):
    counter = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [40])
print(os.getpid(), flush=True)
sys.stdin.readline()
print(len(list(iter(lambda: signal.sigtimedwait([40], 0), None))), "came")
"""
    to_group = "WAYS['group'] = lambda pid: os.killpg(pid, NUMBER)"
    for owner, sender, expected in (
        (unconfined, session, 0),
        (open_session(), session, 0),
        (session, session, 8),
        (unconfined, unconfined, 8),
    ):
        id = owner.start("bash", "-c", f"exec {python(counter)}", stdin=True)
        signal_from(sender, 40, [int(owner.read_until(id, b"\n"))], to_group)
        owner.call("process.write", process_id=id, data=b"\n")
        assert int(owner.read_until(id, b"came").split()[1]) == expected


def with_its_helpers(session):
    """A command, and its keeper, view, broker, builder and reaper."""
    id = session.start("sh", "-c", "echo $$; read line", stdin=True)
    helpers = psutil.Process(int(session.read_until(id, b"\n"))).parents()[:5]
    assert {helper.name() for helper in helpers} == {"corral-cell"}
    return id, helpers


@at_every_abi
def test_the_cells_own_processes_are_out_of_reach(session):
    _, helpers = with_its_helpers(session)
    pids = [helper.pid for helper in helpers]
    for number in (9, 19, 32):
        assert signal_from(session, number, pids) == []
    for pid in pids:
        altering = f"renice -n 19 -p {pid} || prlimit --pid {pid} --nofile=4:4"
        assert fails(session, f"{altering} || cat /proc/{pid}/environ || true </proc/{pid}/mem")
    assert all(map(is_alive, helpers))


@at_every_abi
def test_a_command_on_a_terminal_cannot_join_its_keepers_group(session, unconfined):
    script = f"exec {python('import os; os.setpgid(0, os.getppid())')}"
    assert "PermissionError" in session.run(script, tty=True)["output"]
    unconfined.output(script, tty=True)
    assert "setpgid" not in session.output("set -m; true | true", tty=True)


@on_brokered
def test_the_broker_is_confined_and_its_commands_end_with_it(session):
    id, (_, _, broker, *_) = with_its_helpers(session)
    with open(f"/proc/{broker.pid}/status") as lines:
        status = dict(line.partition(":")[::2] for line in lines)
    assert [int(status[name], 16) for name in ("CapEff", "NoNewPrivs", "Seccomp")] == [0, 1, 2]
    broker.kill()
    assert session.call("process.wait", process_id=id)["exit_code"] == 137
    until(lambda: not is_alive(broker))
    assert session.output(ORDINARY) == "fine\n"


@on_brokered
def test_the_hosts_terminals_are_closed(session, unconfined):
    master, slave = os.openpty()
    with open(master), open(slave):
        script = f"true >>{os.ttyname(slave)}"
        assert "Permission denied" in session.run(script)["output"]
        unconfined.output(script)


@on_brokered
def test_listing_proc_after_a_file_in_it(session):
    source = "import os; open('/proc/self/status'); print(str(os.getpid()) in os.listdir('/proc'))"
    assert session.output(python(source)) == "True\n"


@on_brokered
def test_a_socket_is_tied_to_loopback_for_good(session):
    source = """
from socket import *
server = create_server(("0.0.0.0", 0))
print(server.getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16))
server.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b"")
"""
    output = session.run(python(source))["output"]
    assert "b'lo" in output and "PermissionError" in output


@on_brokered
def test_denials_are_exact_even_if_the_program_says_nothing(session, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        ran = session.run(f"exec 2>&-; : >../new; : >/dev/tcp/127.0.0.1/{port}; false")
    assert ran["output"] == ""
    assert {(denial["operation"], denial["target"]) for denial in ran["denials"]} == {
        ("write", f"{root}/new"),
        ("connect", f"127.0.0.1:{port}"),
    }


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a link to another user")
@on_hosts("brokered-root")
def test_another_users_link_in_a_sticky_folder_is_not_followed(session, root, workspace):
    (root / "public").mkdir()
    (root / "public").chmod(0o1777)
    link, file = root / "public/link", workspace / "file"
    link.symlink_to(file)
    session.output(f"echo own >{link}")
    os.lchown(link, 54321, 54321)
    assert fails(session, f"echo planted >{link}") and fails(session, f"chmod 777 {link}")
    assert file.read_text() == "own\n"


@on_hosts("user", "abi2", "brokered", "brokered-abi2", "brokered-container")
def test_a_socket_that_is_bound_to_no_name_can_be_reached(session):
    source = "from socket import *; s = socket(AF_UNIX); s.bind(''); s.listen();"
    session.output(python(source + "socket(AF_UNIX).connect(s.getsockname())"))
