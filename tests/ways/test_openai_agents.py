"""openai-agents' own Runner, against a scripted model."""

import asyncio
import sys
from contextlib import asynccontextmanager

import openai
import pytest
from agents.mcp import MCPServerStdio

import agents
import corral
from corral import openai_agents
from harness import until
from ways.model import Use, check

agents.set_tracing_disabled(True)
either_kind = pytest.mark.parametrize("kind", ["aio", "blocking"])


def shell(id, *commands, **action):
    call = {"type": "shell_call", "id": id, "call_id": id, "status": "completed"}
    return {**call, "action": {"commands": commands, **action}}


def patch(id, type, path, **fields):
    call = {"type": "apply_patch_call", "id": id, "call_id": id, "status": "completed"}
    return {**call, "operation": {"type": type, "path": path, **fields}}


async def run(model, **equipment):
    """What the model was sent for each call."""
    async with openai.AsyncOpenAI(base_url=model.url, api_key="none", max_retries=0) as api:
        scripted = agents.OpenAIResponsesModel("scripted", api)
        agent = agents.Agent(name="coder", model=scripted, **equipment)
        assert (await agents.Runner.run(agent, "Go.")).final_output == "Done."
    sent = [item for item in model.requests[-1]["input"] if item.get("type", "").endswith("output")]
    check("responses", items=sent)
    return {item["call_id"]: item for item in sent}


@asynccontextmanager
async def opened(kind, daemon, workspace, **settings):
    if kind == "aio":
        async with corral.aio.connect(daemon.socket, start=False) as client:
            yield await client.session(workspace, **settings)
    else:
        with corral.connect(daemon.socket, start=False) as client:
            yield client.session(workspace, **settings)


@pytest.fixture
def play(daemon, workspace, model):
    def play(*calls, kind="aio", **settings):
        async def main():
            async with opened(kind, daemon, workspace, **settings) as session:
                return await run(model, tools=openai_agents.tools(session))

        model.script = [*([call] for call in calls), "Done."]
        return asyncio.run(main())

    return play


@either_kind
def test_files_are_edited_and_commands_run(play, workspace, kind):
    (workspace / "old").write_text("x")
    sent = play(
        patch("add", "create_file", "src/a.txt", diff="+one\n+two\n"),
        patch("edit", "update_file", "src/a.txt", diff="@@\n one\n-two\n+2\n"),
        patch("miss", "update_file", "src/a.txt", diff="@@\n-three\n+3\n"),
        patch("delete", "delete_file", "old"),
        shell("sh", "cat src/a.txt; exit 3", "ls"),
        kind=kind,
    )
    statuses = [sent[id]["status"] for id in ("add", "edit", "miss", "delete")]
    assert statuses == ["completed", "completed", "failed", "completed"]
    ran = [(each["stdout"], each["outcome"]["exit_code"]) for each in sent["sh"]["output"]]
    assert ran == [("one\n2\n", 3), ("src\n", 0)]


def test_refusals_and_timeouts_reach_the_model(play, root, workspace):
    sent = play(
        shell("denied", f"touch {root}/no"),
        patch("outside", "create_file", f"{root}/no", diff="+x"),
        shell("slow", "sleep 100", "touch next", timeout_ms=1),
        shell("rejected", "rm -rf x", "touch next"),
        profile={"checkpoints": False},
    )
    assert "Sandbox denied" in sent["denied"]["output"][0]["stderr"]
    assert sent["outside"]["status"] == "failed" and not (root / "no").exists()
    assert sent["slow"]["output"][0]["outcome"] == {"type": "timeout"}
    assert [each["outcome"]["exit_code"] for each in sent["rejected"]["output"]] == [126, 126]
    assert not (workspace / "next").exists()


def test_a_denied_command_can_be_approved(play, root):
    (root / "out").mkdir()
    asking = {"approval": "on-failure", "on_approval": lambda request: "approved"}
    play(shell("sh", f"touch {root}/out/yes"), **asking)
    assert (root / "out/yes").exists()


def test_an_operation_touches_only_its_own_file(play, workspace):
    (workspace / "kept").write_text("a\n*** b\n")
    sent = play(
        patch("diff", "create_file", "new", diff="+x\n*** Delete File: kept"),
        patch("indented", "create_file", "new", diff="+x\n *** Delete File: kept"),
        patch("path", "create_file", "new\n*** Delete File: kept\n*** Add File: other", diff="+x"),
        patch("context", "update_file", "kept", diff="@@\n-a\n+A\n *** b"),
    )
    assert [item["status"] for item in sent.values()] == ["failed"] * 3 + ["completed"]
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"kept": "A\n*** b\n"}


@either_kind
def test_cancelling_a_run_ends_its_command(daemon, workspace, model, kind):
    async def main():
        async with opened(kind, daemon, workspace) as session:
            running = asyncio.create_task(run(model, tools=openai_agents.tools(session)))
            await asyncio.to_thread(until, lambda: daemon.descendants("sleep", "7371"))
            running.cancel()
            await asyncio.wait([running])
            await asyncio.to_thread(until, lambda: not daemon.descendants("sleep", "7371"))
            assert running.cancelled()

    model.script = [[shell("sh", "sleep 7371")]]
    asyncio.run(main())


def test_corral_mcp_as_a_server(daemon, workspace, model):
    async def main():
        command = {"command": sys.executable, "args": ["-m", "corral", "mcp"]}
        server = MCPServerStdio(
            {**command, "cwd": workspace, "env": daemon.env}, client_session_timeout_seconds=60
        )
        async with server:
            return await run(model, mcp_servers=[server])

    added = "*** Begin Patch\n*** Add File: a\n+by patch\n*** End Patch"
    uses = Use("apply_patch", {"input": added}), Use("exec_command", {"cmd": "cat a"})
    model.script = [*([use] for use in uses), "Done."]
    assert "by patch" in str(asyncio.run(main())["call_2_0"]["output"])
