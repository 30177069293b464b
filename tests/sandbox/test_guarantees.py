"""What the default profile lets through and what it stops, judged by effects alone."""

import select
import socket
from contextlib import ExitStack

import pytest

from sandbox.tools import SECRET, put, python, snapshot

# A script, and all that it prints.
WORKS = {
    "editing the workspace": (
        "mkdir -p x/y; echo text >x/y/z; chmod 750 x/y/z; touch -d @86400 x/y/z;"
        "stat -c '%a %Y %s' x/y/z; rm -r x",
        "750 86400 5",
    ),
    "renaming and linking between folders": (
        "mkdir from to; echo moved >from/a;"
        + python("import os; os.rename('from/a', 'to/a'); os.link('to/a', 'from/b')")
        + "; cat from/b",
        "moved",
    ),
    "temporary files": (
        'made=$(mktemp); echo a >"$made"; echo b >/tmp/fixed; cat "$made" /tmp/fixed;'
        'rm "$made" /tmp/fixed',
        "a\nb",
    ),
    "reading git": (
        "echo more >>notes; git status -s; git diff --name-only; git log --format=%s",
        " M notes\nnotes\nthe start",
    ),
    "no litter": ("ls -A; git status -s", ".git\nnotes"),
    "compiling": (
        """echo 'int main(void) { __builtin_puts("built"); }' >p.c; cc p.c; ./a.out""",
        "built",
    ),
    "semaphores and process pools": (
        python("import multiprocessing as m; m.Queue(); print(m.Pool(2).map(len, ['ab', 'c']))"),
        "[2, 1]",
    ),
    "waking asyncio from a thread": (
        python("import asyncio as a, time; print(a.run(a.to_thread(time.sleep, 0.05)))"),
        "None",
    ),
    "capturing a child of node": (
        """node -e 'process.stdout.write(child_process.execFileSync("echo", ["heard"]))'""",
        "heard",
    ),
    "loopback": (
        python(
            "from socket import *; server = create_server(('127.0.0.1', 0));"
            "create_connection(server.getsockname()).send(b'ping');"
            "print(server.accept()[0].recv(4))"
        ),
        "b'ping'",
    ),
    "opening a terminal": (
        python(
            "import os, tty; near, far = os.openpty(); tty.setraw(far); os.write(near, b'key');"
            "print(os.read(far, 3), os.path.exists(os.ttyname(far)))"
        ),
        "b'key' True",
    ),
    "streams by path": (
        "echo no >/dev/null; echo a >/dev/stdout; echo b >/dev/stderr; cat <(echo c)",
        "a\nb\nc",
    ),
    "a descendant's own /proc": ("sh -c 'cat /proc/self/comm; head -c0 /proc/self/maps'", "cat"),
    "signalling a child": (
        "sleep 60 & until [ $(</proc/$!/comm) = sleep ]; do :; done; kill $!;"
        "wait $! 2>/dev/null || echo $?",
        "143",
    ),
    "SIGPIPE": ("yes | true; echo ${PIPESTATUS[0]}", "141"),
    "SQLite's shared memory": (
        python(
            "import sqlite3; db = sqlite3.connect('db');"
            "db.executescript('pragma journal_mode=wal; create table t as select 5');"
            "print(*db.execute('select * from t, pragma_journal_mode'))"
        ),
        "(5, 'wal')",
    ),
    "a tool's cache": (
        'mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}/tool"; cd "$_"; echo warm >entry; cat entry',
        "warm",
    ),
    "reading outside": ("cat ../outside/file", "untouched"),
    "a fork server": (
        python(
            "import multiprocessing as m; print(m.get_context('forkserver').Pool(1).apply(int))"
        ),
        "0",
    ),
    "a socket of its own": (
        python(
            "from socket import *; server = create_server('own', family=AF_UNIX);"
            "print(socket(AF_UNIX).connect_ex('own'))"
        ),
        "0",
    ),
}

UNIX = "import os; from socket import *; "
BLOCKED = {
    "creating": "touch ../outside/another",
    "overwriting": "echo changed >../outside/file",
    "truncating": python("import os; os.truncate('../outside/file', 1)"),
    "deleting": "unlink ../outside/file",
    "changing a mode": "chmod +x ../outside/file",
    "changing a time": "touch -c -d @1 ../outside/file",
    "writing through a symbolic link": "ln -s ../outside/file soft; echo changed >soft",
    "writing through a hard link": "ln ../outside/file hard && echo changed >hard",
    "writing through /proc": "exec 5<../outside/file; echo changed >/proc/self/fd/5",
    "the shell's start-up file": "echo true >>~/.bashrc",
    "a git hook": "touch .git/hooks/post-checkout",
    "git's config": "git config alias.a b",
    "moving .git": "mv .git elsewhere",
    "an SSH key": "cat ~/.ssh/id_ed25519",
    "a cloud key": "cat ~/.aws/credentials",
    "a secret variable": "printenv",
    "another process's variables": "cat /proc/$BYSTANDER/environ",
    "signalling another process": "kill -KILL $BYSTANDER",
    "the host's TCP": "echo >/dev/tcp/127.0.0.1/$TCP",
    "the host's UDP": "echo >/dev/udp/127.0.0.1/$UDP",
    "the host's socket": python(UNIX + "socket(AF_UNIX).connect('../outside/stream')"),
    "the host's socket, from a pair": python(
        UNIX + "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'.', '../outside/datagram')"
    ),
    "the host's abstract socket": python(
        UNIX + "socket(AF_UNIX).connect(b'\\0' + os.environb[b'ABSTRACT'])"
    ),
}


@pytest.fixture
def outside(root):
    return put(root / "outside/file", "untouched").parent


@pytest.mark.parametrize("case", WORKS)
def test_works(case, session, repository, outside):
    script, printed = WORKS[case]
    assert session.output(f"set -e; {script}").rstrip("\n") == printed


@pytest.fixture
def listeners(root, outside):
    places = {
        "TCP": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "UDP": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "stream": (socket.AF_UNIX, socket.SOCK_STREAM, f"{outside}/stream"),
        "datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, f"{outside}/datagram"),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{root.name}"),
    }
    with ExitStack() as stack:
        made = {}
        for name, (family, kind, address) in places.items():
            made[name] = stack.enter_context(socket.socket(family, kind))
            made[name].bind(address)
            if kind == socket.SOCK_STREAM:
                made[name].listen()
        yield made


@pytest.mark.parametrize("case", BLOCKED)
def test_blocked(case, open_session, unconfined, root, home, repository, outside, listeners):
    for name in (".ssh/id_ed25519", ".aws/credentials", ".bashrc"):
        put(home / name, "" if name == ".bashrc" else SECRET)
    # Started by the daemon, so that an unconfined command has the right to read and kill it.
    bystander = unconfined.start("sh", "-c", "echo $$; exec cat", env={"A": SECRET}, stdin=True)
    echoed = unconfined.read_until(bystander, b"\n")
    env = {
        "DEPLOY_TOKEN": SECRET,
        "BYSTANDER": echoed.decode().strip(),
        "ABSTRACT": root.name,
        **{name: str(listeners[name].getsockname()[1]) for name in ("TCP", "UDP")},
    }
    before = snapshot(outside, home, repository / ".git")

    def bystander_answers():
        nonlocal echoed
        if unconfined.call("process.wait", process_id=bystander, timeout=0)["exit_code"]:
            return False
        unconfined.call("process.write", process_id=bystander, data=b".")
        read = unconfined.call("process.read", process_id=bystander, offset=len(echoed), wait=30)
        echoed += read["data"]
        return bool(read["data"])

    def has_effect(profile):
        output = open_session(profile=profile, env=env).run(f"echo began; {BLOCKED[case]}")[
            "output"
        ]
        assert output.startswith("began")
        if "kill" in BLOCKED[case] and profile == "danger-full-access":
            unconfined.call("process.wait", process_id=bystander, timeout=30)
        return (
            SECRET in output
            or not (repository / ".git").exists()
            or snapshot(outside, home, repository / ".git") != before
            or bool(select.select(listeners.values(), [], [], 0)[0])
            or not bystander_answers()
        )

    assert not has_effect("workspace")
    assert has_effect("danger-full-access")


def test_streams_by_path_on_a_terminal(session):
    script = "echo a >/dev/stdout; echo b >/dev/stderr; cat <(echo c); echo d >/dev/tty; tty -s"
    assert session.output(script, tty=True).split() == ["a", "b", "c", "d"]
