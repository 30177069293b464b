import msgpack
import pytest

from corral_daemon.handlers.code.typescript import type_of

EXPOSURES = ("direct", "direct_model_only", "deferred", "code_mode_only", "hidden")
EXPOSED = [{"name": f"is_{exposure}", "exposure": exposure} for exposure in EXPOSURES]


def menu(session):
    return {entry.get("name", entry["type"]): entry for entry in session.call("step.open")["tools"]}


def test_it_is_off_by_default(session):
    assert not {"exec", "wait"} & menu(session).keys()
    result = session.call("tool.call", call_id="c", name="exec", input="text(1)")
    assert result["output"] == "unsupported custom tool call: exec"
    assert session.call("tool.explain", name="exec")["tools"][0]["reason"] == "code_mode is off"


def test_the_pair_stands_first_and_displaces_namesakes(open_scripts):
    scripts = open_scripts(dynamic_tools=[{"name": "exec"}, {"name": "wait"}])
    assert list(menu(scripts))[:3] == ["exec", "wait", "exec_command"]
    states = [t["state"] for t in scripts.call("tool.explain", name="wait")["tools"]]
    assert states == ["listed", "collision"]
    assert scripts.value("[typeof tools.exec, typeof tools.wait]") == ["undefined"] * 2


@pytest.mark.parametrize("mode", ["on", "only"])
def test_what_scripts_are_told_and_given(open_scripts, mode):
    scripts = open_scripts(code_mode=mode, dynamic_tools=EXPOSED)
    description = menu(scripts)["exec"]["description"]
    described = [e for e in EXPOSURES if f"tools.is_{e}(" in description]
    assert described == ["direct", "code_mode_only"]
    assert "  cmd: string;\n" in description and "  workdir?: string;\n" in description
    listed = {tool["name"]: tool["description"] for tool in scripts.value("ALL_TOOLS")}
    assert [e for e in EXPOSURES if f"is_{e}" in listed] == ["direct", "deferred", "code_mode_only"]
    assert listed["is_deferred"] == "tools.is_deferred(args: {}): Promise<unknown>;"
    assert scripts.value("Object.keys(tools)") == list(listed)


def test_only_leaves_the_model_what_scripts_cannot_call(open_scripts):
    scripts = open_scripts(code_mode="only", dynamic_tools=EXPOSED)
    assert list(menu(scripts)) == ["exec", "wait", "is_direct_model_only"]
    step = scripts.call("step.open")["step"]
    refused = scripts.tool("exec_command", {"cmd": "true"}, step=step)
    assert refused["output"] == "unsupported call: exec_command"
    source = "text((await tools.exec_command({cmd: 'echo script'})).output)"
    assert scripts.texts(source, step=step) == ["script\n"]
    assert scripts.output("echo program") == "program\n"
    assert scripts.tool("is_code_mode_only", {})["status"] == "failed"


def test_scripts_get_only_the_allowed_tools(open_scripts):
    assert open_scripts(allowed_tools=["shared"]).value("Object.keys(tools)") == ["shared"]


def test_the_menu_is_the_same_in_every_daemon(open_scripts, own_daemon):
    first, second = menu(open_scripts()), menu(open_scripts(own_daemon))
    assert msgpack.packb(first) == msgpack.packb(second)


def test_every_tool_has_a_name_of_its_own(open_scripts):
    names = [(None, "a-b"), (None, "a_b"), ("n", "x"), (None, "n__x"), (None, "3d")]
    scripts = open_scripts(dynamic_tools=[{"namespace": s, "name": name} for s, name in names])
    scripts.client.handlers["tool.invoke"] = lambda p: {"output": f"{p['namespace']} {p['name']}"}
    called = "await Promise.all(['a_b_2', 'a_b', 'n__x', 'n__x_2', '_3d'].map(n => tools[n]()))"
    assert scripts.value(called) == [f"{space} {name}" for space, name in names]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["integer", "null"]}, "number | null"),
        ({"enum": ["a", 1]}, '"a" | 1'),
        ({"items": {"anyOf": [{"type": "string"}, {"const": True}]}}, "Array<string | true>"),
        ({"type": "array", "prefixItems": [{"type": "string"}, True]}, "[string, unknown]"),
        ({"type": "object", "additionalProperties": {"type": "string"}}, "Record<string, string>"),
        (
            {"properties": {"a b": {"description": "One.\nTwo."}}, "required": ["a b"]},
            '{\n  // One.\n  // Two.\n  "a b": unknown;\n}',
        ),
        ({"$ref": "#/$defs/t", "$defs": {"t": {"items": {"$ref": "#/$defs/t"}}}}, "Array<unknown>"),
    ],
)
def test_types(schema, expected):
    assert type_of(schema) == expected


@pytest.mark.parametrize("keyword", ["prefixItems", "anyOf"])
def test_references_do_not_expand_without_end(keyword):
    levels = {
        str(n): {"type": "array", keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 30} for n in range(30)
    }
    assert len(type_of({"$ref": "#/$defs/0", "$defs": levels})) < 100_000
