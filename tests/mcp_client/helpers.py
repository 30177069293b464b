import json

from harness import until


def menu(session):
    """A new step's MCP tools, by namespace and then by name."""
    return {
        entry["name"]: {tool["name"]: tool for tool in entry["tools"]}
        for entry in session.call("step.open")["tools"]
        if entry["type"] == "namespace"
    }


def listed(session, server="m"):
    """Waits, as a loaded machine may start a server too late for the first step."""
    return until(lambda: menu(session).get(f"mcp__{server}"))


def explained(session, name):
    return session.call("tool.explain", name=name)["tools"][0]


def begin(session, name="echo", arguments=None, server="m", **params):
    return session.begin(name, arguments or {}, namespace=f"mcp__{server}", **params)


def call(session, *args, **params):
    return session.client.answer(begin(session, *args, **params))


def text(result):
    assert result["status"] == "completed", result["output"]
    return result["output"][1]["text"]


def seen(session, *args, **params):
    """What the mock says that it was called with, and where it runs."""
    return json.loads(text(call(session, *args, **params)))
