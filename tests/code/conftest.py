import itertools
import json
from collections import namedtuple

import pytest

from harness import Session

Ran = namedtuple("Ran", "status texts result")
TOOLS = [{"name": "alone"}, {"name": "shared", "parallel": True}]


class Scripts(Session):
    """A session in code mode."""

    freeform = True
    _ids = itertools.count(1)

    def launch(self, source, call_id=None, pragma=None, **params):
        source = f"// @exec: {json.dumps(pragma)}\n{source}" if pragma else source
        call_id = call_id or f"script-{next(self._ids)}"
        params |= {"input": source} if self.freeform else {"arguments": {"input": source}}
        return self.send("tool.call", call_id=call_id, name="exec", **params)

    def read(self, request):
        result = self.client.answer(request)
        output = result["output"]
        texts = [output] if isinstance(output, str) else [i.get("text", i) for i in output]
        return Ran(texts[0].partition("\n")[0], texts[1:], result)

    def script(self, source, **params):
        return self.read(self.launch(source, **params))

    def texts(self, source, **params):
        ran = self.script(source, **params)
        assert ran.status == "Script completed", ran
        return ran.texts

    def value(self, expression):
        return json.loads(self.texts(f"text(JSON.stringify({expression}))")[0])

    def error(self, source):
        ran = self.script(source)
        assert ran.status == "Script failed", ran
        assert ran.texts[-1].startswith("Script error:\n")
        return ran.texts[-1].removeprefix("Script error:\n")

    def background(self, source):
        """The cell ID of a script that has begun, and is still running."""
        ran = self.script(f"yield_control(); {source}")
        assert ran.status.startswith("Script running with cell ID "), ran
        return ran.status.split()[-1]

    def wait(self, cell_id, **arguments):
        arguments = {"cell_id": cell_id, "yield_time_ms": 60_000, **arguments}
        return self.read(self.begin("wait", arguments))

    def asked(self):
        """How many requests the client has open, once the daemon has settled."""
        for _ in range(10):
            self.client.call("hello")
        return len(self.client.requests)


@pytest.fixture
def open_scripts(daemon, workspace):
    opened = []

    def open(daemon=daemon, **settings):
        settings = {"cwd": str(workspace), "code_mode": "on", "dynamic_tools": TOOLS, **settings}
        session = daemon.session(**settings)
        opened.append(session.client)
        return Scripts(session.client, session.id)

    yield open
    for client in opened:
        client.close()


@pytest.fixture
def scripts(open_scripts):
    return open_scripts()


@pytest.fixture
def own_daemon(start_daemon):
    """For a test that writes config, or counts processes."""
    daemon = start_daemon()
    daemon.config.mkdir(parents=True, exist_ok=True)
    return daemon
