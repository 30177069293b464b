"""Who sets the limits, and who cannot raise them."""

import pytest

from authority.tools import ESCALATED
from harness import RpcError, Session
from resources.tools import holding, met
from sandbox.tools import put


def shown(session):
    return {e["key"].removeprefix("limits."): e for e in session.call("policy.show")["limits"]}


@pytest.mark.parametrize(
    ("limits", "complaint"),
    [
        ({"memory": "lots"}, "such as 512MiB"),
        ({"memory": "4G"}, "such as 512MiB"),
        ({"memory": 4096}, "between 16MiB"),
        ({"memory": "9999999999TiB"}, "between 16MiB"),
        ({"tmp": -1}, "between 1MiB"),
        ({"processes": 0}, "limits.processes"),
        ({"processes": True}, "limits.processes"),
        ({"cpu_seconds": "1h"}, "limits.cpu_seconds"),
        ({"disk": "1GiB"}, "disk"),
        ({"extends": "danger-full-access", "tmp": "1GiB"}, "no /tmp of its own"),
    ],
)
def test_a_bad_limit_refuses_the_session(limited, limits, complaint):
    with pytest.raises(RpcError, match=complaint) as raised:
        limited(**limits)
    assert raised.value.code == "invalid_profile"


def test_the_top_layer_counts_and_policy_show_says_so(daemon, root):
    base = put(root / "base.toml", '[limits]\nmemory = "1GB"\nprocesses = 100')
    top = put(root / "top.toml", 'extends = "base.toml"\nlimits.memory = "1.5GiB"')
    lines = daemon.cli("policy", "show", "--profile", top).stdout.splitlines()
    rows = {row[0]: row[1:] for row in map(str.split, lines) if row and "limits." in row[0]}
    assert rows["limits.memory"][:3] == ["1536MiB", "active", f"{top}:"]
    assert rows["limits.processes"][:3] == ["100", "active", f"{base}:"]
    assert "default" in rows["limits.cpu_seconds"] and "default" in rows["limits.tmp"]


def test_no_grant_has_limits(limited):
    session = limited(memory="64MiB")
    with pytest.raises(RpcError, match="limits"):
        session.call("session.grant", grant={"limits": {"memory": "1GiB"}})
    session.call("session.grant", grant={"env": {"pass": ["A"]}})
    assert met(session.run(holding(100))) == "memory"


def test_limits_outlast_the_sandbox(open_session, client):
    client.handlers["approval.request"] = lambda request: {"decision": "approved"}
    limits = {"limits": {"memory": "64MiB"}}
    ran = open_session(profile=limits, approval="on-request").run(holding(100), **ESCALATED)
    assert (ran["sandbox"]["tier"], met(ran)) == ("none", "memory")
    unconfined = {"extends": "danger-full-access", **limits}
    for restricted in (False, True):
        session = open_session(profile=unconfined, restricted=restricted)
        assert met(session.run(holding(100))) == "memory"


@pytest.mark.parametrize("base", ["workspace", "danger-full-access"])
def test_a_child_is_held_to_its_parents_limits(open_session, client, base):
    runs = []
    client.handlers["agent.run"] = lambda request: runs.append(request) or {}
    parent = open_session(features={"collaboration": True}, profile=base)
    parent.tool("spawn_agent", {"task_name": "a", "message": "go"}, namespace="collaboration")
    child = Session(client, runs[0]["agent"])
    parent.call("session.update", profile={"extends": base, "limits": {"memory": "64MiB"}})
    with pytest.raises(RpcError, match="cannot change profile"):
        child.call("session.update", profile={"limits": {"memory": "1GiB"}})
    parent.call("session.update", profile=base)
    assert met(child.run(holding(100))) == "memory"


def test_the_administrator_caps_them(start_daemon, root):
    required = put(root / "required.toml", '[limits]\nmemory = "64MiB"\nprocesses = 4000000')
    daemon = start_daemon(CORRAL_REQUIREMENTS=str(required))
    for profile in ("workspace", "danger-full-access"):
        session = daemon.session(profile=profile)
        assert shown(session)["memory"]["origin"] == f"{required}: limits.memory"
        assert "default" in shown(session)["processes"]["origin"]
        assert met(session.run(holding(100))) == "memory"
    lower = daemon.session(profile={"limits": {"memory": "32MiB"}})
    assert shown(lower)["memory"]["value"] == "32MiB"
    with pytest.raises(RpcError, match=r"forbidden.*limits\.memory above 64MiB"):
        daemon.session(profile={"limits": {"memory": "65MiB"}})
