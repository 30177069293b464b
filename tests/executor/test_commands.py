"""What every executor promises about the commands that it starts."""

import math
import signal

import pytest
import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import ExecPlan, Finished, WaitCondition
from executor.tools import Driver, Recorder, raw, until_written


async def test_a_command_gets_the_folder_variables_and_umask(driver, workspace):
    ran = await driver.run('echo "$PWD $COLOUR $CORRAL_TOOL_CALL_ID"; umask >&2; exit 3')
    assert (ran.exit_code, ran.text) == (3, f"{workspace} green call\n0027\n")
    assert ran.result.status.gone
    assert ran.result.sandbox["profile"] == "workspace"


async def test_a_quick_command_is_a_value_that_says_what_the_observer_heard(driver):
    # How soon is soon enough is the executor's choice, and a busy host misses it.
    for _ in range(200):
        ran = await driver.run("echo hello")
        if isinstance(ran.result, Finished):
            break
    assert isinstance(ran.result, Finished)
    assert ran.text == "hello\n"
    assert ran.recorder.heard == [("exited", ran.result.status)]


async def test_a_program_gets_its_streams_apart_and_unchanged(driver):
    process = await driver.spawn(r"cat; printf '\033[1m\377' >&2", stdin=True)
    assert await process.stdin.write(b"\0in\r\n", close=True) == 5
    await process.gone.wait()
    assert list(map(raw, process.outputs)) == [b"\0in\r\n", b"\x1b[1m\xff"]


async def test_a_plan_adds_variables_or_replaces_them_all(driver, executor, workspace):
    assert (await driver.run("echo $COLOUR $A_TOKEN", env={"A_TOKEN": "x"})).text == "green x\n"
    plan = ExecPlan("call", ["/usr/bin/env"], str(workspace), env={"A": "b"}, inherit_env=False)
    process = await executor.spawn(plan, driver.profile)
    await process.gone.wait()
    assert b"A=b\n" in raw(process.outputs[0])
    assert b"COLOUR" not in raw(process.outputs[0])


async def test_login_files_run_once_and_only_for_plans_that_ask(driver, executor, home):
    (home / ".bash_profile").write_text("export LOGIN=first")
    await executor.load_login(driver.profile, "call")
    (home / ".bash_profile").write_text("export LOGIN=second")
    await executor.load_login(driver.profile, "call")
    assert (await driver.run("echo $LOGIN", login=True)).text == "first\n"
    assert (await driver.run("echo $LOGIN")).text == "\n"


@pytest.mark.parametrize(
    ("argv", "folder", "code"),
    [
        (["no-such-program"], ".", "command_not_found"),
        (["/etc/passwd"], ".", "not_executable"),
        (["true"], "absent", "launch_failed"),
    ],
)
async def test_a_failed_launch_is_refused_and_never_exits(driver, workspace, argv, folder, code):
    recorder, plan = Recorder(), ExecPlan("call", argv, f"{workspace}/{folder}", for_model=True)
    with pytest.raises(Refusal) as refused:
        await driver.executor.start(plan, driver.profile, recorder)
    assert (refused.value.code, recorder.heard) == (code, [])
    assert (await driver.run("true")).exit_code == 0


async def test_the_exit_comes_first_and_the_background_later(driver):
    recorder = Recorder()
    process = await driver.spawn("exec 3<&0; (cat <&3) & exit 5", recorder, stdin=True)
    await process.exited.wait()
    assert (process.status.exit_code, process.status.gone) == (5, False)
    await process.stdin.write(b"late", close=True)
    await process.gone.wait()
    heard = [(kind, status.exit_code, status.gone) for kind, status in recorder.heard]
    assert heard == [("exited", 5, False), ("background_ended", 5, True)]
    assert raw(process.outputs[0]) == b"late"


@pytest.mark.parametrize("first", ["", "kill -STOP $PPID;"], ids=["plain", "stopped keeper"])
async def test_kill_ends_a_tree_that_resists_even_when_cancelled(driver, workspace, first):
    script = f"{first} trap '' TERM; setsid flock lock sh -c 'echo held; sleep 999' & wait"
    process = await driver.spawn(script)
    await until_written(process, b"held")
    assert (await driver.run("flock -n lock true")).exit_code == 1
    with trio.move_on_after(0):
        await process.kill()
    assert (process.status.exit_code, process.status.gone) == (128 + signal.SIGKILL, True)
    assert (await driver.run("flock -n lock true")).exit_code == 0


async def test_a_timeout_is_reported_once_the_tree_is_gone(driver):
    ran = await driver.run("sleep 999 & wait", timeout=0.05)
    [status] = ran.recorder.of("exited")
    assert (status.exit_code, status.timed_out, status.gone) == (124, True, True)


async def test_a_signal_reaches_the_command(driver):
    process = await driver.spawn("echo ready; exec sleep 999")
    await until_written(process, b"ready")
    process.signal(signal.SIGUSR1)
    await process.exited.wait()
    assert process.exit_code == 128 + signal.SIGUSR1


async def test_a_wait_ends_at_a_match_at_quiet_or_at_the_exit(driver, executor):
    process = await driver.spawn("echo one; read", stdin=True)
    assert await process.wait_for(WaitCondition("^one$"), 0, 0, math.inf) == "match"
    assert await process.wait_for(WaitCondition("one", 0.01), 0, 4, math.inf) == "quiet"
    process.stdin.close()
    assert await process.wait_for(WaitCondition("two"), 0, 0, math.inf) == "exit"
    with pytest.raises(Refusal, match="bad pattern"):
        executor.check_condition(WaitCondition("("))


async def test_a_terminal_has_a_size_and_a_screen(driver):
    process = await driver.spawn("stty size; read", tty=True, rows=7, cols=33)
    condition = WaitCondition("7 33", on_screen=True)
    assert await process.wait_for(condition, 0, 0, math.inf) == "match"
    assert process.terminal.screen.plain().lines == ["7 33"]
    assert (await process.next_picture(None))["cols"] == 33
    await process.kill()


async def test_a_service_loses_none_of_its_stdout(driver, executor):
    plan = driver.plan("echo log >&2; head -c 5000000 /dev/zero")
    process, stdout = await executor.spawn_service(plan, driver.profile)
    async with stdout:
        assert sum([len(data) async for data in stdout]) == 5_000_000
    await process.gone.wait()
    assert list(map(raw, process.outputs)) == [b"log\n"]


async def test_a_denial_comes_before_the_exit_with_a_grant_that_cures_it(
    driver, executor, outside, no_requirements
):
    script = f"touch {outside}/new"
    denied = await driver.run(script)
    assert [kind for kind, _ in denied.recorder.heard] == ["denied", "exited"]
    [denial] = denied.recorder.of("denied")
    assert (denial.operation, denial.target) == ("write", f"{outside}/new")
    assert not (outside / "new").exists()
    wider = await executor.widen(driver.profile, denial.grant, no_requirements)
    assert (await driver.run(script, wider)).exit_code == 0
    assert (outside / "new").exists()


async def test_an_unlisted_host_is_put_to_the_observer(driver):
    ran = await driver.run("curl -sf http://unlisted.invalid:81/")
    assert ran.exit_code != 0
    assert ran.recorder.of("may_connect") == [("unlisted.invalid", 81)]
    assert [denial.target for denial in ran.recorder.of("denied")] == ["unlisted.invalid:81"]


async def test_the_executors_of_one_runtime_share_tmp_and_others_do_not(
    driver, runtime, open_runtime, outside, variables
):
    assert (await driver.run('echo shared >"$TMPDIR/note"')).exit_code == 0
    sibling = await Driver.of(await runtime.open_executor(str(outside), variables, 0o022))
    assert (await sibling.run('cat "$TMPDIR/note"')).text == "shared\n"
    stranger = await Driver.of(open_runtime().adopt_executor(driver.executor, {"COLOUR": "red"}))
    ran = await stranger.run('echo $COLOUR $PWD; test -e "$TMPDIR/note"')
    assert (ran.exit_code, ran.text) == (1, f"red {driver.profile.workspace}\n")


async def test_closing_a_runtime_ends_its_commands_and_starts_no_more(driver, runtime):
    process = await driver.spawn("sleep 999")
    await runtime.aclose()
    await process.gone.wait()
    assert process.exit_code == 128 + signal.SIGKILL
    with pytest.raises(Refusal, match="closed"):
        await driver.run("true")
