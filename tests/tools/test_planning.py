"""What is registered, and what the model sees."""

import msgpack
import pytest

from harness import RpcError

CORE = ["exec_command", "write_stdin", "apply_patch", "update_plan", "view_image"]
HOSTED = {"web_search": True}


def test_the_order_is_core_then_dynamic_then_hosted(open_session, kit):
    session = open_session(dynamic_tools=[kit.tool("z"), kit.tool("a")], provider=HOSTED)
    assert kit.names(session) == [*CORE, "z", "a", "web_search"]


def test_a_step_keeps_its_tools_through_an_update(open_session, kit, echo):
    session = open_session(dynamic_tools=[kit.tool("old")])
    step = session.call("step.open")["step"]
    session.call("session.update", dynamic_tools=[kit.tool("new")])
    assert session.tool("old", {}, step=step)["status"] == "completed"
    assert session.tool("new", {}, step=step)["output"] == "unsupported call: new"
    assert session.tool("old", {})["output"] == "unsupported call: old"
    assert session.tool("new", {})["status"] == "completed"


def test_a_queued_command_is_never_redirected(open_session, client, kit, root, workspace):
    (root / "other").mkdir()
    session = open_session(dynamic_tools=[kit.tool("slow")], env={"WHO": "old"})
    session.begin("slow", {}, "slow")
    queued = session.begin("exec_command", {"cmd": "echo $WHO $PWD"})
    session.call("session.update", cwd=str(root / "other"), env={"WHO": "new"})
    kit.finish(client, "slow")
    assert client.answer(queued)["exec"]["output"] == f"old {workspace}\n"
    assert session.output("echo $WHO $PWD") == f"new {root}/other\n"


def test_old_steps_are_released_unless_in_use(open_session, client, kit):
    session = open_session(dynamic_tools=[kit.tool("slow", parallel=True)])
    busy, idle = (session.call("step.open")["step"] for _ in range(2))
    session.begin("slow", {}, "slow", step=busy)
    latest = [session.call("step.open")["step"] for _ in range(16)]
    for step in (busy, latest[0]):
        assert session.call("step.dispatch", step=step, items=[]) == {"items": [], "results": []}
    kit.finish(client, "slow")
    client.event("call.finish")
    session.call("step.open")
    session.call("step.close", step=latest[-1])
    for step in (busy, idle, latest[-1]):
        with pytest.raises(RpcError, match="unknown_step"):
            session.call("step.dispatch", step=step, items=[])


def test_an_unchanged_menu_is_byte_identical(open_session, kit):
    tools = [kit.tool(n, namespace="n", exposure=e) for n in "ba" for e in ("deferred", "direct")]
    session = open_session(dynamic_tools=tools)
    menus = [session.call("step.open"), session.call("step.open")]
    session.call("session.update", linger=0)
    menus += [session.call("step.open"), open_session(dynamic_tools=tools).call("step.open")]
    assert len({msgpack.packb(menu["tools"]) for menu in menus}) == 1


def test_the_first_registration_wins(open_session, kit, echo):
    tools = [kit.tool("exec_command"), kit.tool("x"), kit.tool("x", namespace="functions")]
    session = open_session(dynamic_tools=[*tools, kit.tool("x", namespace="other")])
    assert kit.names(session) == [*CORE, "x", "other"]
    assert session.output("echo core") == "core\n"
    assert kit.explain(session, "exec_command")[1]["reason"] == "it lost a collision to core"
    (lost,) = (entry for entry in kit.explain(session, "x") if entry["state"] == "collision")
    assert "dynamic_tools[2]" in lost["origin"] and "dynamic_tools[1]" in lost["reason"]


def test_a_strict_collision_names_both_and_changes_nothing(open_session, kit):
    with pytest.raises(RpcError, match=r"tool_collision.*view_image.*core and the client"):
        open_session(dynamic_tools=[kit.tool("view_image")], strict_collisions=True)
    session = open_session(dynamic_tools=[kit.tool("x")], strict_collisions=True)
    with pytest.raises(RpcError, match=r"dynamic_tools\[0\].*dynamic_tools\[1\]"):
        session.call("session.update", dynamic_tools=[kit.tool("y"), kit.tool("y")])
    assert kit.names(session) == [*CORE, "x"]


@pytest.mark.parametrize(
    "fields", [{"name": "exec"}, {"name": "tool_search"}, {"name": "x", "namespace": "tool_search"}]
)
def test_a_displaced_tool_is_a_collision(open_session, kit, fields):
    tools = [fields, kit.tool("rare", exposure="deferred")]
    session = open_session(dynamic_tools=tools, code_mode="on")
    assert kit.explain(session, fields["name"])[-1]["state"] == "collision"
    with pytest.raises(RpcError, match=r"tool_collision.*core and the client"):
        session.call("session.update", strict_collisions=True)
    session.call("session.update", strict_collisions=True, code_mode="off", dynamic_tools=[fields])


@pytest.mark.parametrize(
    "fields",
    [
        {"parameters": {"type": "string"}},
        {"parameters": {"properties": {"a": {"type": "nonsense"}}}},
        {"parameters": {"properties": {"a": {"pattern": "("}}}},
        {"parameters": {"$ref": "#/$defs/missing"}},
        {"parameters": {"properties": {b"a": {}}}},
        {"parameters": {"default": b"bytes"}},
        {"parameters": {"default": float("nan")}},
        {"exposure": "sometimes"},
        {"namespace": "two words"},
        {"paralel": True},
    ],
)
def test_a_bad_tool_is_logged_and_skipped(open_session, kit, daemon, fields):
    logged = len(daemon.log())
    session = open_session(dynamic_tools=[kit.tool("a"), kit.tool("bad", **fields), kit.tool("b")])
    assert kit.names(session) == [*CORE, "a", "b"]
    assert kit.explain(session, "bad")[0]["state"] == "invalid"
    assert "bad" in daemon.log()[logged:]


def test_what_is_no_tool_at_all_is_skipped(open_session, kit):
    session = open_session(dynamic_tools=[None, 7, {}, {"name": kit.nested(1000)}, kit.tool("a")])
    assert kit.names(session) == [*CORE, "a"]


def test_allowed_tools_constrain_every_source(open_session, kit):
    tools = [kit.tool("a"), *(kit.tool(name, namespace=ns) for ns in "mn" for name in "xy")]
    allowed = ["view_image", "m.*", "n.x"]
    session = open_session(dynamic_tools=tools, provider=HOSTED, allowed_tools=allowed)
    view, m, n = session.call("step.open")["tools"]
    assert (view["name"], len(m["tools"]), len(n["tools"])) == ("view_image", 2, 1)
    assert session.exec("true")["output"] == "unsupported call: exec_command"
    assert kit.names(open_session(allowed_tools=[])) == []


def test_no_environment_means_no_tools_that_need_one(open_session, kit):
    session = open_session(environments=[])
    assert kit.names(session) == ["update_plan"]
    assert kit.explain(session, "exec_command")[0]["reason"] == "the step has no environment"


def test_several_environments_add_an_argument(open_session, session, kit, workspace):
    (workspace / "b").mkdir()
    several = open_session(environments=[{"id": "a"}, {"id": "b", "cwd": "b"}])
    for name in ("exec_command", "view_image"):
        assert "environment_id" not in kit.schema(session, name)["properties"]
        assert kit.schema(several, name)["properties"]["environment_id"]["enum"] == ["a", "b"]
    assert several.output("pwd") == f"{workspace}\n"
    assert several.output("pwd", environment_id="b") == f"{workspace}/b\n"
    assert "this step has a, b" in several.exec("pwd", environment_id="c")["output"]


def test_feature_switches(open_session, kit):
    off = {"shell": False, "apply_patch": False, "view_image": False, "update_plan": False}
    assert kit.names(open_session(features=off)) == []
    asking = open_session(features={**off, "request_user_input": True})
    assert kit.names(asking) == ["request_user_input"]
    assert "write_stdin" not in kit.names(open_session(one_shot=True))


def test_a_restricted_session_only_reads(open_session, session, kit, workspace):
    tools = [kit.tool("x"), kit.tool("y", exposure="deferred")]
    reviewer = open_session(restricted=True, dynamic_tools=tools, provider=HOSTED)
    assert kit.names(reviewer) == ["exec_command", "write_stdin", "view_image"]
    session.output("echo mine > f")
    assert reviewer.run("echo theirs > f")["exit_code"] != 0
    assert reviewer.output("cat f") == "mine\n"
    unconfined = open_session(restricted=True, profile="danger-full-access")
    assert unconfined.run("echo theirs > f")["exit_code"] != 0


def test_tool_search_comes_with_a_deferred_tool_and_displaces_a_namesake(open_session, kit):
    namesake, deferred = kit.tool("tool_search"), kit.tool("x", exposure="deferred")
    alone = open_session(dynamic_tools=[namesake])
    assert alone.call("step.open")["tools"][-1]["type"] == "function"
    both = open_session(dynamic_tools=[namesake, deferred])
    assert [entry["type"] for entry in both.call("step.open")["tools"][len(CORE) :]] == [
        "tool_search"
    ]
    assert [e["state"] for e in kit.explain(both, "tool_search")] == ["listed", "collision"]
    barred = open_session(dynamic_tools=[deferred], allowed_tools=["exec_command"])
    assert kit.names(barred) == ["exec_command"]


def test_a_model_that_cannot_search_is_shown_deferred_tools(open_session, kit):
    tools = [kit.tool("x", exposure="deferred"), kit.tool("y", exposure="hidden")]
    session = open_session(dynamic_tools=tools, provider={"tool_search": False})
    assert kit.names(session) == [*CORE, "x"]


def test_namespaces_merge(open_session, kit):
    tools = [
        kit.tool(name, namespace="n", namespace_description=about)
        for name, about in (("c", " "), ("a", "First."), ("b", "Second."))
    ]
    session = open_session(dynamic_tools=[tools[0], kit.tool("between"), *tools[1:]])
    merged, between = session.call("step.open")["tools"][len(CORE) :]
    assert (merged["type"], merged["name"], merged["description"]) == ("namespace", "n", "First.")
    assert [entry["name"] for entry in merged["tools"]] == ["a", "b", "c"]
    assert between == {
        "type": "function",
        "name": "between",
        "description": "Does between.",
        "strict": False,
        "parameters": {"type": "object", "properties": {}},
    }


@pytest.mark.parametrize(
    ("exposure", "state"),
    [
        ("direct", "listed"),
        ("direct_model_only", "listed"),
        ("deferred", "deferred"),
        ("deferred_model_only", "deferred"),
        ("code_mode_only", "code_mode_only"),
        ("hidden", "hidden"),
    ],
)
def test_exposure_decides_what_the_model_sees_and_calls(open_session, kit, echo, exposure, state):
    tools = [kit.tool("probe", exposure=exposure), kit.tool("other", exposure="deferred")]
    session = open_session(dynamic_tools=tools)
    assert kit.explain(session, "probe")[0]["state"] == state
    assert ("probe" in kit.names(session)) == (state == "listed")
    assert bool(session.tool("tool_search", {"query": "probe"})["tools"]) == (state == "deferred")
    expected = "{}" if state in ("listed", "deferred") else "unsupported call: probe"
    assert session.tool("probe", {})["output"] == expected


def test_web_search_is_listed_and_never_dispatched(open_session, kit):
    for mode, live in (("live", True), ("cached", False)):
        session = open_session(provider=HOSTED, web_search=mode)
        entry = session.call("step.open")["tools"][-1]
        assert entry == {"type": "web_search", "external_web_access": live}
        assert session.tool("web_search", {})["output"] == "unsupported call: web_search"
    assert kit.names(open_session(provider=HOSTED, web_search="disabled")) == CORE
    assert kit.names(open_session(web_search="live")) == CORE
    tools = [kit.tool("web_search")]
    supplied = open_session(provider=HOSTED, dynamic_tools=tools, strict_collisions=True)
    assert [entry["type"] for entry in supplied.call("step.open")["tools"][len(CORE) :]] == [
        "function"
    ]


def test_explain_covers_tools_that_are_not_there(open_session, kit):
    session = open_session(allowed_tools=["exec_command"])
    assert kit.explain(session, "nothing")[0]["state"] == "unknown"
    assert kit.explain(session, "view_image")[0]["state"] == "not_allowed"
    assert kit.explain(session, "request_user_input")[0]["state"] == "off"
    assert set(CORE) < {entry["name"] for entry in kit.explain(session, None)}
