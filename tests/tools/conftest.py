import json

import pytest


class Kit:
    """Builds what a client sends, and reads what it gets."""

    @staticmethod
    def tool(name, **fields):
        return {"name": name, "description": f"Does {name}.", **fields}

    @staticmethod
    def call(call_id, name, arguments=None, **fields):
        item = {"type": "function_call", "call_id": call_id, "name": name}
        return {**item, "arguments": json.dumps(arguments or {}), **fields}

    @staticmethod
    def names(session):
        return [entry.get("name", entry["type"]) for entry in session.call("step.open")["tools"]]

    @staticmethod
    def schema(session, name):
        menu = session.call("step.open")["tools"]
        return next(entry["parameters"] for entry in menu if entry.get("name") == name)

    @staticmethod
    def explain(session, name):
        return session.call("tool.explain", name=name)["tools"]

    @staticmethod
    def dispatch(session, *items):
        return session.send("step.dispatch", step=session.call("step.open")["step"], items=items)

    @staticmethod
    def asked(client):
        """The calls that the client has been asked to run, once the daemon has settled."""
        for _ in range(5):
            client.call("hello")
        return [params["call_id"] for _, _, params in client.requests]

    @staticmethod
    def finish(client, call_id, output="done"):
        while not (found := [r for r in client.requests if r[2]["call_id"] == call_id]):
            client.pump()
        client.requests.remove(found[0])
        client.reply(found[0][0], {"output": output, "success": True})

    @staticmethod
    def nested(depth, key="a"):
        value = {}
        for _ in range(depth):
            value = {key: value}
        return value


@pytest.fixture
def kit():
    return Kit


@pytest.fixture
def echo(client):
    """Makes every dynamic tool answer with its arguments. Holds the requests."""
    seen = []

    def answer(params):
        seen.append(params)
        return {"output": json.dumps(params["arguments"]), "success": True}

    client.handlers["tool.invoke"] = answer
    return seen


@pytest.fixture
def configured(shared_daemons):
    """A daemon whose config folder the test may write to."""
    daemon = shared_daemons(CORRAL_TEST="configured")
    daemon.config.mkdir(parents=True, exist_ok=True)
    yield daemon
    for path in daemon.config.iterdir():
        path.rmdir() if path.is_dir() else path.unlink()
