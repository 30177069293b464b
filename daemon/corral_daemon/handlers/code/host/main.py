"""Runs one script at a time, each in an engine of its own. protocol.py has the messages.

The engine's own time limit misses `while (1) await 0`, and forbids calls into Python. So the limit
is the kernel's: a timer that counts processor time only, and whose signal ends this process.
"""

import heapq
import importlib.util
import os
import resource
import select
import signal
import sys
import time
from collections import deque
from typing import Any, NoReturn

_MIB = 1 << 20
# Beside the engine's heap: the interpreter, and copies of the messages on their way.
_SPARE_BYTES = 384 * _MIB
# A host that has grown past this makes way for a new one, as freed memory may never go back.
_KEPT_KIB = 96 * 1024
_LONGEST_SLEEP = 3600.0
_OUT_OF_MEMORY = "InternalError: out of memory"
_STUCK = "the script awaits a promise that nothing is left to settle"


class Inbox:
    """The daemon's messages, as a kind and its JSON."""

    def __init__(self) -> None:
        self._open = bytearray()
        self.lines: deque[bytearray] = deque()

    def fill(self, seconds: float | None = None) -> None:
        if not select.select([0], [], [], seconds)[0]:
            return
        data = os.read(0, 1 << 16)
        if not data:
            os._exit(0)
        first, *others = data.split(b"\n")
        self._open += first
        for part in others:
            self.lines.append(self._open)
            self._open = bytearray(part)

    def take(self) -> tuple[str, str]:
        while not self.lines:
            self.fill()
        kind, _, body = self.lines.popleft().decode().partition(" ")
        return kind, body


class Script:
    """Made ahead of its source, so that the caller does not wait for the engine."""

    def __init__(self, host: "Host") -> None:
        self._host = host
        self._timers: list[tuple[float, int]] = []
        self._results: deque[str] = deque()
        self._engine = engine = host.quickjs.Context()
        for function in (self.send, self.ask, self.schedule, self.catalog, self.quit):
            engine.add_callable(f"host_{function.__name__}", function)
        controls = engine.eval(host.prelude)
        self._js = {
            name: controls(name)
            for name in ("begin", "watch", "settle", "due", "state", "fail", "ending")
        }

    def send(self, line: str) -> bool:
        data = line.encode()
        fits = len(data) < self._host.frame_bytes
        if fits:
            _write(data)
        return fits

    def ask(self, line: str) -> str | None:
        if not self.send(line):
            return None
        while True:
            kind, body = self._host.inbox.take()
            if kind == "answer":
                return body
            self._results.append(body)

    def schedule(self, id: int, milliseconds: float) -> None:
        heapq.heappush(self._timers, (time.monotonic() + milliseconds / 1000, id))

    def catalog(self) -> str:
        return self._host.catalog

    def quit(self) -> NoReturn:
        """The only way out of a script that no `catch` can stop."""
        _write(b'{"type":"End","error":null,"last":true}')
        os._exit(0)

    def run(self, request: str) -> None:
        engine, js = self._engine, self._js
        source = js["begin"](request, self._host.names)
        engine.set_memory_limit(self._host.memory_bytes)
        problem = None
        try:
            js["watch"](engine.module(source))
            self._loop()
        except self._host.quickjs.JSException as error:
            problem = str(error)
        except MemoryError:
            problem = _OUT_OF_MEMORY
        engine.set_memory_limit(self._host.memory_bytes + 16 * _MIB)  # Room to say what happened.
        if problem is None and js["state"]() == "idle":
            # With a full heap, the engine silently drops the job that would report the error.
            full = engine.memory()["malloc_size"] > self._host.memory_bytes - _MIB
            problem = _OUT_OF_MEMORY if full else _STUCK
        if problem is not None:
            js["fail"](problem)
        last = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _KEPT_KIB
        _write(js["ending"](last).encode())

    def close(self) -> None:
        """The engine refers to this object, and must not wait for the cycle collector."""
        del self._js, self._engine

    def _loop(self) -> None:
        js, inbox, timers = self._js, self._host.inbox, self._timers
        while True:
            while js["state"]() != "ended" and self._engine.execute_pending_job():
                pass
            if js["state"]() != "waiting":
                return
            if not (self._results or inbox.lines):
                wait = timers[0][0] - time.monotonic() if timers else _LONGEST_SLEEP
                inbox.fill(min(max(wait, 0), _LONGEST_SLEEP))
            if self._results or inbox.lines:
                js["settle"](self._results.popleft() if self._results else inbox.take()[1])
            elif timers and timers[0][0] <= time.monotonic():
                js["due"](heapq.heappop(timers)[1])()


class Host:
    def __init__(self, library: str, memory_bytes: int, frame_bytes: int) -> None:
        # By its path, so that the packages beside it need not be readable.
        spec = importlib.util.spec_from_file_location("_quickjs", library)
        assert spec and spec.loader
        self.quickjs: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.quickjs)
        with open(os.path.join(os.path.dirname(__file__), "prelude.js"), encoding="utf-8") as file:
            self.prelude = file.read()
        self.memory_bytes = memory_bytes
        self.frame_bytes = frame_bytes
        self.inbox = Inbox()
        self.names = self.catalog = "[]"

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for limit, wanted in (
            (resource.RLIMIT_AS, self.memory_bytes + _SPARE_BYTES),
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_FSIZE, 0),
            (resource.RLIMIT_NOFILE, 3),
        ):
            ceiling = resource.getrlimit(limit)[1]
            most = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
            resource.setrlimit(limit, (most, most))
        while True:
            script = Script(self)
            seconds, _, request = self._next_request().partition(" ")
            _write(b'{"type":"Started"}')
            signal.setitimer(signal.ITIMER_PROF, float(seconds))
            script.run(request)
            signal.setitimer(signal.ITIMER_PROF, 0)
            script.close()

    def _next_request(self) -> str:
        """Passes over the results that came too late for the last script."""
        while True:
            kind, body = self.inbox.take()
            if kind == "run":
                return body
            if kind == "names":
                self.names = body
            elif kind == "catalog":
                self.catalog = body


def _write(line: bytes) -> None:
    rest = memoryview(line + b"\n")
    while rest:
        rest = rest[os.write(1, rest) :]


if __name__ == "__main__":
    Host(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])).serve()
