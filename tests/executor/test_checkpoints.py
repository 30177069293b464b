"""An executor records what its commands and patches change, and takes it back."""

from dataclasses import replace

import pytest

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.checkpoints import FileDifference, PathChange
from corral_daemon.executor.files import Change
from executor.tools import Recorder, until_written


async def test_changes_are_told_before_the_exit_and_can_be_restored(driver, workspace):
    (workspace / "a").write_text("old")
    checkpoints, profile = driver.executor.checkpoints, driver.profile
    ran = await driver.run("printf new >a")
    assert [kind for kind, _ in ran.recorder.heard] == ["changed", "exited"]
    assert ran.recorder.of("changed") == [[PathChange("update", "a")]]
    [entry] = await checkpoints.history(profile)
    mode = (workspace / "a").stat().st_mode
    compared = await checkpoints.compare(profile, entry.checkpoint, None)
    assert compared.files == [FileDifference("a", mode, b"old", mode, b"new")]

    assert (await checkpoints.restore(profile, entry.checkpoint)).restored == ["a"]
    assert (workspace / "a").read_text() == "old"
    [notice] = (await driver.run("true")).recorder.of("noticed")
    assert "Changed back: a" in notice


async def test_a_live_command_tells_its_changes_when_asked(driver):
    recorder = Recorder()
    process = await driver.spawn("touch a; echo done; sleep 600", recorder)
    await until_written(process, b"done")
    await process.collect_changes()
    assert recorder.of("changed") == [[PathChange("add", "a")]]
    await process.kill()


async def test_a_patch_is_recorded_and_a_checkpoint_exported(driver, workspace, root):
    executor, profile, recorder = driver.executor, driver.profile, Recorder()
    async with (
        executor.files(profile) as files,
        executor.checkpoints.recording(profile, "call", "a patch", recorder),
    ):
        await files.apply([Change(None, str(workspace / "a"), new=b"new")])
    assert recorder.of("changed") == [[PathChange("add", "a")]]
    checkpoint = await executor.checkpoints.create(profile, "patched")
    await driver.run("rm a")
    await executor.checkpoints.export(profile, checkpoint, str(root / "copy"))
    assert (root / "copy/a").read_text() == "new"


async def test_a_profile_can_turn_it_off(driver):
    checkpoints, off = driver.executor.checkpoints, replace(driver.profile, checkpoints=False)
    assert await checkpoints.covers(driver.profile) and not await checkpoints.covers(off)
    assert (await driver.run("touch a", off)).recorder.of("changed") == []
    with pytest.raises(Refusal, match="checkpoints = false"):
        await checkpoints.create(off, "")
