"""`corral run --trace`."""

import json
import os
import socket

import psutil
import pytest

from sandbox.tools import SECRET, put, python, snapshot


def trace(corral, script, *flags):
    result = corral("run", "--trace", *flags, "--", "sh", "-c", f"({script}) 2>/dev/null; true")
    assert result.returncode == 0, result.stderr
    return result.stdout, [line.removeprefix("corral: ") for line in result.stderr.splitlines()]


def test_what_a_command_swallows_is_reported_and_stays_denied(corral, root, workspace):
    out, key = put(root / "out/old").parent, put(root / "home/.ssh/id")
    put(workspace / ".git/hooks/kept")
    before = snapshot(out, workspace)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(root / "socket"))
        server.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{root}/socket')"
        script = f"""cat {key}; chmod 600 {out}/old; mkdir {out}/new; touch .git/hooks/x
            {python(connect)}; curl -s http://unlisted.test:81/ >/dev/null; unshare -U true"""
        output, lines = trace(corral, script)
    assert {
        f"denied: read {key}; to allow it, add --read {key}",
        f"denied: write {out}/old; to allow it, add --write {out}/old",
        f"denied: write {out}/new; to allow it, add --write {out}",
        f"denied: write {workspace}/.git/hooks/x; no flag allows it",
        f"denied: connect {root}/socket; to allow it, add --unix-socket {root}/socket",
        "denied: connect unlisted.test:81; to allow it, add --allow-host unlisted.test:81",
        "denied: syscall unshare(arg0=0x10000000): new namespaces; no flag allows it",
    } <= set(lines)
    assert SECRET not in output
    assert snapshot(out, workspace) == before


def test_allowed_work_reports_nothing(corral, root, workspace):
    script = f"mkdir d; echo a >d/f; mv d/f {root}/out/g; cat {root}/out/g; rm $(mktemp)"
    (root / "out").mkdir()
    assert trace(corral, script, "--write", root / "out") == ("a\n", ["nothing was denied"])


def test_the_grant_covers_all_that_was_tried_on_a_path(corral, root):
    path = put(root / "out/file")
    assert trace(corral, f"echo >{path}; rm -f {path}")[1] == [
        f"denied: write {path}; to allow it, add --write {path.parent}"
    ]


def test_names_stay_text(corral, root):
    odd = root / os.fsdecode(b"a\x1b\xff")
    odd.mkdir()
    assert trace(corral, f"cd {root}/a*; echo >new")[1] == [
        rf"denied: write {root}/a\x1b\xff/new; to allow it, add --write $'{root}/a\x1b\xff'"
    ]


def test_a_trace_says_when_it_is_not_whole(daemon, root):
    script = f"i=0; while [ $i -lt 10050 ]; do true >{root}/$i; i=$((i + 1)); done"
    lines = trace(daemon.cli, script)[1]
    assert len(lines) == 10_000
    assert lines[-1] == "the trace is not whole: it holds at most 10,000 denials"


def denied(lines):
    return {line.removeprefix("denied: ").rpartition("; ")[0] for line in lines}


def test_every_way_into_a_denied_folder_is_reported(corral, root, workspace):
    ssh = root / "home/.ssh"
    for name in ("relative", "linked", "deep/er", "removed", "moved", "mode", "program"):
        put(ssh / name).chmod(0o700)
    (workspace / "file").symlink_to(ssh / "linked")
    (workspace / "folder").symlink_to(os.path.relpath(ssh / "deep", workspace))
    (workspace / "chain").symlink_to("folder")
    unix = "import socket; socket.socket(socket.AF_UNIX)"
    script = f"""cat file chain/.//er; cd; cat .ssh/relative; unlink .ssh/removed; mkdir .ssh/made
        echo >.ssh/new; ln -s x .ssh/link; {python(f"{unix}.bind('.ssh/bound')")}
        {python("import os; os.rename('.ssh/moved', '.ssh/to')")}; .ssh/program
        {python("import os; os.chmod('.ssh/mode', 0o777)")}
        {python(f"{unix}.connect('.ssh/s')")}"""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(ssh / "s"))
        server.listen()
        before = snapshot(ssh)
        output, lines = trace(corral, script)
    assert {
        *(f"read {ssh}/{name}" for name in ("relative", "linked", "deep/er", "program")),
        *(f"write {ssh}/{n}" for n in ("removed", "made", "new", "link", "bound", "moved", "mode")),
        f"connect {ssh}/s",
    } <= denied(lines)
    assert SECRET not in output
    assert snapshot(ssh) == before


@pytest.mark.parametrize(
    "look",
    ["stat {}", "test -e {}", "readlink -e {}", python("import os; os.open('{}', os.O_PATH)")],
)
def test_a_look_is_reported_exactly_if_it_is_denied(corral, root, look):
    key = put(root / "home/.ssh/id")
    output, lines = trace(corral, f"{look.format(key)} >/dev/null && echo seen")
    assert (f"read {key}" in denied(lines)) == (output == "")
    assert (output == "") == (
        json.loads(corral("policy", "show", "--json").stdout)["tier"] != "brokered"
    )


@pytest.mark.parametrize("send", ["sendto(b'x', to)", "sendmsg([b'x'], [], 0, to)"])
def test_datagrams_are_reported(corral, root, send):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(path := str(root / "log"))
        source = python(f"import socket; to = {path!r}; socket.socket(1, 2).{send}")
        assert denied(trace(corral, source)[1]) & {
            f"connect {path}",
            "syscall socket(arg0=0x1, arg1=0x2): Unix sockets that could reach the host's",
        }
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)
        corral("run", "--profile", "danger-full-access", "--", "sh", "-c", source)
        assert server.recv(1, socket.MSG_DONTWAIT) == b"x"


def test_udp_is_reported(corral):
    addresses = (each for card in psutil.net_if_addrs().values() for each in card)
    own = [a.address for a in addresses if a.family == socket.AF_INET and a.address[:4] != "127."]
    if not own:
        pytest.skip("this machine has only its loopback")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((own[0], 0))
        to = server.getsockname()
        source = python(f"import socket; socket.socket(2, 2).sendto(b'x', {to})")
        assert denied(trace(corral, source)[1]) == {f"connect {to[0]}:{to[1]}"}
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)
        corral("run", "--profile", "danger-full-access", "--", "sh", "-c", source)
        server.settimeout(5)
        assert server.recv(1) == b"x"


# Each gives its errno. None has an effect, even if it is let through.
REFUSED = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
def errno(call, *arguments):
    return ctypes.get_errno() if getattr(libc, call)(*map(ctypes.c_long, arguments)) < 0 else 0
for family in range(48):
    print([errno("socket", family, kind, each) for kind in (1, 2, 3, 5) for each in (0, 4, 9, 262)])
for request in (0x5412, 0x541C, 0x5441, 0x40086602, 0x8901, 0x5401, 1 << 32 | 0x5412):
    print(errno("ioctl", -1, request, 0))
print([errno("fcntl", -1, command, 9) for command in (10, 15, 1024)])
print(errno("setpriority", 7, 0, 0), errno("sendto", -1, 0, 0, 0x20000000, 8, 0))
print(errno("prctl", 4, 0), libc.prctl(3), errno("setsockopt", -1, 6, 30, 0, 0))
"""


def test_refusals_by_argument_are_reported_and_are_the_same(corral):
    output, lines = trace(corral, python(REFUSED))
    assert output == corral("run", "--", "sh", "-c", python(REFUSED)).stdout
    assert len(output.splitlines()) == 58
    families = "socket families other than Unix, IP, and netlink for routes and sockets"
    assert {
        "syscall ioctl(arg1=0x5412): terminal injection",
        f"syscall socket(arg0=0x28): {families}",
        f"syscall socket(arg0=0x10, arg2=0x9): {families}",
    } <= denied(lines)
    assert not [line for line in lines if "prctl" in line or "0x5401" in line]
