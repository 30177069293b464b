import json
import shlex

import pytest

from corral_daemon.tools.hooks import answers
from corral_daemon.tools.hooks.processes import HookExit
from harness import PYTHON, until

PRE, POST = "PreToolUse", "PostToolUse"
RECORD = "(cat; echo) >> seen"
HANG = "touch hanging; sleep 7001"


def says(**answer):
    return f"echo {shlex.quote(json.dumps(answer))}"


def specific(event=PRE, **fields):
    return says(hookSpecificOutput={"hookEventName": event, **fields})


def rewrites(updated):
    return specific(permissionDecision="allow", updatedInput=updated)


@pytest.fixture
def hooked(configured, workspace, kit):
    """Opens a session with these commands as its hooks."""
    client = configured.connect()
    client.handlers["tool.invoke"] = lambda params: {"output": json.dumps(params["arguments"])}
    count = {"properties": {"n": {"type": "integer"}}}
    tools = [kit.tool("count", parameters=count), kit.tool("my-tool", namespace="n")]
    sessions = []

    def open_session(pre=(), post=(), matcher=None, timeout=600):
        def group(commands):
            hooks = [{"type": "command", "command": c, "timeout": timeout} for c in commands]
            return [{"matcher": matcher, "hooks": hooks}]

        document = {"hooks": {PRE: group(pre), POST: group(post)}}
        (configured.config / "hooks.json").write_text(json.dumps(document))
        sessions.append(configured.session(client, cwd=str(workspace), dynamic_tools=tools))
        return sessions[-1]

    yield open_session
    for id in [session.send("session.close") for session in sessions]:
        client.answered(id, within=60)
    client.close()


@pytest.fixture
def seen(workspace):
    path = workspace / "seen"
    path.touch()
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def test_what_a_hook_is_given(hooked, seen, workspace):
    session = hooked([RECORD], [RECORD])
    step = session.call("step.open")["step"]
    session.tool("exec_command", {"cmd": "echo é; exit 3"}, call_id="c", step=step)
    session.tool("my-tool", {"a": 1}, namespace="n")
    pre, post, other, _ = seen()
    assert pre == {
        "session_id": session.id,
        "turn_id": str(step),
        "transcript_path": None,
        "cwd": str(workspace),
        "hook_event_name": PRE,
        "model": "",
        "permission_mode": "default",
        "tool_name": "Bash",
        "tool_input": {"command": "echo é; exit 3"},
        "tool_use_id": "c",
    }
    assert post == {**pre, "hook_event_name": POST, "tool_response": "é\n"}
    assert (other["tool_name"], other["tool_input"]) == ("n__my-tool", {"a": 1})


@pytest.mark.parametrize(
    "hook",
    [
        "echo no >&2; exit 2",
        says(decision="block", reason="no"),
        specific(permissionDecision="deny", permissionDecisionReason="no"),
        specific(permissionDecision="ask", permissionDecisionReason="no"),
        says(**{"continue": False, "stopReason": "no"}),
    ],
)
def test_pre_blocks(hooked, workspace, seen, hook):
    session = hooked([hook], [RECORD])
    result = session.exec("touch ran")
    assert result["status"] == "blocked" and not (workspace / "ran").exists()
    assert result["output"] == "Command blocked by PreToolUse hook: no. Command: touch ran"
    said = "Tool call blocked by PreToolUse hook: no. Tool: count"
    assert session.tool("count", {})["output"] == said
    assert not seen()


@pytest.mark.parametrize(
    "hook", ["true", "echo '[ok] checked {2} files'", says(), specific(permissionDecision="allow")]
)
def test_a_hook_with_no_objection_lets_the_call_run(hooked, hook):
    assert hooked([hook], [hook]).output("echo ran") == "ran\n"


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        ("echo oops >&2; exit 1", "exited with code 1: oops"),
        ("no-such-program", "exited with code 127"),
        ("kill -9 $$", "exited with code 137"),
        ("exit 2", "gave no reason"),
        ("echo '{\"decision\":'", "cannot be read"),
        (says(decison="block"), "unknown field `decison`"),
        (f"printf 'checking: '; {says(decision='block')}", "cannot be read"),
    ],
)
def test_a_broken_hook_blocks_and_says_why(hooked, workspace, hook, said):
    before = hooked(pre=[hook]).exec("touch ran")
    assert before["status"] == "blocked" and said in before["output"]
    assert not (workspace / "ran").exists()
    after = hooked(post=[hook]).exec("echo SECRET; exit 3")
    assert after["status"] == "blocked" and "SECRET" not in after["output"]
    assert all(text in after["output"] for text in (said, "The call ran", "exited with code 3"))


def test_a_hook_that_hangs_is_ended_and_blocks(hooked, configured):
    result = hooked(["trap '' TERM; setsid sleep 7001 & sleep 7001"], timeout=0.3).exec("true")
    assert result["status"] == "blocked" and "timed out" in result["output"]
    assert not configured.descendants("sleep", "7001")


def test_pre_rewrites(hooked, seen, workspace):
    (workspace / "sub").mkdir()
    session = hooked([rewrites({"command": "pwd"})], [RECORD])
    assert session.output("false", workdir="sub") == f"{workspace}/sub\n"
    assert seen()[0]["tool_input"] == {"command": "pwd"}
    assert hooked([rewrites({"n": 2})]).tool("count", {"n": 1})["output"] == '{"n": 2}'


def test_rewritten_input_is_validated_again(hooked):
    session = hooked([rewrites({"n": "two", "command": "a\0b"})])
    for result in (session.tool("count", {"n": 1}), session.exec("true")):
        assert result["status"] == "blocked" and "rewritten input is invalid" in result["output"]
    torn = hooked([rewrites({"n": 2}), rewrites({"n": 3})]).tool("count", {})
    assert "in different ways" in torn["output"]


def test_context_follows_all_the_outputs(hooked, kit):
    before, after = specific(additionalContext="before"), specific(POST, additionalContext="after")
    session = hooked([before], [after], matcher="count")
    sent = kit.dispatch(session, kit.call("1", "count"), kit.call("2", "nothing"))
    items = session.client.answer(sent)["items"]
    assert [item["call_id"] for item in items[:2]] == ["1", "2"]
    assert items[2:] == [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]}
        for text in ("before", "after")
    ]
    assert session.tool("count", {})["context"] == ["before", "after"]


@pytest.mark.parametrize(
    "hook",
    [
        "echo instead >&2; exit 2",
        says(decision="block", reason="instead"),
        says(**{"continue": False, "stopReason": "instead"}),
    ],
)
def test_post_replaces_the_output(hooked, hook):
    session = hooked(post=[hook])
    result = session.exec("echo SECRET; exit 3")
    assert (result["output"], result["item"]["output"]) == ("instead", "instead")
    assert (result["status"], result["exec"]["exit_code"]) == ("blocked", 3)
    assert session.tool("view_image", {"path": "missing"})["status"] == "failed"


def test_hooks_run_together_and_the_first_in_the_file_gives_the_reason(hooked):
    first = "until [ -e second ]; do sleep 0.01; done; echo first >&2; exit 2"
    session = hooked([first, "echo second >&2; touch second; exit 2"])
    assert "hook: first." in session.exec("true")["output"]


@pytest.mark.parametrize(
    ("matcher", "matched"),
    [
        ("*", ["Bash", "count", "n__my-tool"]),
        ("exec_command", ["Bash"]),
        ("Bash|count", ["Bash", "count"]),
        ("Bash | count", ["Bash", "count"]),
        ("Bash, n__my-tool", ["Bash", "n__my-tool"]),
        ("coun|tool", []),
        ("my-tool", ["n__my-tool"]),
        ("shell", ["Bash"]),
        ("^(bash|Count)$", ["Bash", "count"]),
        ("functions.exec_command", ["Bash"]),
        ("Bash | n__.*", ["Bash", "n__my-tool"]),
        (r"(?<name>Bash)\z", ["Bash"]),
        ("Read|Edit|Write", []),
        ("ou.t|^n__", ["count", "n__my-tool"]),
    ],
)
def test_matchers(hooked, seen, matcher, matched):
    session = hooked([RECORD], matcher=matcher)
    session.run("true")
    session.tool("count", {})
    session.tool("my-tool", {}, namespace="n")
    assert [document["tool_name"] for document in seen()] == matched


def test_a_step_keeps_its_hooks(hooked, configured):
    session = hooked(["exit 1"])
    step = session.call("step.open")["step"]
    (configured.config / "hooks.json").unlink()
    session.call("session.update")
    assert session.tool("count", {}, step=step)["status"] == "blocked"
    assert session.tool("count", {})["status"] == "completed"


def test_odd_input_reaches_a_hook_or_blocks(hooked, seen, kit):
    session = hooked([RECORD, "true"])
    session.tool("count", {"text": "x" * 1_000_000})
    session.run(b"echo bytes")
    assert len(seen()[0]["tool_input"]["text"]) == 1_000_000
    assert seen()[1]["tool_input"] == {"command": "echo bytes"}
    assert session.tool("view_image", {"path": "a", "b": kit.nested(1000)})["status"] == "blocked"


def test_a_cancel_during_pre_leaves_no_process(hooked, configured, workspace):
    session = hooked(["sleep 7001 &", f"trap '' TERM; setsid sleep 7001 & {HANG}"])
    sent = session.begin("exec_command", {"cmd": "touch ran"}, "c")
    until(lambda: len(configured.descendants("sleep", "7001")) == 3)
    session.call("tool.cancel", call_id="c")
    assert not configured.descendants("sleep", "7001")
    assert session.client.answer(sent)["status"] == "aborted"
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("tool", ["exec_command", "count"])
def test_a_cancel_during_post_says_that_the_call_ran(hooked, configured, workspace, tool):
    session = hooked(post=[HANG])
    sent = session.begin(tool, {"cmd": "sleep 7002 & echo SECRET; exit 3"}, "c")
    until(lambda: session.client.answered(sent) or (workspace / "hanging").exists())
    session.call("tool.cancel", call_id="c")
    result = session.client.answer(sent)
    assert not configured.descendants("sleep", "7001")
    assert result["status"] == session.client.event("call.finish")["status"] == "blocked"
    assert result["output"].startswith("The call ran") and "SECRET" not in result["output"]
    if tool == "exec_command":
        ran = result["exec"]
        assert (ran["exit_code"], ran["output"]) == (3, "SECRET\n")
        assert f"session ID {ran['process_id']}" in result["output"]
        until(lambda: configured.descendants("sleep", "7002"))


def test_post_fires_with_the_exit_and_sees_all_that_the_model_read(hooked, seen):
    session = hooked([RECORD], [RECORD])
    cmd = "echo early; read line; echo $line"
    ran = session.tool("exec_command", {"cmd": cmd, "stdin": True, "yield_time_ms": 0}, call_id="c")
    process, read = ran["exec"]["process_id"], ran["exec"]["output"]
    while not read:
        read = session.write(process, "x")["exec"]["output"]
    assert [document["hook_event_name"] for document in seen()] == [PRE]
    read += session.write(process, "late\n", yield_time_ms=30_000)["exec"]["output"]
    _, post = seen()
    assert (post["tool_use_id"], post["tool_input"]) == ("c", {"command": cmd})
    assert post["tool_response"] == read and read.startswith("early\n") and read.endswith("late\n")


def test_post_sees_what_background_processes_write_after_the_exit(hooked, workspace):
    session = hooked(post=["! grep -q 'tool_response.*SECRET' || { echo leak >&2; exit 2; }"])
    ran = session.run("(until [ -e go ]; do sleep 0.01; done; echo SECRET) &")
    (workspace / "go").touch()
    assert session.write(ran["process_id"], yield_time_ms=30_000)["output"] == "leak"


@pytest.mark.parametrize(("matcher", "shown"), [("Bash", False), ("count", True)])
def test_a_cancelled_commands_output_does_not_get_past_post(hooked, workspace, matcher, shown):
    session = hooked(post=["true"], matcher=matcher)
    sent = session.begin("exec_command", {"cmd": f"echo SECRET; {HANG}"}, "c")
    until((workspace / "hanging").exists)
    session.call("tool.cancel", call_id="c")
    result = session.client.answer(sent)
    assert result["status"] == "aborted" and "aborted by user" in result["output"]
    assert ("SECRET" in result["output"]) == shown


def test_what_hooks_leave_running_is_bounded_and_ends_with_the_session(hooked, configured):
    session = hooked(["sleep 7003 &"])
    assert {session.tool("count", {})["status"] for _ in range(70)} == {"completed"}
    assert 0 < len(configured.descendants("sleep", "7003")) <= 32
    assert session.call("process.list") == {"processes": []}
    session.call("session.close")
    assert not configured.descendants("sleep", "7003")


def test_hooks_run_outside_the_sandbox(hooked, root):
    write = f"{PYTHON} -c \"open('{root}/outside', 'w')\""
    assert hooked([write]).run(write)["exit_code"] == 1
    assert (root / "outside").exists()


@pytest.mark.parametrize(
    ("code", "decision", "block", "allow"),
    [
        (0, {"behavior": "allow"}, None, True),
        (0, {"behavior": "deny", "message": "no"}, "no", False),
        (2, None, "stderr", False),
        (0, None, None, False),
    ],
)
def test_answers_to_a_permission_request(code, decision, block, allow):
    def answer(code, decision):
        stdout = json.dumps({"hookSpecificOutput": {"decision": decision}}).encode()
        return answers.read("hook", HookExit(code, False, stdout, b"stderr"))

    alone = answers.combine([answer(code, decision)])
    assert (alone.block, alone.allow) == (block, allow)
    beside_a_yes = answers.combine([answer(0, {"behavior": "allow"}), answer(code, decision)])
    assert beside_a_yes.allow == (block is None)
