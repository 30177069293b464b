"""What every executor promises about the files that the file tools read and change."""

import errno
import os
import stat

import msgspec
import pytest
import trio

from corral_daemon.executor.files import CHANGED, Change, Write, WriteError
from patch.helpers import contents, fill, state


@pytest.fixture
async def files(executor):
    async with executor.files(await executor.resolve("workspace")) as files:
        yield files


async def change(files, source, target, new=b"", **fields):
    """Of a file as it is now."""
    old = await files.read(str(source), 1 << 20)
    status = await files.status(str(source))
    return Change(str(source), str(target) if target else None, status, old, new, **fields)


async def one_of_each(files, workspace):
    fill(workspace, {"edited": "old", "deleted": "old", "moved": "old"})
    return [
        await change(files, workspace / "edited", workspace / "edited", b"longer"),
        await change(files, workspace / "deleted", None),
        await change(files, workspace / "moved", workspace / "a/b", folders=(f"{workspace}/a",)),
        Change(None, f"{workspace}/added", new=b"new"),
    ]


async def test_a_status_describes_the_path_itself(files, workspace):
    fill(workspace, {"file": "12345"})
    (workspace / "link").symlink_to("file")
    file, link = await files.status(f"{workspace}/file"), await files.status(f"{workspace}/link")
    assert stat.S_ISREG(file.mode) and (file.size, file.link) == (5, None)
    assert link.link == "file" and (await files.status(str(workspace))).is_folder
    assert await files.status(f"{workspace}/file") == file
    fill(workspace, {"file": "123456"})
    assert await files.status(f"{workspace}/file") != file
    with pytest.raises(FileNotFoundError):
        await files.status(f"{workspace}/missing")


async def test_a_read_is_bounded_and_of_regular_files_only(files, workspace):
    fill(workspace, {"file": b"\0\xff345"})
    (workspace / "link").symlink_to("file")
    os.mkfifo(workspace / "fifo")
    assert await files.read(f"{workspace}/link", 3) == b"\0\xff3"
    for name, number in {"link": errno.ELOOP, "fifo": errno.EINVAL, ".": errno.EISDIR}.items():
        with pytest.raises(OSError, match=str(workspace)) as caught:
            await files.read(f"{workspace}/{name}", 10, follow=False)
        assert caught.value.errno == number


async def test_the_profile_limits_reads_and_writes(executor, files, home, outside):
    key, added = f"{home}/.ssh/id", Change(None, f"{outside}/new", new=b"x")
    assert files.confined and files.enforced["profile"] == "workspace"
    with pytest.raises((PermissionError, FileNotFoundError)):
        await files.read(key, 100)
    with pytest.raises(WriteError, match="denies"):
        await files.apply([added])
    assert contents(outside) == {}
    async with executor.files(await executor.resolve("danger-full-access")) as unconfined:
        assert not unconfined.confined and await unconfined.read(key, 100) == b"a fake key"
        await unconfined.apply([added])
    assert contents(outside) == {"new": b"x"}


async def test_a_denied_write_names_the_smallest_grant(files, workspace, home, outside):
    fill(outside, {"f": ""})
    assert await files.check_writes([Write(f"{workspace}/new")]) == ([], True)
    check = await files.check_writes([Write(f"{outside}/f"), Write(f"{outside}/f", removes=True)])
    grants = [denial.grant["files"]["write"] for denial in check.denials]
    assert grants == [[f"{outside}/f"], [str(outside)]] and check.readable
    assert not (await files.check_writes([Write(f"{home}/.ssh/id")])).readable


async def test_each_kind_of_change(files, workspace):
    with pytest.raises(WriteError, match="the sandbox denies it"):
        await files.apply([Change(None, f"{workspace}/.mcp.json")])
    private = Change(None, f"{workspace}/private", mode=0o600)
    applied = await files.apply([*await one_of_each(files, workspace), private])
    expected = {"edited": b"longer", "a/b": b"", "added": b"new", "private": b""}
    assert contents(workspace) == expected
    modes = {path: stat.S_IMODE(mode) for path, mode in applied.modes.items()}
    assert modes == {f"{workspace}/added": 0o640, private.target: 0o600}
    assert not (applied.protected or applied.left)
    assert files.take_notices() == []


@pytest.mark.parametrize("name", ["edited", "deleted", "moved", "added"])
async def test_a_file_that_has_changed_since_undoes_all(files, workspace, name):
    changes = await one_of_each(files, workspace)
    fill(workspace, {name: "the user's"})
    before = state(workspace)
    with pytest.raises(WriteError) as caught:
        await files.apply(changes)
    assert caught.value.path == f"{workspace}/{name}" and not caught.value.left
    assert caught.value.why == ("File exists" if name == "added" else CHANGED)
    assert state(workspace) == before


async def test_a_cancel_undoes_all(files, workspace):
    changes = await one_of_each(files, workspace)
    changes += (Change(None, f"{workspace}/{n}") for n in range(500))
    before = state(workspace)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(files.apply, changes)
        while not (workspace / "added").exists():
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert state(workspace) == before


async def test_it_sees_the_same_tmp_as_commands(driver, files):
    tmp = (await driver.run("echo one > $TMPDIR/f; echo $TMPDIR")).text.strip()
    await files.apply([await change(files, f"{tmp}/f", f"{tmp}/f", b"two")])
    assert (await driver.run("cat $TMPDIR/f")).text == "two"


async def test_all_that_passes_could_be_sent_over_a_wire(files, workspace, outside):
    changes = await one_of_each(files, workspace)
    check = await files.check_writes([Write(f"{outside}/f")])
    for value in (*changes, check, await files.apply(changes), files.enforced):
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=type(value)) == value


async def test_a_programs_own_operations(files, workspace, home):
    path = f"{workspace}/a/b"
    await files.write(path, b"12345", append=False, mode=None)
    await files.write(path, b"6", append=True, mode=None)
    (workspace / "link").symlink_to("a")
    assert await files.locate(f"{workspace}/link/../link/new", follow=True) == f"{workspace}/a/new"
    assert await files.locate(f"{workspace}/link", follow=False) == f"{workspace}/link"
    assert (await files.status(f"{workspace}/link", follow=True)).is_folder
    status = await files.status(path)
    assert await files.read_at(path, 1, 2) == (b"23", False, status.inode)
    assert await files.read_at(path, 4, 2) == (b"56", True, status.inode)
    assert await files.entries(f"{workspace}/a") == [("b", status)]
    assert stat.S_IMODE(status.mode) == 0o640

    await files.make_folder(f"{workspace}/c/d")
    with pytest.raises(FileExistsError):
        await files.move(path, f"{workspace}/link", overwrite=False)
    await files.move(path, f"{workspace}/link", overwrite=True)
    with pytest.raises(OSError, match=f"not empty: '{workspace}/c'"):
        await files.remove(f"{workspace}/c", recursive=False)
    await files.remove(f"{workspace}/c", recursive=True)
    assert sorted(os.listdir(workspace)) == ["a", "link"]
    assert await files.check_read(path) is None
    assert (await files.check_read(f"{home}/.ssh/id")).target == f"{home}/.ssh/id"
