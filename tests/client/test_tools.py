"""Functions as dynamic tools, the rest of the tool system in the SDK, and `corral tools`."""

import asyncio
import enum
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

import pytest
import trio

import corral
from pictures import URL


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


@dataclass
class Place:
    city: str
    floor: int = 0


@corral.tool(namespace="weather", parallel=True)
def forecast(place: Place, day: date, unit: Unit = Unit.CELSIUS, hours: int = 1) -> dict:
    """Tells the weather.

    It is never wrong.

    Args:
        place: Where.
        day: When.
    """
    return {"place": place, "weekday": day.isoweekday(), "unit": unit.name, "hours": hours}


def item(name, call_id="c", **arguments):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def test_the_menu_has_the_signature_and_the_docstring(client):
    step = client.session(tools=[forecast]).step()
    [[entry]] = [each["tools"] for each in step.tools if each.get("name") == "weather"]
    assert entry["description"] == "Tells the weather.\n\nIt is never wrong."
    properties = entry["parameters"]["properties"]
    assert entry["parameters"]["required"] == ["place", "day"]
    assert properties["day"] == {"type": "string", "format": "date", "description": "When."}
    assert (properties["unit"]["default"], properties["hours"]["default"]) == ("c", 1)


def test_arguments_are_converted_and_the_result_is_json(client):
    session = client.session(tools=[forecast])
    arguments = {"place": {"city": "Tromsø"}, "day": "2030-01-01", "unit": "k", "hours": 2.0}
    assert session.call("forecast", arguments, namespace="weather").output == (
        '{"place":{"city":"Tromsø","floor":0},"weekday":2,"unit":"KELVIN","hours":2}'
    )
    for name, bad in [("day", "soon"), ("place", {}), ("colour", "red")]:
        result = session.call("forecast", {**arguments, name: bad}, namespace="weather")
        assert result.status == "failed" and name in result.output
    assert forecast(Place("Oslo"), date(2030, 1, 1))["unit"] == "CELSIUS"


def test_what_a_function_can_return_or_raise(client):
    image = {"type": "input_image", "image_url": URL}
    content = [{"type": "input_text", "text": "look"}, image]

    @corral.tool
    def act(how: Literal["text", "none", "content", "odd", "raise", "exit"], path: Path = Path()):
        if how == "exit":
            raise SystemExit(3)
        results = {"text": path.suffix, "none": None, "content": corral.Content(content)}
        return {**results, "odd": object()}[how]

    session = client.session(tools=[act])
    for how, status, text in [
        ("text", "completed", ".py"),
        ("none", "completed", "null"),
        ("odd", "failed", "TypeError: a value of type object cannot be written as JSON"),
        ("raise", "failed", "KeyError: 'raise'"),
        ("exit", "failed", "SystemExit: 3"),
        ("content", "completed", "look"),
    ]:
        result = session.call("act", {"how": how, "path": "a/b.py"})
        assert (result.status, result.text) == (status, text)
    assert result.output == result.content == content


def test_a_function_that_cannot_be_a_tool_is_refused(client):
    def untyped(x): ...
    def starred(*x: int): ...
    def opaque(x: threading.Thread): ...
    async def awaited(): ...

    for function in (untyped, starred, opaque):
        with pytest.raises(TypeError, match=f"{function.__name__}: the parameter 'x'"):
            corral.tool(function)
    for option in ("exposure", "colour"):
        with pytest.raises(TypeError, match=option):
            corral.tool(awaited, **{option: "red"})
    with pytest.raises(TypeError, match=r"needs corral\.aio"):
        client.session(tools=[corral.tool(awaited)])
    with pytest.raises(TypeError, match="decorate it"):
        client.session(tools=[untyped])


def test_a_step_keeps_its_functions_through_an_update(client):
    session = client.session()
    session.update(tools=[corral.tool(lambda: "old", name="which")])
    old = session.step()
    session.update(tools=[corral.tool(lambda: "new", name="which")])
    assert session.step().dispatch([item("which")])[0]["output"] == "new"
    session.update(tools=[])
    assert session.call("which").status == "failed"
    assert old.dispatch([item("which")])[0]["output"] == "old"
    assert session.call("which", step=old.id).output == "old"


def test_declared_tools_still_reach_a_handler(client):
    session = client.session(tools=[forecast], dynamic_tools=[{"name": "raw"}])
    session.handle("tool.invoke", lambda request: {"output": request["name"]})
    assert session.call("raw").output == "raw"


def test_a_plain_function_hears_of_its_cancellation(client, until):
    calls = []

    @corral.tool
    def linger(call: corral.ToolCall):
        calls.append(call)
        call.cancelled.wait()

    session = client.session(tools=[linger])
    with ThreadPoolExecutor() as pool:
        dispatched = pool.submit(session.step().dispatch, [{**item("linger"), "signature": "s"}])
        [call] = until(lambda: calls)
        assert not call.cancelled.is_set()
        session.cancel("c")
    assert "aborted" in dispatched.result()[0]["output"] and call.cancelled.is_set()
    assert (call.session, call.call_id, call.extra) == (session.id, "c", {"signature": "s"})


def test_a_call_in_flight_is_run_again_after_a_resume(user, client, until):
    begun = threading.Event()

    @corral.tool(name="work")
    def stuck(call: corral.ToolCall):
        begun.set()
        call.cancelled.wait()

    events = []
    with ThreadPoolExecutor() as pool, corral.connect() as first:
        session = first.session(tools=[stuck], linger=60)
        pool.submit(session.call, "work")
        assert begun.wait(30)
    done = corral.tool(lambda: "done", name="work")
    with client.resume(session.id, tools=[done], on_event=events.append):
        [result] = until(lambda: [event.result for event in events if event.result])
    assert result.output == "done"


@pytest.mark.parametrize("library", [trio, asyncio], ids=["trio", "asyncio"])
def test_async_tools_run_and_are_cancelled(user, library):
    async def main():
        ended = library.Event()

        @corral.tool
        async def double(n: int):
            return n * 2

        @corral.tool
        def thread():
            return threading.current_thread() is not threading.main_thread()

        @corral.tool
        async def forever(call: corral.ToolCall):
            try:
                await session.cancel(call.call_id)
                await library.Event().wait()
            finally:
                ended.set()

        async with corral.aio.connect() as client:
            session = await client.session(tools=[double, thread, forever])
            assert (await session.call("forever")).status == "aborted"
            await ended.wait()
            assert (await session.call("double", {"n": 21})).output == "42"
            assert (await session.call("thread")).output == "true"

    trio.run(main) if library is trio else asyncio.run(main())


def test_plans_and_questions_are_typed(client):
    events = []
    session = client.session(
        on_event=events.append,
        on_input=lambda questions: {each.id: each.options[0].label for each in questions},
    )
    session.call("update_plan", {"plan": [{"step": "Look", "status": "pending"}]})
    assert [event.plan for event in events if event.plan] == [[corral.PlanStep("Look", "pending")]]

    session.update(features={"shell": False})
    options = [{"label": "Yes", "description": "Go on"}]
    question = {"id": "go", "header": "Go", "question": "Go on?", "options": options}
    answered = session.call("request_user_input", {"questions": [question]})
    assert json.loads(answered.output) == {"answers": {"go": "Yes"}}


def test_a_hooks_context_is_in_the_result(newcomer):
    answer = {"hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": "mind"}}
    hook = {"type": "command", "command": f"echo '{json.dumps(answer)}'"}
    config = newcomer.root / "home/.config/corral"
    config.mkdir(parents=True)
    (config / "hooks.json").write_text(json.dumps({"hooks": {"PostToolUse": [{"hooks": [hook]}]}}))
    with corral.connect() as client:
        assert client.session().call("exec_command", {"cmd": "true"}).context == ["mind"]


def test_a_process_starts_in_the_named_environment(user, client):
    (user.workspace / "other").mkdir()
    session = client.session(environments=[{"id": "a"}, {"id": "b", "cwd": "other"}])
    assert session.start(["pwd"], environment_id="b").read().data.endswith(b"/other\n")


def test_explaining_a_sessions_tools(user, client):
    hidden = corral.tool(lambda: "", name="secret", exposure="hidden", description="a\x1b[2J\nb")
    session = client.session(tools=[hidden])
    [info] = session.explain("secret")
    assert (info.name, info.state) == ("secret", "hidden")

    asked = "tools", "--session", session.id, "--explain", "secret"
    assert json.loads(user.corral(*asked, "--json").stdout) == {"tools": [vars(info)]}
    text = user.corral(*asked, text=True).stdout
    assert info.reason in text and r"a\x1b[2J" in text
    unknown = user.corral("tools", "--session", "nope")
    assert unknown.returncode == 1 and b"nope" in unknown.stderr


def test_corral_tools_uses_a_temporary_session(newcomer):
    listed = newcomer.corral("tools", cwd=newcomer.root / "home", text=True).stdout
    states = dict(row.split()[:2] for row in listed.splitlines())
    assert (states["exec_command"], states["request_user_input"]) == ("listed", "off")
    assert b"never registered" in newcomer.corral("tools", "--explain", "nope").stdout
    assert json.loads(newcomer.corral("status", "--json").stdout)["sessions"] == []


def test_status_counts_each_tools_calls(user, client):
    @corral.tool
    def divide(by: int):
        return 1 / by

    session = client.session(tools=[divide])
    for by in (0, 1, 2):
        session.call("divide", {"by": by})
    rows = [row.split(None, 4) for row in user.corral("status", text=True).stdout.splitlines()]
    [(_, calls, total, mean, outcomes)] = [row for row in rows if row[:1] == ["divide"]]
    assert (calls, outcomes.strip()) == ("3", "1 failed, 2 completed")
    assert total.endswith("s") and mean.endswith("s")
