"""The async SDK, with each test run under both trio and asyncio."""

import asyncio
import inspect
import json

import pytest
import trio

import corral

STUBBORN = "(trap '' TERM; touch begun; exec setsid sleep 600) & wait"


class Trio:
    sleep = staticmethod(trio.sleep)
    Event = trio.Event

    def run(self, main):
        trio.run(main)

    async def gather(self, *coroutines):
        results = {}

        async def keep(index, coroutine):
            results[index] = await coroutine

        async with trio.open_nursery() as nursery:
            for index, coroutine in enumerate(coroutines):
                nursery.start_soon(keep, index, coroutine)
        return [results[index] for index in sorted(results)]

    async def cancel_when(self, condition, work):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            await trio.sleep(0)
            while not condition():
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()


class Asyncio:
    sleep = staticmethod(asyncio.sleep)
    gather = staticmethod(asyncio.gather)
    Event = asyncio.Event

    def run(self, main):
        asyncio.run(main())

    async def cancel_when(self, condition, work):
        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        while not condition():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.fixture(params=[Trio(), Asyncio()], ids=["trio", "asyncio"])
def loop(request):
    return request.param


@pytest.mark.parametrize("name", ["Client", "Session", "Step", "Process"])
def test_both_sdks_have_the_same_methods(name):
    def methods(module):
        members = inspect.getmembers(getattr(module, name), inspect.isfunction)
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in members
            if not name.startswith("_")
        }

    assert methods(corral) == methods(corral.aio)


def test_calls_run_side_by_side(user, loop):
    async def main():
        events = []
        async with (
            corral.aio.connect() as client,
            client.session(on_event=events.append) as session,
        ):
            results = await loop.gather(
                session.exec("touch a; until [ -e b ]; do sleep 0.02; done; echo waited"),
                session.exec("until [ -e a ]; do sleep 0.02; done; touch b"),
            )
            assert [result.output for result in results] == ["waited\n", ""]
            assert [event.type for event in events].count("exec.end") == 2

            counters = await loop.gather(*(session.start(["wc", "-c"]) for _ in range(3)))
            await loop.gather(*(counter.write(bytes(3_000_000)) for counter in counters))
            for counter in counters:
                await counter.close_stdin()
                assert (await counter.read()).data == b"3000000\n"

    loop.run(main)


@pytest.mark.parametrize("way", ["exec", "slow exec", "call", "dispatch", "with"])
def test_a_cancelled_task_ends_after_its_command(user, loop, way):
    def on_yield(event):
        if event.type == "call.finish":
            (user.workspace / "yielded").touch()

    async def main():
        client = await corral.aio.connect()
        session = await client.session(on_event=on_yield)

        async def work():
            if way == "call":
                await session.call("exec_command", {"cmd": STUBBORN})
            elif way == "dispatch":
                arguments = json.dumps({"cmd": STUBBORN})
                call = {"type": "function_call", "name": "exec_command", "arguments": arguments}
                await (await session.step()).dispatch({**call, "call_id": id} for id in "ab")
            elif way == "with":
                async with client.session() as other:
                    await (await other.start(["bash", "-c", STUBBORN])).wait()
            elif way == "slow exec":
                await session.exec(f"until [ -e yielded ]; do sleep 0.02; done; {STUBBORN}")
            else:
                await session.exec(STUBBORN)

        await loop.cancel_when((user.workspace / "begun").exists, work)
        assert not user.processes("sleep")
        assert (await session.exec("echo fine")).output == "fine\n"
        await client.close()

    loop.run(main)


def test_cancelling_at_once_leaves_nothing(user, loop):
    async def main():
        async with corral.aio.connect() as client, client.session() as session:
            for _ in range(10):
                await loop.cancel_when(lambda: True, lambda: session.start(["sleep", "600"]))
                await loop.cancel_when(lambda: True, lambda: session.exec("sleep 600"))
                await loop.cancel_when(
                    lambda: True, lambda: session.call("exec_command", {"cmd": "sleep 600"})
                )
                await loop.cancel_when(lambda: True, client.session)
            assert {each.state for each in await session.processes()} <= {"exited"}
            assert [each.session for each in (await client.status()).sessions] == [session.id]

    loop.run(main)


def test_losing_the_daemon_fails_the_call(newcomer, loop):
    def kill_daemon(event):
        if event.type == "exec.begin":
            newcomer.daemons()[0].kill()

    async def main():
        async with corral.aio.connect(private=True, on_event=kill_daemon) as client:
            await (await client.session()).exec("sleep 600")

    with pytest.raises(corral.CorralError) as caught:
        loop.run(main)
    assert caught.value.code == "disconnected"


def test_a_waiting_handler_blocks_nothing_and_may_make_calls(mock, loop):
    mock.answers.update({"session.open": {"session": "s"}, "echo": lambda params: params})

    async def main():
        second_ran = loop.Event()

        async def invoke(params):
            if params["name"] == "first":
                await second_ran.wait()
            elif params["name"] == "endless":
                await loop.sleep(600)
            answer = await client.request("echo", output=params["name"])
            second_ran.set()
            return answer

        async with corral.aio.connect() as client:
            (await client.session()).handle("tool.invoke", invoke)
            for number, name in enumerate(["endless", "first", "second"]):
                mock.send(0, number, "tool.invoke", [{"session": "s", "name": name}])
            while mock.received.qsize() < 2:
                await loop.sleep(0.01)

    loop.run(main)
    assert mock.next() == [1, 2, None, {"output": "second"}]
    assert mock.next() == [1, 1, None, {"output": "first"}]
