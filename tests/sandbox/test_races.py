"""What a brokered call names is swapped, as fast as can be, between a free file and a closed one.

Each command goes on until it has been both allowed and refused many times, so the race was live.
"""

import ctypes
import select
import socket
import threading
from contextlib import contextmanager

import pytest

from sandbox.tools import on_hosts, put, python, snapshot

on_brokered = on_hosts("brokered", "brokered-abi2")

PRELUDE = r"""
import ctypes, mmap, os, socket, threading, time
libc = ctypes.CDLL(None)

def flipping(one, other):
    "Memory that another process keeps changing."
    memory = mmap.mmap(-1, 4096)
    parent = os.getpid()
    if not os.fork():
        while os.getppid() == parent:
            for text in (one + b"\0", other + b"\0") * 500:
                memory[: len(text)] = text
        os._exit(0)
    return (ctypes.c_char * 4096).from_buffer(memory)

def race(call):
    outcomes, deadline = [0, 0], time.monotonic() + 20
    while min(outcomes) < 60 and time.monotonic() < deadline:
        outcomes[call() < 0] += 1
    print(min(outcomes) >= 60 or outcomes)

def using(path, flags):
    if (fd := libc.open(path, flags, 0o600)) >= 0:
        if flags & os.O_WRONLY:
            os.write(fd, b".")
        elif os.path.isfile(fd) and b"canary" in (text := os.read(fd, 100)):
            print(text)
        os.close(fd)
    return fd

def linking(path):
    libc.unlink(b"linked")
    return libc.link(path, b"linked") or using(b"linked", os.O_WRONLY)

def removing(path):
    using(b"a/file", os.O_WRONLY | os.O_CREAT)
    return libc.unlink(path)

def connecting(address):
    with socket.socket(socket.AF_UNIX) as sock:
        return libc.connect(sock.fileno(), address, 110)
"""
CALLS = {
    "read": "using(path, os.O_RDONLY)",
    "write": "using(path, os.O_WRONLY | os.O_TRUNC)",
    "chmod": "libc.chmod(path, 0o700)",
    "times": "libc.utimes(path, None)",
    "truncate": "libc.truncate(path, 1)",
    "link": "linking(path)",
    "unlink": "removing(path)",
}


@pytest.fixture
def closed(workspace, home):
    """A folder whose `file` may be neither read nor changed. `a/file` in the workspace may."""
    put(workspace / "a/file", "free")
    return put(home / ".ssh/file").parent


def run_race(session, source):
    assert session.output(python(PRELUDE + source)) == "True\n", source


@on_brokered
def test_a_path_swapped_in_memory(session, unconfined, closed):
    before = snapshot(closed)
    start = "path = flipping(b'a/file', b'../home/.ssh/file')\n"
    for name, call in CALLS.items():
        run_race(session, f"{start}race(lambda: {call})")
        assert snapshot(closed) == before, name
    control = f"{start}while os.path.exists('../home/.ssh/file'): {CALLS['unlink']}"
    unconfined.output(python(PRELUDE + control))
    assert not (closed / "file").exists()


@contextmanager
def swapping(one, other):
    """The host does it, as the broker would take a command's own renames one at a time."""
    over, exchange = threading.Event(), ctypes.CDLL(None).renameat2

    def swap():
        while not over.is_set():
            for _ in range(2):
                exchange(-100, bytes(one), -100, bytes(other), 2)

    (thread := threading.Thread(target=swap)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@on_brokered
@pytest.mark.parametrize("part", ["a", "a/file"])
def test_a_link_swapped_on_the_disk(part, session, workspace, closed):
    (workspace / "link").symlink_to(closed if part == "a" else closed / "file")
    before = snapshot(closed)
    with swapping(workspace / part, workspace / "link"):
        for name in ("read", "write", "chmod", "times", "truncate"):
            run_race(session, f"path = b'a/file'; race(lambda: {CALLS[name]})")
    assert snapshot(closed) == before


@on_brokered
def test_a_descriptor_swapped(session, root):
    outside = put(root / "outside/file").parent
    before = snapshot(outside)
    source = """
both = os.open("file", os.O_WRONLY | os.O_CREAT), os.open("../outside/file", os.O_RDONLY)
fd = os.dup(both[0])
def swap():
    while True:
        for each in both:
            libc.dup2(each, fd)
threading.Thread(target=swap, daemon=True).start()
race(lambda: libc.fchmod(fd, 0o700) | libc.futimens(fd, None))
"""
    run_race(session, source)
    assert snapshot(outside) == before


@on_hosts("abi2", "brokered", "brokered-abi2", "brokered-container")
@pytest.mark.parametrize(
    "address",
    [r"flipping(b'\1\0own', b'\1\0../hosts')", r"b'\1\0one'.ljust(110, b'\0')"],
    ids=["in memory", "on the disk"],
)
def test_a_socket_swapped(address, session, root, workspace):
    source = f"""
address = {address}
server = socket.create_server("own", family=socket.AF_UNIX, backlog=4096)
def serve():
    while True:
        server.accept()[0].close()
threading.Thread(target=serve, daemon=True).start()
race(lambda: connecting(address))
"""
    (workspace / "one").symlink_to("own")
    (workspace / "other").symlink_to("../hosts")
    with (
        socket.create_server(f"{root}/hosts", family=socket.AF_UNIX) as hosts,
        swapping(workspace / "one", workspace / "other"),
    ):
        run_race(session, source)
        assert not select.select([hosts], [], [], 0)[0]
