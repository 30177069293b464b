"""Agent loops through the official clients, whose own objects go to `dispatch`."""

import base64
import json

import anthropic
import openai
import pytest
import trio

import corral
from harness import until
from pictures import PNG
from ways.model import Use, check, response


def turn_of(format, url, history, tools):
    """The response, and what the history gains by it."""
    options = {"base_url": url, "api_key": "none", "max_retries": 0}
    asked = {"model": "scripted", "tools": tools}
    if format == "anthropic":
        with anthropic.Anthropic(**options) as api:
            reply = api.messages.create(messages=history, max_tokens=100, **asked)
        return reply, [{"role": "assistant", "content": reply.content}]
    with openai.OpenAI(**options) as api:
        if format == "chat":
            reply = api.chat.completions.create(messages=history, **asked)
            return reply, [reply.choices[0].message]
        reply = api.responses.create(input=history, **asked)
        return reply, reply.output


@pytest.mark.parametrize("format", ["responses", "chat", "anthropic"])
def test_a_whole_loop(sdk_session, model, workspace, format):
    @corral.tool
    def greet(name: str | None) -> str:
        return f"hello, {name}"

    (workspace / "dot.png").write_bytes(PNG)
    session = sdk_session(tools=[greet])
    model.script = [
        [Use("exec_command", {"cmd": "echo $((6 * 7))"}), Use("missing", {})],
        [Use("view_image", {"path": "dot.png"}), Use("greet", {"name": None})],
        "Done.",
    ]
    history = [{"role": "user", "content": "Go."}]
    while True:
        step = session.step(format=format)
        reply, said = turn_of(format, model.url, history, step.tools)
        if not (outputs := step.dispatch(reply)):
            break
        history += said + outputs
    last = model.requests[-1]
    sent = last.get("messages") or last["input"]
    check(format, last["tools"], sent)
    assert not model.script and last["tools"] == model.requests[0]["tools"]
    for wanted in (
        "42\\n",
        "unsupported call: missing",
        "hello, None",
        base64.b64encode(PNG).decode(),
    ):
        assert wanted in json.dumps(sent)


def parsed(format, *uses):
    kind = {
        "responses": openai.types.responses.Response,
        "chat": openai.types.chat.ChatCompletion,
        "anthropic": anthropic.types.Message,
    }[format]
    return kind.model_validate(response(format, list(uses)))


PARTS = [
    ("responses", lambda reply: reply.output),
    ("responses", lambda reply: reply.model_dump()),
    ("chat", lambda reply: reply.choices[0]),
    ("chat", lambda reply: reply.choices[0].message),
    ("chat", lambda reply: reply.choices[0].message.tool_calls),
    ("chat", lambda reply: reply.model_dump()),
    ("anthropic", lambda reply: reply.content),
    ("anthropic", lambda reply: iter(reply.model_dump()["content"])),
]


@pytest.mark.parametrize(("format", "part"), PARTS)
def test_any_part_that_holds_the_calls_will_do(sdk_session, format, part):
    step = sdk_session().step(format=format)
    assert step.dispatch(part(parsed(format, Use("exec_command", {"cmd": "echo hi"}))))
    assert [result.exec.output for result in step.results] == ["hi\n"]
    assert step.dispatch(part(parsed(format))) == []


def test_a_number_too_large_for_the_wire_fails_only_its_call(sdk_session):
    step = sdk_session().step(format="anthropic")
    [message] = step.dispatch(parsed("anthropic", Use("exec_command", {"cmd": 10**30})))
    assert message["content"][0]["is_error"]


@pytest.mark.parametrize(
    ("format", "field", "ending"),
    [
        ("anthropic", "stop_reason", "max_tokens"),
        ("anthropic", "stop_reason", "schema_enforcement_failed"),
        ("responses", "status", "incomplete"),
        ("chat", "finish_reason", "length"),
        ("chat", "finish_reason", "insufficient_system_resource"),
    ],
)
def test_no_call_of_an_unfinished_response_runs(
    sdk_session, session, workspace, format, field, ending
):
    reply = parsed(format, *(Use("exec_command", {"cmd": f"touch {n}"}) for n in "ab"))
    ended = reply.choices[0] if format == "chat" else reply
    setattr(ended, field, ending)
    step = sdk_session().step(format=format)
    step.dispatch(reply)
    assert [ending in result.output for result in step.results] == [True, True]
    id = session.call("step.open", format=format)["step"]
    answer = session.call("step.dispatch", step=id, items=[ended.model_dump()])
    assert [result["status"] for result in answer["results"]] == ["failed", "failed"]
    assert not list(workspace.iterdir())


@pytest.mark.parametrize(
    ("format", "piece"),
    [
        ("responses", {"type": "response.created", "response": {}}),
        ("chat", {"object": "chat.completion.chunk", "choices": [{"delta": {}}]}),
        ("anthropic", {"type": "message_start", "message": {}}),
    ],
)
def test_a_stream_is_not_taken_for_a_finished_model(sdk_session, format, piece):
    with pytest.raises(ValueError, match="final response"):
        sdk_session().step(format=format).dispatch(iter([piece]))


def test_several_choices_are_not_all_run(sdk_session):
    reply = parsed("chat", Use("exec_command", {"cmd": "true"}))
    reply.choices *= 2
    with pytest.raises(ValueError, match="2 choices"):
        sdk_session().step(format="chat").dispatch(reply)


@pytest.mark.parametrize("format", ["responses", "chat", "anthropic"])
async def test_cancelling_a_dispatch_ends_all_its_calls(daemon, workspace, format):
    patch = "apply_patch <<'E'\n*** Begin Patch\n*** Add File: late\n+x\n*** End Patch\nE"
    sleep = {"cmd": "sleep 7351", "yield_time_ms": 30_000}
    reply = parsed(format, Use("exec_command", sleep), Use("exec_command", {"cmd": patch}))
    async with corral.aio.connect(daemon.socket, start=False) as client:
        session = await client.session(workspace)
        step = await session.step(format=format)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(step.dispatch, reply)
            await trio.to_thread.run_sync(until, lambda: daemon.descendants("sleep", "7351"))
            nursery.cancel_scope.cancel()
        assert not daemon.descendants("sleep", "7351")
        await session.exec("true")  # It queues behind the patch, if that is still to run.
        assert not (workspace / "late").exists()
