"""What a provider would refuse, and with it the whole request."""

import base64
import io
import json
import os
import re

import jsonschema_rs
import pytest
from PIL import Image

from harness import NO_USER_NAMESPACES
from pictures import picture

PAIR = {"type": "array", "items": [{"type": "number"}, {"$ref": "#/properties/pair/items/0"}]}
SCHEMA = {
    "properties": {
        "list": {"type": "array"},
        "pair": {**PAIR, "additionalItems": False},
        "filter[id]": {"type": "object", "properties": {"$top": {"type": "integer"}}},
        "filter_id": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "free": {"type": "object"},
    },
    "required": ["filter[id]"],
    "anyOf": [{"$ref": "#/$defs/named"}, {"required": ["list"]}],
    "$defs": {"named": {"properties": {"name": {"pattern": "^\\p{L}+$"}}, "required": ["name"]}},
}


def nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from nodes(inner)


@pytest.mark.parametrize("format", ["responses", "chat", "anthropic", "mcp"])
def test_a_schema_is_rewritten_and_its_arguments_mapped_back(open_session, kit, echo, format):
    session = open_session(dynamic_tools=[kit.tool("odd", parameters=SCHEMA)])
    step = session.call("step.open", format=format)
    [shown] = (node for node in nodes(step["tools"][-1]) if "free" in node.get("properties", ()))
    assert "anyOf" not in shown and "name" in shown["properties"]
    assert all(isinstance(n["items"], dict) for n in nodes(shown) if n.get("type") == "array")
    [name] = shown["required"]
    [top] = shown["properties"][name]["properties"]
    assert format == "responses" or re.fullmatch(r"[\w.-]+", name + top)

    same = {"list": [], "pair": [1, 2], "filter_id": 1, "free": {name: 0}}
    validator = jsonschema_rs.Draft202012Validator(shown)
    for wrong in ({}, {"pair": [1, "b"]}, {"pair": [1, 2, 3]}, {"filter_id": 0}):
        arguments = {**same, name: {top: 5}, **wrong}
        result = session.tool("odd", json.dumps(arguments), step=step["step"])
        assert validator.is_valid(arguments) == (result["status"] == "completed") == (not wrong)
    assert [call["arguments"] for call in echo] == [{**same, "filter[id]": {"$top": 5}}]


def test_a_careless_schema_with_one_meaning_keeps_its_tool(open_session, kit, echo):
    properties = {
        "a[0]": {"type": "integer", "required": True, "description": None},
        "b": {"type": "object", "properties": None, "required": None, "default": None},
    }
    schema = {"type": "object", "properties": properties, "required": None}
    session = open_session(dynamic_tools=[kit.tool("odd", parameters=schema)])
    step = session.call("step.open", format="anthropic")
    shown = {"a_0": {"type": "integer"}, "b": {"type": "object", "default": None, "properties": {}}}
    assert step["tools"][-1]["input_schema"] == schema | {"properties": shown, "required": ["a_0"]}
    for arguments in ({}, {"a_0": "1"}):
        session.tool("odd", arguments, step=step["step"])
    assert [call["arguments"] for call in echo] == [{"a[0]": 1}]


def test_search_gives_rewritten_schemas(open_session, kit):
    session = open_session(dynamic_tools=[kit.tool("odd", parameters=SCHEMA, exposure="deferred")])
    [found] = session.tool("tool_search", {"query": "odd"})["tools"]
    assert found["parameters"]["properties"]["list"]["items"] == {}


def view(session, workspace, data, format="anthropic"):
    (workspace / "image").write_bytes(data)
    step = session.call("step.open", format=format)["step"]
    return session.tool("view_image", {"path": "image"}, step=step)


def decoded(result):
    data = base64.b64decode(result["output"][0]["image_url"].partition(",")[2])
    image = Image.open(io.BytesIO(data))
    image.load()
    return image, len(data)


@pytest.mark.parametrize("format", ["png", "jpeg", "gif", "webp"])
def test_a_truncated_image_is_refused(session, workspace, format):
    whole = picture(format, (300, 200))
    assert decoded(view(session, workspace, whole))[0].size == (300, 200)
    for length in (16, len(whole) // 2, len(whole) - 1):
        result = view(session, workspace, whole[:length])
        assert result["status"] == "failed" and "cut short" in result["output"]


@pytest.mark.parametrize("wrapper", [(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"])
def test_a_tall_image_is_scaled(shared_daemons, workspace, wrapper):
    session = shared_daemons(wrapper).session(cwd=str(workspace))
    result = view(session, workspace, picture("png", (128, 9000)))
    assert decoded(result)[0].size == (28, 2000)
    assert "128 by 9000" in result["output"][1]["text"]
    session.client.close()


def test_heavy_and_animated_images(session, workspace):
    noise = io.BytesIO()
    Image.frombytes("RGB", (1200, 1200), os.urandom(1200 * 3600)).save(noise, "png")
    assert decoded(view(session, workspace, noise.getvalue()))[1] < 3.75 * 2**20
    animation = picture("gif", (9, 9), save_all=True, append_images=[Image.new("RGB", (9, 9))])
    assert decoded(view(session, workspace, animation, "responses"))[0].format == "PNG"


def test_a_damaged_comment_does_not_cost_the_image(session, workspace):
    whole = picture()
    damaged = whole[:33] + b"\0\0\0\1tEXtx0000" + whole[33:]
    assert decoded(view(session, workspace, damaged))[1] == len(whole)
