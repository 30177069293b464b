"""`session.run`, the end of a process's input, and a dispatch that is cancelled."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import corral
from harness import until


def test_exact_streams(sdk, workspace):
    (workspace / "sub").mkdir()
    script = r'printf "\033[1m\377\r\n$A"; printf "$PWD" >&2; touch made; exit 3'
    ran = sdk.run(["sh", "-c", script], env={"A": "b"}, cwd="sub")
    assert (ran.exit_code, ran.stdout) == (3, b"\033[1m\xff\r\nb")
    assert ran.stderr == bytes(workspace / "sub") and ran.sandbox.profile == "workspace"
    assert [change.path for change in ran.changes] == ["sub/made"]
    assert (ran.process_id, ran.background, sdk.processes()) == (None, False, [])
    assert sdk.run(["cat"]).stdout == sdk.run(["cat"], input="").stdout == b""
    with pytest.raises(corral.CorralError, match="not found"):
        sdk.run(["no-such-program"])


def test_input_and_output_larger_than_any_buffer(sdk):
    data = random.randbytes(5 << 20)
    ran = sdk.run(["tee", "/dev/stderr"], input=data)
    assert ran.stdout == ran.stderr == data
    assert sdk.run(["head", "-c1"], input=data).stdout == data[:1]
    assert sdk.run(["sh", "-c", "head -c 300000 /dev/zero >&2"]).stderr == bytes(300_000)


def test_an_input_larger_than_a_frame(sdk):
    data = random.randbytes(1 << 20) * 33
    ran = sdk.run(["sh", "-c", "cat; echo done >&2; exit 3"], input=data)
    assert (ran.exit_code, ran.stderr, ran.process_id) == (3, b"done\n", None)
    assert ran.stdout == data and sdk.run(["true"], input=data).exit_code == 0


def test_a_large_input_changes_nothing_else(sdk, workspace):
    data = bytes(17 << 20)
    with pytest.raises(corral.CorralError, match="more than 64 MiB to stdout"):
        sdk.run(["cat", "/dev/zero"], input=data)
    with ThreadPoolExecutor() as threads:
        argv = ["sh", "-c", "touch begun; sleep 600"]
        running = threads.submit(sdk.run, argv, input=data, call_id="large")
        until((workspace / "begun").exists)
        sdk.cancel("large")
        assert running.exception().code == "aborted"
    assert sdk.processes() == []


def test_input_is_sent_ahead_and_dropped(client, session):
    for data in ("lost", None, "a", b"b"):
        client.call("process.input", call_id="c", data=data)
    assert session.call("process.run", argv=["cat"], call_id="other")["stdout"] == b""
    assert session.call("process.run", argv=["cat"], call_id="c", input="c")["stdout"] == b"abc"
    assert session.call("process.run", argv=["cat"], call_id="c")["stdout"] == b""


def test_the_limit_is_exact_and_loud(sdk):
    assert len(sdk.run(["head", "-c", str(64 << 20), "/dev/zero"]).stdout) == 64 << 20
    with pytest.raises(corral.CorralError, match="more than 64 MiB to stdout") as caught:
        sdk.run(["cat", "/dev/zero"])
    assert caught.value.code == "limit" and sdk.processes() == []


def test_a_timeout_keeps_the_output(sdk):
    ran = sdk.run(["sh", "-c", "echo begun; sleep 600"], timeout=1)
    assert (ran.exit_code, ran.timed_out, ran.stdout) == (124, True, b"begun\n")


def test_a_background_process_does_not_hold_it_up(sdk, workspace):
    ran = sdk.run(["sh", "-c", "echo up; (until [ -e go ]; do sleep .05; done; echo late) &"])
    assert (ran.stdout, ran.background) == (b"up\n", True)
    (workspace / "go").touch()
    process = sdk.process(ran.process_id)
    assert until(lambda: process.read(offset=len(ran.stdout)).data) == b"late\n"


def test_denials_are_named(sdk, outside):
    ran = sdk.run(["touch", outside / "f"])
    assert ran.exit_code == 1 and ran.denials[0].target == f"{outside}/f"


def test_closing_the_input_of_a_process_that_has_exited(sdk):
    with sdk.start(["head", "-n1"]) as process:
        process.write("one\ntwo\n")
        process.wait()
        process.close_stdin()
        process.close_stdin()
        assert process.read().data == b"one\n"


async def cancel_when(path, work):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        while not path.exists():
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()


async def test_a_cancelled_run_leaves_nothing(daemon, settings, workspace):
    async with corral.aio.connect(daemon.socket) as client, client.session(**settings) as session:
        argv = ["sh", "-c", "setsid sleep 7654 & touch begun; wait"]
        await cancel_when(workspace / "begun", lambda: session.run(argv))
        assert not daemon.descendants("sleep", "7654") and await session.processes() == []


def calls(*commands):
    patch = "*** Begin Patch\n*** Add File: patched\n+x\n*** End Patch"
    items = [{"type": "custom_tool_call", "name": "apply_patch", "input": patch}]
    for cmd in commands:
        arguments = json.dumps({"cmd": cmd})
        items.append({"type": "function_call", "name": "exec_command", "arguments": arguments})
    return [item | {"call_id": f"call-{number}"} for number, item in enumerate(items)]


async def test_a_cancelled_dispatch_has_an_item_for_every_call(daemon, settings, workspace):
    async with corral.aio.connect(daemon.socket) as client, client.session(**settings) as session:
        step = await session.step()
        with trio.CancelScope() as scope:
            scope.cancel()
            await step.dispatch(calls("touch begun"))
        assert [result.status for result in step.results] == ["aborted"] * 2
        assert not list(workspace.iterdir())

        response = calls("touch begun; sleep 600")
        await cancel_when(workspace / "begun", lambda: step.dispatch(response))
        assert [result.status for result in step.results] == ["completed", "aborted"]
        assert [item["call_id"] for item in step.items] == ["call-0", "call-1"]
        assert step.items == [result.item for result in step.results]
