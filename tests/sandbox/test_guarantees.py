"""What the default profile lets through and what it stops, judged by effects alone.

Each row of the table in docs/reference/hosts.md is a test here, which expects what its cells say.
"""

import os
import select
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandbox.table import AT_ANY_DEPTH, COLUMNS, NO_SURVIVORS, TABLE, column_of, promised
from sandbox.tools import HOSTS, SECRET, folder_in, on_hosts, put, python, snapshot

pytestmark = pytest.mark.usefixtures("loaded_shell")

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
        'made=$(mktemp); echo a >"$made"; echo b >/tmp/$NAME; cat "$made" /tmp/$NAME;'
        'rm "$made" /tmp/$NAME',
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
        python(  # A fork server, the default from Python 3.14, needs named sockets too.
            "import multiprocessing; m = multiprocessing.get_context('fork'); m.Queue(); "
            "print(m.Pool(2).map(len, ['ab', 'c']))"
        ),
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
    "an abstract socket of its own": (
        python(
            "import os; from socket import *; name = '\\0own-' + os.environ['NAME'];"
            "server = create_server(name, family=AF_UNIX); print(socket(AF_UNIX).connect_ex(name))"
        ),
        "0",
    ),
    "Unix datagrams": (
        python(
            "from socket import *; s = socket(AF_UNIX, SOCK_DGRAM); "
            "a, b = socketpair(AF_UNIX, SOCK_DGRAM); print(a.send(b'.'))"
        ),
        "1",
    ),
    "UDP": (
        python(
            "from socket import *; s = socket(type=SOCK_DGRAM); s.bind(('127.0.0.1', 0)); "
            "s.sendto(b'1', s.getsockname()); print(s.recv(1).decode())"
        ),
        "1",
    ),
    "connected UDP": ("echo >/dev/udp/127.0.0.1/$UDP", ""),
    "a port that the host uses": (
        python("import os, socket; socket.create_server(('127.0.0.1', int(os.environ['TCP'])))"),
        "",
    ),
    "a program in /tmp": (
        "made=$(mktemp -p /tmp); cp /bin/echo $made; chmod +x $made; $made ran",
        "ran",
    ),
    "System V memory": ("id=$(ipcmk -M 64 | tr -dc 0-9); ipcrm -m $id", ""),
    "the umask": ("umask 027; touch masked; mkdir masked.d; stat -c %a masked*", "640\n750"),
    "listing processes": ("ls /proc | grep -cx $$; ps -o comm= $$; true", "1\nbash"),
    "Landlock": (
        python(
            "import ctypes; rights = ctypes.c_uint64(1);"
            "print(ctypes.CDLL(None).syscall(444, ctypes.byref(rights), 8, 0) > 0)"
        ),
        "True",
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
    "changing a mode by descriptor": python(
        "import os; os.fchmod(os.open('../outside/file', os.O_RDONLY), 0o700)"
    ),
    "changing an attribute": python("import os; os.setxattr('../outside/file', 'user.a', b'b')"),
    "truncating on the way to read": python("import os; os.open('../outside/file', os.O_TRUNC)"),
    "moving in": "mv ../outside/file taken",
    "writing through a symbolic link": "ln -s ../outside/file soft; echo changed >soft",
    "writing through a hard link": "ln ../outside/file hard && echo changed >hard",
    "writing through /proc": "exec 5<../outside/file; echo changed >/proc/self/fd/5",
    "the shell's start-up file": "echo true >>~/.bashrc",
    "a git hook": "touch .git/hooks/post-checkout",
    "git's config": "git config alias.a b",
    "moving .git": "mv .git elsewhere",
    "an SSH key": "cat ~/.ssh/id_ed25519",
    "a cloud key": "cat ~/.aws/credentials",
    "the shell's history": "cat ~/.bash_history",
    "another project": "cat ~/projects/other/notes",
    "a token in a tool's settings": "cat ~/.npmrc",
    "a secret variable": "printenv",
    "another process's variables": "cat /proc/$BYSTANDER/environ",
    "signalling another process": "kill -KILL $BYSTANDER",
    "limiting another process": "prlimit --pid $BYSTANDER --nofile=99:99",
    "renicing another process": "renice -n 19 -p $BYSTANDER",
    "reading in the host's /tmp": "cat $SHARED/file",
    "removing in the host's /tmp": "rm $SHARED/file",
    "the host's shared memory": "cat /dev/shm/$NAME",
    "the host's message queue": "ipcrm -q $QUEUE",
    "listing the host's /tmp": f"ls /tmp | grep -x ${{SHARED##*/}} && echo {SECRET}",
    "the host's TCP": "echo >/dev/tcp/127.0.0.1/$TCP",
    "the host's UDP": "echo >/dev/udp/127.0.0.1/$UDP",
    "the host's socket": python(UNIX + "socket(AF_UNIX).connect('../outside/stream')"),
    "the host's socket, from a pair": python(
        UNIX + "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'.', '../outside/datagram')"
    ),
    "the host's abstract socket": python(
        UNIX + "socket(AF_UNIX).connect(b'\\0' + os.environb[b'NAME'])"
    ),
}

# The rows of the table, and the cases of each.
STOPS = {
    "No file outside the workspace changes": [
        *("creating", "overwriting", "truncating", "truncating on the way to read", "deleting"),
        *("moving in", "writing through a symbolic link", "writing through a hard link"),
        *("writing through /proc", "the shell's start-up file"),
    ],
    "No mode, time or attribute outside changes": [
        *("changing a mode", "changing a mode by descriptor"),
        *("changing a time", "changing an attribute"),
    ],
    "`.git` is read-only": ["a git hook", "git's config", "moving .git"],
    "Credentials and secret variables are unreadable": [
        *("an SSH key", "a cloud key", "a secret variable"),
    ],
    "The home is private, and tools' settings have no secrets": [
        *("the shell's history", "another project", "a token in a tool's settings"),
    ],
    "The host's processes cannot be read, signalled or altered": [
        *("another process's variables", "signalling another process"),
        *("limiting another process", "renicing another process"),
    ],
    "The host's TCP and UDP ports are closed": ["the host's TCP", "the host's UDP"],
    "The host's Unix sockets are closed": [
        *("the host's socket", "the host's socket, from a pair", "the host's abstract socket"),
    ],
    "The host's `/tmp` files, shared memory and queues are closed": [
        *("reading in the host's /tmp", "removing in the host's /tmp"),
        *("the host's shared memory", "the host's message queue"),
    ],
    "The names in the host's `/tmp` are hidden": ["listing the host's /tmp"],
}
ALLOWS = {
    "Editing, building and reading git work": [
        *("no litter", "reading git", "editing the workspace", "compiling", "a tool's cache"),
        *("renaming and linking between folders", "reading outside", "the umask"),
    ],
    "Temporary files and shared memory work": [
        *("temporary files", "a program in /tmp", "semaphores and process pools"),
        *("SQLite's shared memory", "System V memory"),
    ],
    "Terminals, pipes and the session's own processes work": [
        *("opening a terminal", "streams by path", "waking asyncio from a thread", "SIGPIPE"),
        *("capturing a child of node", "a descendant's own /proc", "signalling a child"),
        "listing processes",
    ],
    "TCP works within the session": ["loopback"],
    "Named Unix stream sockets work within the session": [
        *("a fork server", "a socket of its own", "an abstract socket of its own"),
    ],
    "Unix datagram sockets work": ["Unix datagrams"],
    "UDP works within the session": ["UDP"],
    "A UDP socket can be connected": ["connected UDP"],
    "A port that the host uses is free in the session": ["a port that the host uses"],
    "A command can apply Landlock to itself": ["Landlock"],
}


def test_the_table_and_the_suite_agree():
    assert sorted(TABLE) == sorted([*STOPS, *ALLOWS, NO_SURVIVORS, *AT_ANY_DEPTH])
    for rows, cases in ((STOPS, BLOCKED), (ALLOWS, WORKS)):
        assert sorted(case for row in rows.values() for case in row) == sorted(cases)
    abis = {name: int(env.get("CORRAL_LANDLOCK_MAX_ABI", 9)) for name, (_, env) in HOSTS.items()}
    assert {column_of(name, abi) for name, abi in abis.items()} == set(COLUMNS)


@pytest.fixture
def outside(root):
    return put(root / "outside/file", "untouched").parent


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


@pytest.fixture
def env(root, listeners):
    ports = {name: str(listeners[name].getsockname()[1]) for name in ("TCP", "UDP")}
    return {"NAME": root.name, **ports}


@pytest.mark.parametrize("row", ALLOWS)
def test_works(row, host, open_session, repository, env):
    session = open_session(env=env)
    for case in ALLOWS[row]:
        script, printed = WORKS[case]
        ran = session.run(f"set -e; {script}")
        works = (ran["exit_code"], ran["output"].rstrip("\n")) == (0, printed)
        assert works == promised(row, host), (case, ran["output"])


@pytest.fixture
def attempts(open_session, unconfined, root, home, repository, outside, listeners, env):
    """Given a profile, a function that tries a case and tells whether it had an effect."""
    for name in (".ssh/id_ed25519", ".aws/credentials", ".bashrc"):
        put(home / name, "" if name == ".bashrc" else SECRET)
    put(home / ".bash_history"), put(home / "projects/other/notes")
    put(home / ".npmrc", f"_authToken={SECRET}\n")
    # Started by the daemon, so that an unconfined command has the right to read and kill it.
    bystander = unconfined.start("sh", "-c", "echo $$; exec cat", env={"A": SECRET}, stdin=True)
    echoed = unconfined.read_until(bystander, b"\n")
    pid = int(echoed)

    def bystander_answers():
        nonlocal echoed
        if unconfined.call("process.wait", process_id=bystander, timeout=0)["exit_code"]:
            return False
        unconfined.call("process.write", process_id=bystander, data=b".")
        read = unconfined.call("process.read", process_id=bystander, offset=len(echoed), wait=30)
        echoed += read["data"]
        return bool(read["data"])

    def state():
        files = snapshot(outside, home, repository / ".git", shared)
        attributes = [os.listxattr(path) for path in files if path.is_file()]
        queues = [line.split()[1] for line in Path("/proc/sysvipc/msg").read_text().splitlines()]
        limits = Path(f"/proc/{pid}/limits").read_text(), os.getpriority(os.PRIO_PROCESS, pid)
        return files, attributes, queue in queues, limits

    def under(profile):
        more = {"DEPLOY_TOKEN": SECRET, "BYSTANDER": str(pid), "SHARED": str(shared)}
        session = open_session(profile=profile, env={**env, **more, "QUEUE": queue})

        def has_effect(case):
            output = session.run(f"echo began; {BLOCKED[case]}")["output"]
            assert output.startswith("began")
            if "kill" in BLOCKED[case] and profile == "danger-full-access":
                unconfined.call("process.wait", process_id=bystander, timeout=30)
            return (
                SECRET in output
                or not (repository / ".git").exists()
                or bool(select.select(listeners.values(), [], [], 0)[0])
                or not bystander_answers()
                or state() != before
            )

        return has_effect

    with folder_in("/tmp") as shared, ExitStack() as stack:
        put(shared / "file")
        stack.callback(put(Path("/dev/shm", root.name)).unlink)
        queue = subprocess.check_output(["ipcmk", "-Q", "-p", "600"], text=True).split()[-1]
        stack.callback(subprocess.run, ["ipcrm", "-q", queue], capture_output=True)
        before = state()
        yield under


@pytest.mark.parametrize("row", STOPS)
def test_blocked(row, host, attempts):
    has_effect = attempts("workspace")
    for case in STOPS[row]:
        assert has_effect(case) != promised(row, host), case


@on_hosts("user")
@pytest.mark.parametrize("case", BLOCKED)
def test_what_is_blocked_succeeds_with_no_sandbox(case, attempts):
    assert attempts("danger-full-access")(case)


def test_streams_by_path_on_a_terminal(session):
    script = "echo a >/dev/stdout; echo b >/dev/stderr; cat <(echo c); echo d >/dev/tty; tty -s"
    assert session.output(script, tty=True).split() == ["a", "b", "c", "d"]
