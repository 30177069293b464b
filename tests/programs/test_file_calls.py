"""`session.files` does what Python's own calls would, where commands would do it."""

import asyncio
import errno
import io
import os
import random

import psutil
import pytest

import corral
from harness import UNPRIVILEGED, RpcError, is_alive, until


def test_each_operation(sdk, workspace):
    files = sdk.files
    files.write("a/b/text", "é\r\n")
    files.write(workspace / "a/b/text", b"\0\xff", append=True)
    assert files.read("a/b/text") == (workspace / "a/b/text").read_bytes() == b"\xc3\xa9\r\n\0\xff"
    assert files.read("a/b/text", offset=2, max_bytes=2) == b"\r\n"
    assert files.read("a/b/text", offset=99) == files.read("a/b/text", max_bytes=0) == b""
    files.write("a/b/text", "é")
    assert files.read_text("a/b/text") == "é"

    odd = os.fsdecode(b"odd\xff\n")
    files.write(f"a/{odd}", b"", mode=0o500)
    files.mkdir("a/c/d")
    files.mkdir("a/c/d")
    (workspace / "a/link").symlink_to("b/text")
    assert [(each.name, each.kind, each.mode, each.link) for each in files.list("a")] == [
        ("b", "directory", 0o755, None),
        ("c", "directory", 0o755, None),
        ("link", "symlink", 0o777, "b/text"),
        (odd, "file", 0o500, None),
    ]
    found = files.stat("a/link")
    assert (found.kind, found.size, found.mode) == ("file", 2, 0o644)
    assert found.modified == pytest.approx((workspace / "a/b/text").stat().st_mtime, abs=1e-3)
    assert files.stat("a/link", follow=False).kind == "symlink"

    files.write("a/link", "through")
    files.move("a/b/text", f"a/{odd}")
    assert files.read(f"a/{odd}") == b"through" and not files.exists("a/link")
    (workspace / "kept").mkdir()
    (workspace / "kept/file").touch()
    (workspace / "a/c/out").symlink_to(workspace / "kept")
    files.remove("a/b")
    files.remove("a", recursive=True)
    assert [path.name for path in workspace.rglob("*")] == ["kept", "file"]


def test_the_usual_exceptions(sdk, workspace):
    files = sdk.files
    files.write("folder/file", "kept")
    os.mkfifo(workspace / "fifo")
    (workspace / "loop").symlink_to("loop")
    for number, call in [
        (errno.ENOENT, lambda: files.read("missing")),
        (errno.ENOENT, lambda: files.stat("missing")),
        (errno.ENOENT, lambda: files.list("missing")),
        (errno.ENOENT, lambda: files.remove("missing")),
        (errno.ENOENT, lambda: files.remove("", recursive=True)),
        (errno.ENOENT, lambda: files.move("missing", "other")),
        (errno.EISDIR, lambda: files.read("folder")),
        (errno.EISDIR, lambda: files.write("folder", "")),
        (errno.EISDIR, lambda: files.write("new/", "")),
        (errno.EISDIR, lambda: files.write("folder/file/.", "")),
        (errno.ENOTDIR, lambda: files.remove("folder/file/")),
        (errno.ENOTDIR, lambda: files.move("folder/file", "new/")),
        (errno.EINVAL, lambda: files.remove("folder/.", recursive=True)),
        (errno.EINVAL, lambda: files.remove("folder/missing/../", recursive=True)),
        (errno.EINVAL, lambda: files.move("folder/.", "other")),
        (errno.ENOTDIR, lambda: files.list("folder/file")),
        (errno.ENOTDIR, lambda: files.write("folder/file/inner", "")),
        (errno.EEXIST, lambda: files.mkdir("folder/file")),
        (errno.EEXIST, lambda: files.mkdir("folder", exist_ok=False)),
        (errno.EEXIST, lambda: files.move("fifo", "folder/file", overwrite=False)),
        (errno.ENOTEMPTY, lambda: files.remove("folder")),
        (errno.EINVAL, lambda: files.read("fifo")),
        (errno.ELOOP, lambda: files.write("loop", "")),
        (errno.ENAMETOOLONG, lambda: files.read("x" * 5000)),
    ]:
        with pytest.raises(type(OSError(number, ""))) as caught:
            call()
        assert caught.value.errno == number
    assert files.read("folder/file") == b"kept" and not files.exists("loop")
    with pytest.raises(FileNotFoundError, match="file' -> 'missing/file'"):
        files.move("folder/file", "missing/file")
    (workspace / "folder/file").chmod(0)
    with pytest.raises(PermissionError, match="folder/file") as caught:
        files.read("folder/file")
    assert not isinstance(caught.value, corral.FileDenied)


def test_a_large_file_streams_both_ways(sdk, workspace):
    data = random.randbytes(1 << 20) * 33 + b"end"  # More than a frame holds.
    sdk.files.write("large", io.BytesIO(data), mode=0o400)
    assert (workspace / "large").read_bytes() == data == sdk.files.read("large")
    assert sdk.files.stat("large").mode == 0o400
    assert list(map(len, sdk.files.stream("large", offset=32 << 20))) == [1 << 20, 3]

    chunks = sdk.files.stream("large")
    next(chunks)
    sdk.files.write("other", (b"line\n" for _ in range(3)))
    sdk.files.move("other", "large")
    with pytest.raises(OSError, match="replaced"):
        next(chunks)


def test_a_file_that_changes_between_two_pieces_is_an_error(sdk):
    def pieces():
        yield bytes((16 << 20) + 1)
        sdk.files.remove("/tmp/large")
        yield b"end"

    with pytest.raises(OSError, match="changed while being written"):
        sdk.files.write("/tmp/large", pieces())
    chunks = sdk.files.stream("/tmp/large", chunk_size=2)
    next(chunks)
    sdk.files.write("/tmp/large", "")
    with pytest.raises(OSError, match="cut short"):
        next(chunks)


def test_a_move_between_mounts_fails_as_any_other(sdk, workspace):
    files = sdk.files
    for path in ("/tmp/folder/file", "folder/file"):
        files.write(path, path)
    for number, source, target, overwrite in [
        (errno.EISDIR, "/tmp/folder/file", "folder", True),
        (errno.ENOTDIR, "/tmp/folder", "folder/file", True),
        (errno.ENOTEMPTY, "/tmp/folder", "folder", True),
        (errno.EEXIST, "/tmp/folder/file", "folder/file", False),
        (errno.ENOENT, "/tmp/missing", "folder/file", True),
    ]:
        with pytest.raises(OSError, match=os.strerror(number)):
            files.move(source, target, overwrite=overwrite)
    assert [path.name for path in workspace.rglob("*")] == ["folder", "file"]
    assert files.read("folder/file") == b"folder/file"
    files.move("/tmp/folder/", "new/")
    assert files.read("new/file") == b"/tmp/folder/file"


def test_it_has_the_commands_tmp(sdk, workspace):
    tmp = sdk.exec("cd $TMPDIR; mkdir d; echo one >d/f; ln -s f d/link; pwd").output.strip()
    sdk.files.write(f"{tmp}/d/link", "two")
    assert sdk.exec("cat $TMPDIR/d/f").output == "two"
    sdk.files.move(f"{tmp}/d", "moved")
    assert (workspace / "moved/link").is_symlink() and not sdk.files.exists(f"{tmp}/d")
    assert sdk.files.read("moved/link") == b"two"
    assert b"Pid:" in sdk.files.read("/proc/self/status")


def test_many_at_once(daemon, settings):
    versions = [bytes([n]) * (300_000 + n) for n in range(30)]

    async def chunks():
        yield b"a"
        yield "b"

    async def main():
        async with corral.aio.connect(daemon.socket) as client:
            files = (await client.session(**settings)).files
            await asyncio.gather(*(files.write("new/same", data) for data in versions))
            [last] = set(await asyncio.gather(*(files.read("new/same") for _ in range(100))))
            assert last in versions
            await files.write("text", chunks())
            assert [chunk async for chunk in files.stream("text", chunk_size=1)] == [b"a", b"b"]

    asyncio.run(main())


def test_the_wire(session, workspace):
    assert session.call("file.write", path="f", data="abc", append=None) == {}
    for fields, data, eof in [({}, b"abc", True), ({"max_bytes": 3}, b"abc", True)]:
        read = session.call("file.read", path="f", offset=None, **fields)
        assert (read["data"], read["eof"]) == (data, eof)
    assert session.call("file.read", path="f", max_bytes=2)["eof"] is False
    for code, params in {"not_found": {"path": "g"}, "invalid_params": {"path": None}}.items():
        with pytest.raises(RpcError, match=code):
            session.call("file.read", **params)


def test_nil_means_absent_in_settings_too(open_session):
    features = {"view_image": None}
    session = open_session(profile=None, quiet=None, features=features, allowed_tools=[])
    session.call("session.update", profile="read-only")
    session.call("session.update", profile=None, linger=None)
    assert session.call("policy.show")["profile"] == "read-only"
    assert session.call("step.open", format=None)["tools"] == []
    session.call("session.update", allowed_tools=None)
    assert session.call("step.open")["tools"]
    assert session.call("process.run", argv=["true"], cwd=None, tty=None)["exit_code"] == 0


def test_a_killed_file_server_is_replaced(daemon, sdk):
    def is_server(process):
        try:
            return process.name() == "corral-files"
        except psutil.NoSuchProcess:
            return False

    before = set(daemon.descendants())
    sdk.files.write("f", "x")
    [server] = filter(is_server, set(daemon.descendants()) - before)
    server.kill()
    until(lambda: not is_alive(server))
    assert sdk.files.read("f") == b"x"


def test_a_full_disk_loses_nothing(start_daemon, workspace):
    daemon = start_daemon([*UNPRIVILEGED, "--size", str(1 << 20), "--tmpfs", str(workspace)])
    with corral.connect(daemon.socket) as client:
        files = client.session(workspace, env=daemon.env).files
        files.write("f", "kept")
        for append in (False, True):
            with pytest.raises(OSError, match="No space"):
                files.write("f", bytes(2 << 20), append=append)
            assert files.read("f") == b"kept"
        files.write("/tmp/large", b"x" * (2 << 20))
        with pytest.raises(OSError, match="No space"):
            files.move("/tmp/large", "f")
        assert [each.name for each in files.list()] == ["f"] and files.read("f") == b"kept"
