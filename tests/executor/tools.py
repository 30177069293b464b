"""Stands where the orchestrator would."""

import sys
from typing import NamedTuple

from corral_daemon.executor.process import ExecPlan, Finished

# What `corral serve --stdio` runs.
FAR_SIDE = (sys.executable, "-m", "corral_daemon", "--stdio")


class Client:
    """One that has asked for no streamed output, and so hears nothing from an executor."""

    def is_only_call(self):
        return False


class Recorder:
    """An observer that keeps what it hears, in order."""

    id = 1234

    def __init__(self):
        self.heard = []

    def of(self, kind):
        return [value for heard, value in self.heard if heard == kind]

    def connecting(self, host, port):
        self.heard.append(("connecting", (host, port)))

    def connected(self, connection):
        self.heard.append(("connected", connection))

    async def may_connect(self, host, port, entry):
        self.heard.append(("may_connect", (host, port)))
        return False

    def noticed(self, notice):
        self.heard.append(("noticed", notice))

    def changed(self, changes):
        self.heard.append(("changed", changes))

    def denied(self, denial):
        self.heard.append(("denied", denial))

    def exited(self, status):
        self.heard.append(("exited", status))

    def background_ended(self, status):
        self.heard.append(("background_ended", status))


class Ran(NamedTuple):
    exit_code: int
    text: str
    result: object  # `Finished` or `Running`.
    recorder: Recorder


class Driver:
    def __init__(self, executor, profile):
        self.executor, self.profile = executor, profile

    @classmethod
    async def of(cls, executor):
        return cls(executor, await executor.resolve("workspace"))

    def plan(self, script, **fields):
        argv = [self.executor.shell(), "-c", script]
        return ExecPlan("call", argv, self.executor.path_context.workspace, **fields)

    async def spawn(self, script, observer=None, **fields):
        return await self.executor.spawn(self.plan(script, **fields), self.profile, observer)

    async def run(self, script, profile=None, **fields):
        """As for a model, until the whole tree is gone."""
        recorder, plan = Recorder(), self.plan(script, for_model=True, **fields)
        result = await self.executor.start(plan, profile or self.profile, recorder)
        if not isinstance(result, Finished):
            await result.gone.wait()
        return Ran(result.status.exit_code, result.outputs[0].take(None).text, result, recorder)


def raw(output):
    return output.read(0, output.size)[1]


async def until_written(process, wanted):
    while wanted not in raw(process.outputs[0]):
        assert not process.gone.is_set()
        await process.changed()
