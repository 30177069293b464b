"""view_image, update_plan and request_user_input."""

import base64
import json
import os

import pytest

from harness import UNPRIVILEGED
from pictures import PNG, picture

OPTIONS = [{"label": "Yes", "description": "Go on."}]
QUESTION = {"id": "go", "header": "Go", "question": "Go on?", "options": OPTIONS}


@pytest.mark.parametrize(
    ("format", "data"),
    [
        ("png", PNG),
        ("jpeg", picture("jpeg")),
        ("gif", picture("gif")),
        ("webp", picture("webp")),
    ],
    ids=range(4),
)
def test_an_image_is_known_by_its_content(session, workspace, format, data):
    (workspace / "é.txt").write_bytes(data)
    url = f"data:image/{format};base64,{base64.b64encode(data).decode()}"
    result = session.tool("view_image", {"path": "é.txt"})
    assert result["item"]["output"] == [{"type": "input_image", "image_url": url, "detail": "high"}]


@pytest.mark.parametrize("wrapper", [(), UNPRIVILEGED], ids=["as_is", "unprivileged"])
@pytest.mark.parametrize("path", ["secret.png", "link.png"])
def test_the_sandbox_judges_the_read(shared_daemons, workspace, wrapper, path):
    (workspace / "secret.png").write_bytes(PNG)
    (workspace / "link.png").symlink_to("secret.png")

    def view(profile):
        session = shared_daemons(wrapper).session(cwd=str(workspace), profile=profile)
        result = session.tool("view_image", {"path": path})
        session.call("session.close")
        return result

    denied = view({"extends": "workspace", "files": {"deny": ["secret.png"]}})
    assert denied["status"] == "failed" and "Permission denied" in denied["output"]
    assert view("danger-full-access")["status"] == "completed"


def test_an_image_in_the_sessions_own_tmp_is_found(session, workspace):
    (workspace / "a.png").write_bytes(PNG)
    session.output("mv a.png /tmp/corral-test-plot.png")
    assert (
        session.tool("view_image", {"path": "/tmp/corral-test-plot.png"})["status"] == "completed"
    )


def test_what_is_no_image_is_refused(session, workspace):
    (workspace / "text.png").write_text("hello")
    (workspace / "huge.png").write_bytes(PNG)
    os.truncate(workspace / "huge.png", 1 << 30)
    os.mkfifo(workspace / "pipe")
    for path, said in (
        ("text.png", "not a PNG"),
        ("huge.png", "larger than 20 MiB"),
        ("missing", "No such file"),
        (".", "Is a directory"),
        ("pipe", "Not a regular file"),
        ("/dev/zero", "Not a regular file"),
        ("a\0b", "NUL"),
    ):
        result = session.tool("view_image", {"path": path})
        assert result["status"] == "failed" and said in result["output"]


def test_detail_depends_on_the_model(session, workspace, kit):
    (workspace / "a.png").write_bytes(PNG)
    arguments = {"path": "a.png", "detail": "original"}
    assert "detail" not in session.tool("view_image", arguments)["output"][0]
    assert "detail" not in kit.schema(session, "view_image")["properties"]
    session.call("session.update", provider={"image_details": ["high", "original"]})
    assert session.tool("view_image", arguments)["output"][0]["detail"] == "original"
    assert "detail" in kit.schema(session, "view_image")["properties"]
    session.call("session.update", provider={"images": False})
    assert "view_image" not in kit.names(session)


def test_a_plan_reaches_the_client(session, client):
    for bad in ({"status": "done"}, {}):
        arguments = json.dumps({"plan": [{"step": "Test", **bad}]})
        assert session.tool("update_plan", arguments)["output"].startswith("failed to parse")
    plan = [{"step": "Test", "status": "in_progress"}]
    arguments = {"plan": [plan[0] | {"unknown": 2**70}], "explanation": "Why"}
    result = session.tool("update_plan", json.dumps(arguments))
    event = client.event("plan.update")
    assert (result["output"], event["plan"], event["explanation"]) == ("Plan updated", plan, "Why")


def test_the_schema_library_is_loaded_only_for_an_outside_tool(start_daemon, kit):
    session = (daemon := start_daemon()).session()

    def loaded():
        return any("jsonschema_rs" in mapped.path for mapped in daemon.process.memory_maps())

    assert session.tool("update_plan", {"plan": []})["status"] == "completed"
    assert not loaded()
    session.call("session.update", dynamic_tools=[kit.tool("own")])
    assert loaded()


@pytest.fixture
def asking(open_session):
    return open_session(features={"request_user_input": True})


def test_a_question_holds_up_only_its_own_response(asking, client, kit, workspace):
    sent = kit.dispatch(
        asking,
        kit.call("ask", "request_user_input", {"questions": [QUESTION]}),
        kit.call("next", "exec_command", {"cmd": "touch next"}),
    )
    id, method, params = client.request()
    assert (method, params["questions"]) == ("input.request", [QUESTION])
    assert asking.output("ls") == ""
    answer = {"answers": {"go": {"answers": ["Yes"]}}}
    client.reply(id, answer)
    assert json.loads(client.answer(sent)["items"][0]["output"]) == answer
    assert (workspace / "next").exists()


def test_questions_and_answers_that_go_wrong(asking, client):
    for questions in ([], [QUESTION] * 4, [{"id": "go"}]):
        assert asking.tool("request_user_input", {"questions": questions})["status"] == "failed"
    for answer in ("Yes", {"answers": {b"go": "Yes"}}):
        sent = asking.begin("request_user_input", {"questions": [QUESTION]})
        client.reply(client.request()[0], answer)
        assert "the client's answer" in client.answer(sent)["output"]
    sent = asking.begin("request_user_input", {"questions": [QUESTION]}, "ask")
    client.request()
    asking.call("tool.cancel", call_id="ask")
    assert client.answer(sent)["status"] == "aborted"
    assert asking.tool("update_plan", {"plan": []})["status"] == "completed"
