"""One client of the soak. It runs a few jobs at once in its session, and disturbs some rounds."""

import contextlib
import itertools
import random
import select
import socket
import time
from collections import Counter

import psutil

from harness import Client, RpcError
from soak.calls import JOBS, plain_command

TROUBLES = {None: 74, "cancel": 14, "kill": 3, "sabotage": 2, "resume": 4, "close": 2, "leave": 1}
PATIENCE = 120
_ECHO = {"name": "echo", "parallel": True, "parameters": {"properties": {"word": {}}}}


class _Client(Client):
    def has(self, id):
        return id in self._answers

    def take(self, id):
        """Only the id is kept, by which a second answer would be known."""
        try:
            return self.answer(id)
        finally:
            self._answers[id] = None


class User:
    def __init__(self, daemon, number, seed):
        self.daemon = daemon
        self.random = random.Random(f"{seed}/{number}")
        self.workspace = daemon.workspace / str(number)
        self.grantable = daemon.root / "grantable" / str(number)
        self.forbidden = daemon.root / "forbidden"
        for folder in (self.workspace, self.grantable, self.forbidden):
            folder.mkdir(parents=True, exist_ok=True)
        self.tally = Counter()
        self.outcomes = {}  # The status of each tool call, as the client heard it.
        self._words = (f"u{number}n{n}" for n in itertools.count())
        self._markers = (f"600.{number:03}{n}" for n in itertools.count())
        self._client = self._session = None
        self._jobs = {}  # By the id of the request that each waits for.
        self._calls = {}  # The tool calls of each such request.
        self._owners = {}  # The session of each: its own, or a child's.
        self._excused = set()  # The requests that may end in any way.

    def work(self, goes_on):
        try:
            while goes_on():
                if not self._session:
                    self._open()
                self._round(self.random.choices(list(TROUBLES), TROUBLES.values())[0])
            if self._session:
                self._close()
        finally:
            if self._client:
                self._client.close()

    def _connect(self):
        self._client = _Client(self.daemon.socket)
        self._client.socket.settimeout(PATIENCE)
        self._client.handlers = {
            "approval.request": lambda asked: {"decision": asked.get("justification") or "denied"},
            "tool.invoke": lambda asked: {"output": asked["arguments"]["word"]},
            "agent.run": lambda asked: {},
        }

    def _open(self):
        self._connect()
        self._session = self._client.call(
            "session.open",
            cwd=str(self.workspace),
            env=self.daemon.env,
            approval="on-request",
            code_mode="on",
            features={"collaboration": True},
            dynamic_tools=[_ECHO],
            linger=3600,
            quiet=self.random.random() < 0.3,
        )["session"]
        self.tally["sessions"] += 1

    def _call(self, method, /, **params):
        return self._client.call(method, session=self._session, **params)

    def _round(self, trouble):
        aim = self._aim() if trouble == "sabotage" else ()
        if trouble == "leave":
            self._call("session.update", linger=0)
        for job in self.random.choices(list(JOBS), JOBS.values(), k=self.random.randint(1, 4)):
            self._advance(job(self, next(self._words)), None)
        if trouble:
            self._serve(self.random.choice([0, 0, 0.001, 0.005, 0.02, 0.1, 0.4]))
            self.tally[trouble] += 1
            getattr(self, f"_{trouble}")(*aim)
        self._serve(PATIENCE)
        assert not self._jobs, f"no outcome after {trouble}: {self._jobs} {self._calls}"
        if self._session:
            self._client.events.clear()
            if trouble:
                self._recover()

    def _recover(self):
        """Ends what the dropped jobs have left, so that limits are not met. Then a call works."""
        listed = self._call("process.list")["processes"]
        for entry in [entry for entry in listed if entry["state"] != "exited"][4:]:
            with contextlib.suppress(RpcError):
                self._call("process.kill", process_id=entry["process_id"])
        self._advance(plain_command(self, next(self._words)), None)
        self._serve(PATIENCE)
        assert not self._jobs

    def _advance(self, job, result):
        try:
            method, params = job.send(result)
        except StopIteration:
            return
        calls = {"tool.call": [params], "step.dispatch": params.get("items")}.get(method, [])
        for call in calls:
            call["call_id"] = next(self._words)
        id = self._client.send(method, **{"session": self._session, **params})
        self._owners[id] = params.get("session", self._session)
        self._jobs[id], self._calls[id] = job, [call["call_id"] for call in calls]
        self.tally["calls"] += len(calls) or 1

    def _serve(self, seconds):
        """Until every job is over, or the time is."""
        client, deadline = self._client, time.monotonic() + seconds
        while self._jobs:
            if answered := [id for id in self._jobs if client.has(id)]:
                self._settle(answered[0])
                continue
            poll = select.poll()
            poll.register(client.socket, select.POLLIN)
            if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                return
            client.pump()

    def _settle(self, id):
        job, calls = self._jobs.pop(id), self._calls.pop(id)
        del self._owners[id]
        excused = id in self._excused
        self._excused.discard(id)
        try:
            result = self._client.take(id)
        except RpcError as error:
            assert excused and error.code != "internal", f"{job.__name__}: {error}"
            return
        results = result.get("results", [result]) if calls else []
        assert [each["call_id"] for each in results] == calls
        self._note(results)
        if not excused:
            self._advance(job, result)

    def _note(self, results):
        for result in results:
            assert result["call_id"] not in self.outcomes, f"a second outcome: {result}"
            assert "error" not in result, result
            self.outcomes[result["call_id"]] = result["status"]

    def _cancel(self):
        if waiting := [id for id, calls in self._calls.items() if calls]:
            self._excused.add(id := self.random.choice(waiting))
            call_id = self.random.choice(self._calls[id])
            self._client.call("tool.cancel", session=self._owners[id], call_id=call_id)

    def _kill(self):
        """As `corral kill` does."""
        self._excused.update(self._jobs)
        with contextlib.closing(Client(self.daemon.socket)) as other:
            for entry in other.call("process.list", session=self._session)["processes"]:
                with contextlib.suppress(RpcError):
                    other.call("process.kill", process_id=entry["process_id"])

    def _aim(self):
        """The cell's builder, its reaper, a broker, a view or a keeper, and a command in it."""
        id = self._call("process.start", argv=["sleep", marker := next(self._markers)])
        while not (found := self.daemon.descendants("sleep", marker)):
            time.sleep(0.01)
        parents = found[0].parents()
        parents = parents[: parents.index(self.daemon.process)]
        return self.random.choice([*parents, *parents[-1].children()]), id["process_id"]

    def _sabotage(self, victim, process_id):
        self._excused.update(self._jobs)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        self._call("process.kill", process_id=process_id)

    def _resume(self):
        """The connection is lost. If it is read to its end first, no result may be missing."""
        orderly = self.random.random() < 0.6
        if orderly:
            self._client.handlers.clear()
            self._client.socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(EOFError):
                while True:
                    self._client.pump()
        self._excused.update(self._jobs)
        for id in [id for id in self._jobs if self._client.has(id)]:
            self._settle(id)
        own = [id for id, owner in self._owners.items() if owner == self._session]
        owed = {call for id in own for call in self._calls[id]}
        self._drop()
        self._connect()
        resumed = self._call("session.resume")
        self._note(resumed["results"])
        awaited = owed if orderly else owed & set(resumed["calls"])
        while True:
            events, self._client.events = self._client.events, []
            self._note(event["result"] for event in events if event["type"] == "call.result")
            if not (missing := awaited - self.outcomes.keys()):
                return
            assert missing <= set(resumed["calls"]), f"results were lost: {missing}"
            self._client.pump()

    def _close(self):
        self._excused.update(self._jobs)
        self._call("session.close")
        self._serve(PATIENCE)
        assert not self._jobs
        self._leave()

    def _leave(self):
        self._drop()
        self._session = None

    def _drop(self):
        self._client.close()
        for table in (self._jobs, self._calls, self._owners, self._excused):
            table.clear()
