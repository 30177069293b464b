"""`corral mcp`, through the official client under both protocol versions."""

import base64
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio
from mcp import Client, MCPError, StdioServerParameters, types

from harness import until
from pictures import picture

LEGACY, MODERN = "2025-11-25", "2026-07-28"
both = pytest.mark.parametrize("version", [LEGACY, MODERN])
MOCK = Path(__file__).parents[1] / "mcp_client/mock_server.py"


@asynccontextmanager
async def connected(daemon, workspace, version, *flags, **options):
    arguments = ["-m", "corral", "mcp", "--cwd", str(workspace), *map(str, flags)]
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket)}
    server = StdioServerParameters(command=sys.executable, args=arguments, env=env, cwd="/")
    async with Client(server, mode="legacy" if version == LEGACY else "auto", **options) as client:
        assert client.protocol_version == version
        yield client


async def eventually(condition):
    return await trio.to_thread.run_sync(until, condition)


def text(result):
    return "\n".join(block.text for block in result.content)


def accept(decision):
    return types.ElicitResult(action="accept", content={"decision": decision})


def writing(folder, name):
    grant = {"files": {"write": [str(folder)]}}
    asking = {"sandbox_permissions": "with_additional_permissions", "additional_permissions": grant}
    return {"cmd": f"echo x >> {folder}/{name}", **asking}


@pytest.fixture
def outside(root):
    (root / "outside").mkdir()
    return root / "outside"


def configure(daemon, name, argv):
    daemon.config.mkdir(parents=True, exist_ok=True)
    table = f"command = {json.dumps(argv[0])}\nargs = {json.dumps(argv[1:])}\n"
    (daemon.config / "config.toml").write_text(f"[mcp_servers.{name}]\n{table}")


@both
async def test_an_unknown_tool_is_an_error_of_the_protocol(daemon, workspace, version):
    async with connected(daemon, workspace, version) as client:
        with pytest.raises(MCPError, match="no tool 'nonesuch'") as raised:
            await client.call_tool("nonesuch", {})
        assert raised.value.code == types.INVALID_PARAMS


@both
async def test_the_tools_work_in_the_sandbox(daemon, workspace, outside, version):
    png = picture()
    (workspace / "dot.png").write_bytes(png)
    async with connected(daemon, workspace, version) as client:
        patch = "*** Begin Patch\n*** Add File: a.txt\n+héllo\n*** End Patch"
        assert not (await client.call_tool("apply_patch", {"input": patch})).is_error
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        files = {"apply_patch", "Read", "Write", "Edit", "view_image"}
        assert set(hints) == {"exec_command", "write_stdin", *files}
        assert [name for name in hints if hints[name].read_only_hint] == ["Read", "view_image"]
        assert hints["apply_patch"].destructive_hint and not hints["apply_patch"].open_world_hint
        assert text(await client.call_tool("exec_command", {"cmd": "cat a.txt"})).endswith(
            "héllo\n"
        )
        [image] = (await client.call_tool("view_image", {"path": "dot.png"})).content
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", png)
        denied = await client.call_tool("exec_command", {"cmd": f"touch {outside}/no"})
        assert "Sandbox denied" in text(denied) and not (outside / "no").exists()
        assert (await client.call_tool("exec_command", {"cmd": 10**30})).is_error
        # This client has not said that it can elicit.
        refused = await client.call_tool("exec_command", writing(outside, "no"))
        assert refused.is_error and "cannot show a question" in text(refused)
        await client.call_tool("exec_command", {"cmd": "sleep 7361 &"})
        await eventually(lambda: daemon.descendants("sleep", "7361"))
    await eventually(lambda: not daemon.descendants("sleep", "7361"))


@both
async def test_approvals_are_elicited(daemon, workspace, outside, version):
    answers = [
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="cancel", content={"decision": "approved"}),
        types.ElicitResult(action="accept", content={}),
        accept("denied"),
        accept("approved"),
        accept("approved_for_session"),
    ]

    async def elicit(context, params):
        assert str(outside) in params.message
        assert "approved" in params.requested_schema["properties"]["decision"]["enum"]
        return answers.pop(0)

    async with connected(daemon, workspace, version, elicitation_callback=elicit) as client:
        calls = [await client.call_tool("exec_command", writing(outside, n)) for n in range(7)]
    assert [call.is_error for call in calls] == [True] * 4 + [False] * 3 and not answers
    assert ["dismissed" in text(call) for call in calls[:2]] == [False, True]
    assert {f.name: f.read_text() for f in outside.iterdir()} == dict.fromkeys("456", "x\n")


@both
async def test_a_command_runs_once_for_each_attempt(daemon, workspace, outside, version):
    asked = []

    async def elicit(context, params):
        asked.append(params.message)
        return accept("approved")

    flags = "--approval", "untrusted"
    async with connected(daemon, workspace, version, *flags, elicitation_callback=elicit) as client:
        await client.call_tool("exec_command", {"cmd": f"echo >> runs; touch {outside}/yes"})
    assert len(asked) == 2 and (workspace / "runs").read_text() == "\n\n"
    assert (outside / "yes").exists()


async def test_an_answer_counts_once_and_only_for_its_call(daemon, workspace, outside):
    async def unused(context, params):
        raise AssertionError

    async with connected(daemon, workspace, MODERN, elicitation_callback=unused) as client:

        async def call(name, **fields):
            arguments = writing(outside, name)
            return await client.session.call_tool(
                "exec_command", arguments, allow_input_required=True, **fields
            )

        first = await call("a")
        again = await call("a", request_state=first.request_state)
        assert again.input_requests == first.input_requests
        yes = {"input_responses": dict.fromkeys(first.input_requests, accept("approved"))}
        assert (await call("unasked", **yes)).input_requests
        for name, state in [("b", again.request_state), ("a", first.request_state)]:
            with pytest.raises(MCPError, match="requestState"):
                await call(name, request_state=state, **yes)
        assert not (await call("a", request_state=again.request_state, **yes)).is_error
    assert [path.name for path in outside.iterdir()] == ["a"]


@both
async def test_progress_and_then_cancellation(daemon, workspace, version):
    seen = []

    async def progress(value, total, message):
        seen.append((value, message))

    arguments = {"cmd": r"printf '\033[1mstep one\n'; sleep 7362", "yield_time_ms": 30_000}
    async with connected(daemon, workspace, version) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                lambda: client.call_tool("exec_command", arguments, progress_callback=progress)
            )
            await eventually(lambda: len(seen) > 1 and seen[-1][1] == "step one")
            assert seen[0][0] < seen[1][0]
            await eventually(lambda: daemon.descendants("sleep", "7362"))
            nursery.cancel_scope.cancel()
        await eventually(lambda: not daemon.descendants("sleep", "7362"))
        assert not (await client.call_tool("exec_command", {"cmd": "true"})).is_error


@both
async def test_a_host_is_asked_about_while_a_later_call_polls(daemon, workspace, model, version):
    asked = []

    async def elicit(context, params):
        asked.append(params.message)
        return accept("approved")

    model.script = ["reached"]
    fetch = f"read go; curl -s --noproxy '' -d '{{}}' {model.url}/messages"
    async with connected(daemon, workspace, version, elicitation_callback=elicit) as client:
        first = await client.call_tool(
            "exec_command", {"cmd": fetch, "stdin": True, "yield_time_ms": 0}
        )
        id = int(text(first).partition("session ID ")[2].split()[0])
        poll = {"session_id": id, "chars": "\n", "yield_time_ms": 30_000}
        assert "reached" in text(await client.call_tool("write_stdin", poll))
    assert len(asked) == 1 and str(model.server_port) in asked[0]


async def test_flags_and_hooks_apply(hooked, workspace, outside):
    flags = "--profile", "read-only", "--write", outside
    async with connected(hooked, workspace, MODERN, *flags) as client:
        result = await client.call_tool("exec_command", {"cmd": f"touch here {outside}/there"})
    assert result.content[-1].text == "mind the gap"
    assert (outside / "there").exists() and not (workspace / "here").exists()


async def test_a_new_daemon_gives_a_new_session(start_daemon, workspace):
    first = start_daemon()
    async with connected(first, workspace, LEGACY) as client:
        await client.list_tools()
        first.stop()
        start_daemon()
        assert text(await client.call_tool("exec_command", {"cmd": "echo on"})).endswith("on\n")


@both
async def test_a_slow_servers_tools_are_announced(start_daemon, root, workspace, version):
    daemon, changed = start_daemon(), trio.Event()
    tools = [
        {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    ]
    (root / "orders.json").write_text(json.dumps({"tools": tools}))
    wait = f'until [ -e {root}/go ]; do sleep 0.05; done; exec "$@"'
    configure(daemon, "slow", ["sh", "-c", wait, "sh", sys.executable, str(MOCK), str(root)])

    async def notice(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async with connected(daemon, workspace, version, message_handler=notice) as client:
        assert "mcp__slow__look" not in [tool.name for tool in (await client.list_tools()).tools]
        if version == MODERN:
            async with client.listen(tools_list_changed=True) as changes:
                (root / "go").touch()
                await anext(changes)
        else:
            (root / "go").touch()
            await changed.wait()
        late = (await client.list_tools()).tools[-1]
        assert late.name == "mcp__slow__look" and late.annotations.read_only_hint
        assert not (await client.call_tool(late.name, {})).is_error


@pytest.mark.parametrize("unset", [[], ["-u", "CORRAL_TOOL_CALL_ID"]])
def test_corral_is_not_its_own_server(start_daemon, workspace, unset):
    daemon = start_daemon()
    corral = [sys.executable, "-m", "corral", "mcp", "--cwd", str(workspace)]
    configure(daemon, "self", ["env", *unset, f"CORRAL_SOCKET={daemon.socket}", *corral])
    session = daemon.session()

    def problem():
        [entry] = session.call("tool.explain", name="mcp__self")["tools"]
        return entry["state"] == "unavailable" and entry["reason"]

    assert "cannot serve Corral itself" in until(problem, 60)
    until(lambda: len(session.client.call("daemon.status")["sessions"]) == 1)


def test_a_session_that_cannot_open_ends_the_server_with_the_reason(daemon, workspace):
    ran = daemon.cli("mcp", "--profile", "nonesuch", cwd=workspace)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "nonesuch" in ran.stderr and "Traceback" not in ran.stderr


def test_the_end_of_input_ends_a_running_call_and_the_server(daemon, workspace):
    hello = {
        "protocolVersion": LEGACY,
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    sleep = {"name": "exec_command", "arguments": {"cmd": "sleep 7363", "yield_time_ms": 30_000}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": sleep},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    argv = [sys.executable, "-m", "corral", "mcp"]
    with subprocess.Popen(argv, cwd=workspace, env=daemon.env, text=True, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        until(lambda: daemon.descendants("sleep", "7363"), 60)
        assert (server.communicate()[1], server.returncode) == ("", 0)
    assert not daemon.descendants("sleep", "7363")


async def test_a_cd_can_last(daemon, workspace):
    (workspace / "a/b").mkdir(parents=True)
    async with connected(daemon, workspace, LEGACY, "--keep-cwd") as client:

        async def run(cmd, **arguments):
            return text(await client.call_tool("exec_command", {"cmd": cmd, **arguments}))

        moved = await run("cd a; exit 3")
        assert "code 3" in moved and moved.endswith(f"start in {workspace}/a")
        assert f"{workspace}/a/b\n" in await run("pwd", workdir="b")
        await run("(cd b); bash -c 'cd b'")
        assert f"{workspace}/a\n" in await run("pwd")
        await run("cd b && rmdir ../b")
        assert f"{workspace}\n" in await run("pwd")
