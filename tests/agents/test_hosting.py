"""Running spawned agents with the SDK."""

import asyncio
import json
import threading

import pytest
import trio

import corral
from corral_daemon.base import limits
from harness import until


@pytest.fixture
def client(daemon):
    with corral.connect(daemon.socket, start=False) as client:
        yield client


@pytest.fixture
def place(daemon, workspace):
    return {"cwd": workspace, "env": daemon.env}


def use(session, name, **arguments):
    return session.call(name, arguments, namespace="collaboration")


def answers(result):
    return [(each["kind"], each["text"]) for each in json.loads(result.output)["messages"]]


def test_children_have_turns_tools_and_children_of_their_own(client, place):
    @corral.tool
    def whoami(call: corral.ToolCall):
        return call.session

    def run(agent):
        agent.history += [message.item for message in agent.receive()]
        assert agent.task in agent.history[-1]["content"]
        assert agent.session.call("whoami").output == agent.session.id
        if agent.task == "delegate":
            use(agent.session, "spawn_agent", task_name="b", message="pwd")
            return answers(use(agent.session, "wait_agent"))[0][1]
        return f"{agent.path} {len(agent.history)} {agent.session.exec(agent.task).output}"

    events = []
    root = client.session(**place, tools=[whoami], on_agent=run, on_event=events.append)
    use(root, "spawn_agent", task_name="a", message="delegate")
    assert answers(use(root, "wait_agent")) == [("completed", f"/root/a/b 1 {place['cwd']}\n")]
    use(root, "followup_task", target="a", message="echo again")
    assert answers(use(root, "wait_agent")) == [("completed", "/root/a 2 again\n")]
    assert {event.session for event in events} == {agent.agent for agent in root.agents()}


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (lambda agent: 1 / 0, "ZeroDivisionError"),
        (lambda agent: 5, "message"),
        (lambda agent: "x" * (limits.AGENT_MESSAGE_CHARACTERS + 1), "length"),
    ],
)
def test_a_turn_that_goes_wrong_is_reported(client, place, run, problem):
    root = client.session(**place, on_agent=run)
    use(root, "spawn_agent", task_name="a", message="go")
    [message] = until(root.receive)
    assert (message.sender, message.kind) == ("/root/a", "failed") and problem in message.text


def test_an_interrupted_thread_stops_at_its_next_receive(client, place):
    thinking, replied = threading.Event(), threading.Event()

    def run(agent):
        while "stop" not in [message.text for message in agent.receive()]:
            thinking.set()
            replied.wait()
            agent.session.call("exec_command", {"cmd": "touch late"})
        return "stopped"

    root = client.session(**place, on_agent=run)
    use(root, "spawn_agent", task_name="a", message="go")
    assert thinking.wait(30)
    use(root, "interrupt_agent", target="a")
    use(root, "followup_task", target="a", message="stop")
    replied.set()
    until(lambda: root.agents()[1].state == "completed")
    assert answers(use(root, "wait_agent")) == [("interrupted", ""), ("completed", "stopped")]
    assert not (place["cwd"] / "late").exists()


@pytest.mark.parametrize("library", [trio, asyncio], ids=["trio", "asyncio"])
def test_an_async_turn_is_cancelled_by_an_interrupt_or_a_close(daemon, place, library):
    ended = []

    async def run(agent):
        try:
            await agent.receive()
            await use(agent.session, "send_message", target="/root", message=agent.task)
            await library.Event().wait()
        finally:
            ended.append(agent.task)

    async def main():
        async with corral.aio.connect(daemon.socket, start=False) as client:
            async with client.session(**place, on_agent=run) as root:
                await use(root, "spawn_agent", task_name="a", message="one")
                assert answers(await use(root, "wait_agent")) == [("message", "one")]
                await use(root, "interrupt_agent", target="a")
                assert answers(await use(root, "wait_agent")) == [("interrupted", "")]
                assert ended == ["one"]
                await use(root, "followup_task", target="a", message="two")
                assert answers(await use(root, "wait_agent")) == [("message", "two")]
            while ended != ["one", "two"]:
                await library.sleep(0.01)

    trio.run(main) if library is trio else asyncio.run(main())


def test_a_resumed_client_takes_over_the_running_turns(daemon, client, place):
    begun, over = threading.Event(), threading.Event()

    def stall(agent):
        agent.session.start(["sleep", "600"])
        begun.set()
        over.wait()

    def carry_on(agent):
        return f"{agent.task} {agent.session.resumed.processes[0].command}"

    with corral.connect(daemon.socket, start=False) as first:
        id = (root := first.session(**place, on_agent=stall, linger=60)).id
        use(root, "spawn_agent", task_name="a", message="go")
        assert begun.wait(30)
    over.set()
    with client.resume(id, on_agent=carry_on) as root:
        assert answers(use(root, "wait_agent")) == [("completed", "go ['sleep', '600']")]
