"""What every executor promises about profiles, grants and files."""

import dataclasses
import os
from collections.abc import Mapping

import pytest

from corral_daemon.base.errors import Refusal
from corral_daemon.policy.requirements import Forbidden, Requirements


@pytest.mark.parametrize("folder", ["relative", "/absent/folder", "/etc/passwd"])
async def test_a_workspace_must_be_a_folder(runtime, folder):
    with pytest.raises(Refusal, match=folder):
        await runtime.open_executor(folder, {}, 0o022)


async def test_paths_are_resolved_where_the_files_are(runtime, root, workspace, outside, variables):
    (root / "link").symlink_to(workspace)
    (workspace / "out").symlink_to(outside)
    executor = await runtime.open_executor(str(root / "link"), variables, 0o022)
    assert executor.path_context.workspace == str(workspace)
    assert await executor.real_path(f"{root}/link/out") == str(outside)
    grant = await executor.pin_grant({"files": {"write": ["out"]}})
    assert grant == {"files": {"write": [str(outside)]}}


async def test_a_grant_that_adds_nothing_changes_nothing(driver, workspace, no_requirements):
    grant = {"files": {"write": [str(workspace)]}}
    assert await driver.executor.widen(driver.profile, grant, no_requirements) == driver.profile


async def test_a_pinned_path_that_becomes_a_link_is_refused(driver, outside, home, no_requirements):
    grant = await driver.executor.pin_grant({"files": {"write": [str(outside)]}})
    outside.rmdir()
    outside.symlink_to(home)
    with pytest.raises(Refusal, match="has become a link"):
        await driver.executor.widen(driver.profile, grant, no_requirements)


async def test_requirements_hold_for_profiles_and_grants(driver, root, outside, monkeypatch):
    (root / "required.toml").write_text('profiles = ["workspace"]\n[limits]\nprocesses = 77\n')
    monkeypatch.setenv("CORRAL_REQUIREMENTS", str(root / "required.toml"))
    executor, requirements = driver.executor, Requirements.load()
    capped = await executor.cap(driver.profile, requirements)
    assert (await executor.limits(capped)).processes == 77
    with pytest.raises(Forbidden):
        await executor.cap(await executor.resolve("danger-full-access"), requirements)
    with pytest.raises(Forbidden):
        await executor.widen(capped, {"files": {"write": [str(outside)]}}, requirements)


async def test_a_profile_without_writes_still_reads(driver, workspace):
    (workspace / "notes").write_text("notes")
    for source in ("workspace", "danger-full-access"):
        profile = await driver.executor.resolve(source)
        assert (await driver.run("touch notes", profile)).exit_code == 0
        narrow = await driver.executor.without_writes(profile)
        assert (await driver.run("cat notes", narrow)).text == "notes"
        assert (await driver.run("echo more >>notes", narrow)).exit_code == 1


@pytest.mark.parametrize("source", ["workspace", "danger-full-access"])
async def test_explanations_commands_and_files_agree(driver, workspace, outside, home, source):
    executor = driver.executor
    profile = await executor.resolve(source)
    for folder in (workspace, outside):
        (folder / "file").write_text("text")
    for path in (workspace / "file", outside / "file", home / ".ssh/id"):
        readable = source != "workspace" or path.name != "id"
        writable = source != "workspace" or path.parent == workspace
        assert (await executor.explain(profile, "read", str(path))).allowed == readable
        assert (await executor.explain(profile, "write", str(path))).allowed == writable
        assert ((await driver.run(f"cat {path}", profile)).exit_code == 0) == readable
        assert ((await driver.run(f": >>{path}", profile)).exit_code == 0) == writable
        async with executor.files(profile) as files:
            if readable:
                assert await files.read(str(path), 100) == path.read_bytes()
            else:
                with pytest.raises(PermissionError):
                    await files.read(str(path), 100)


async def test_a_proposal_offers_a_folder_and_no_credentials(
    driver, outside, home, no_requirements
):
    ran = await driver.run(f"touch {outside}/new; cat {home}/.ssh/id")
    denials = ran.recorder.of("denied")
    proposal = await driver.executor.propose(driver.profile, denials, no_requirements)
    assert list(proposal.entries) == [("files.write", str(outside))]
    assert list(proposal.left_out) == ["credentials are never proposed"]


def assert_plain(value):
    assert not isinstance(value, os.stat_result)
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for each in value:
            assert_plain(each)
    else:
        assert value is None or isinstance(value, str | bytes | int | float), value


async def test_only_plain_values_come_back(driver, outside, no_requirements):
    executor, profile = driver.executor, driver.profile
    ran = await driver.run(f"mkdir .claude; touch {outside}/new")
    described = await executor.describe(profile, "workspace")
    assert {"key": "files.write", "value": profile.workspace}.items() <= next(
        rule for rule in described["rules"] if rule["key"] == "files.write"
    ).items()
    async with executor.files(profile) as files:
        status = await files.status(str(outside))
    assert_plain(
        [
            *(executor.path_context, profile, described, status),
            *(ran.result.status, ran.result.sandbox, ran.recorder.heard),
            await executor.limits(profile),
            await executor.explain(profile, "write", str(outside)),
            await executor.propose(profile, ran.recorder.of("denied"), no_requirements),
        ]
    )
