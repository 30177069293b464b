"""Rules that a dynamic tool cannot show: readiness, scripts as callers, and faults in a tool."""

from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from corral_daemon.base.settings import Settings
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.lifecycle import Lifecycle
from corral_daemon.tools.plan import plan
from corral_daemon.tools.spec import Call, Exposure, Key, Kind, Outcome, Source, Tool


class Rig:
    def __init__(self, **tools):
        self.ran = []
        self.dispatcher = Dispatcher(Lifecycle(SimpleNamespace(quiet=True), []), None, None, None)
        common = {"description": "", "parameters": {}, "parse": dict, "run": self.run}
        made = [Tool(key=Key(None, name), **common | more) for name, more in tools.items()]
        context = SimpleNamespace(settings=Settings(cwd="/"), hooks={})
        self.step = plan(context, [lambda _: made])

    async def run(self, invocation):
        self.ran.append(invocation.call.call_id)
        return Outcome("")

    async def dispatch(self, *names, source=Source.MODEL):
        calls = [Call(name, Key(None, name), Kind.FUNCTION, {}) for name in names]
        invocations = [Invocation(call, self.step, source, turn=1) for call in calls]
        self.dispatcher.admit(*invocations)
        return await self.dispatcher.run_all(invocations)


async def test_a_tool_that_is_not_ready_holds_up_only_its_own_response(nursery):
    ready = trio.Event()
    rig = Rig(slow={"ready": ready.wait}, after={}, other={})
    nursery.start_soon(rig.dispatch, "slow", "after")
    await wait_all_tasks_blocked()
    await rig.dispatch("other")
    ready.set()
    await wait_all_tasks_blocked()
    assert rig.ran == ["other", "slow", "after"]


async def test_a_script_calls_only_what_is_exposed_to_it():
    rig = Rig(**{exposure: {"exposure": exposure} for exposure in Exposure})
    await rig.dispatch(*Exposure, source=Source.SCRIPT)
    assert rig.ran == ["direct", "deferred", "code_mode_only"]


@pytest.mark.parametrize("part", ["run", "ready", "parse"])
async def test_a_fault_in_a_tool_frees_the_gate(part):
    rig = Rig(faulty={part: lambda *_: 1 / 0}, after={})
    faulty, after = await rig.dispatch("faulty", "after")
    assert (faulty["error"]["code"], after["status"]) == ("internal", "completed")
