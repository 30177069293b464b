import json
import shlex
import sys
from pathlib import Path

import pytest

from harness import until


def finish(scripts, name):
    id, _, params = scripts.client.request()
    assert params["name"] == name
    scripts.client.reply(id, {"output": name})


def test_a_commands_result(scripts):
    ran = scripts.value("await tools.exec_command({cmd: 'echo hello; exit 3'})")
    assert len(ran.pop("chunk_id")) == 6 and ran.pop("wall_time_seconds") > 0
    assert ran == {"exit_code": 3, "original_token_count": 2, "output": "hello\n"}
    source = """
        const {session_id} = await tools.exec_command({cmd: 'cat', stdin: true, yield_time_ms: 0});
        const input = {session_id, chars: 'in', close_stdin: true, yield_time_ms: 30000};
        text((await tools.write_stdin(input)).output)"""
    assert scripts.texts(source) == ["in"]


def test_a_script_gets_more_output_than_a_model(scripts):
    whole = scripts.value(
        "(await tools.exec_command({cmd: 'seq 50000'})).output.split('\\n').length"
    )
    assert whole == 50_001
    cut = scripts.value("await tools.exec_command({cmd: 'seq 50000', max_output_tokens: 10})")
    assert "tokens truncated" in cut["output"] and cut["original_token_count"] == 72_224


def test_failures_throw_a_string(scripts):
    scripts.client.handlers["tool.invoke"] = lambda _: {"output": "it broke", "success": False}
    assert scripts.value("await tools.alone().catch(e => e)") == "it broke"
    assert "missing required field `cmd`" in scripts.error("await tools.exec_command({})")
    assert "must be a JSON object" in scripts.error("await tools.exec_command('ls')")


def test_events_and_audit_name_the_parent(open_scripts, own_daemon):
    scripts = open_scripts(own_daemon)
    scripts.texts("await tools.exec_command({cmd: 'true'})", call_id="parent")
    assert [(event["call_id"], event["type"]) for event in scripts.client.events] == [
        ("parent", "call.start"),
        *(("parent/1.1", t) for t in ("call.start", "exec.begin", "exec.end", "call.finish")),
        ("parent", "call.finish"),
    ]
    assert [record["call_id"] for record in own_daemon.records(source="script")] == ["parent/1.1"]


def test_calls_keep_the_step_of_their_exec(scripts):
    step = scripts.call("step.open")["step"]
    scripts.call("session.update", dynamic_tools=[], profile="read-only")
    source = "text(typeof tools.alone); text((await tools.exec_command({cmd: '>f'})).exit_code)"
    assert scripts.texts(source, step=step) == ["function", "0"]
    assert scripts.texts(source) == ["undefined", "1"]


def test_calls_take_the_gate_in_order(scripts):
    names = ["shared", "shared", "alone", "shared"]
    request = scripts.launch(f"text(await Promise.all({names}.map(name => tools[name]())))")
    scripts.client.event("call.start", name="alone")
    for name, open in zip(names, (2, 1, 1, 1), strict=True):
        until(lambda open=open: scripts.asked() == open)
        finish(scripts, name)
    assert json.loads(scripts.read(request).texts[0]) == names


def test_calls_past_the_limit_wait_their_turn(scripts):
    request = scripts.launch(
        "text((await Promise.all(Array.from({length: 100}, () => tools.shared()))).length)"
    )
    until(lambda: scripts.asked() == 32)
    for _ in range(100):
        finish(scripts, "shared")
    assert scripts.read(request).texts == ["100"]


def test_exec_keeps_its_place_in_a_response(scripts, workspace):
    def command(call_id, cmd):
        arguments = json.dumps({"cmd": cmd})
        item = {"type": "function_call", "name": "exec_command", "arguments": arguments}
        return {**item, "call_id": call_id}

    scripts.client.handlers["tool.invoke"] = lambda _: {"output": ""}
    source = "await tools.alone(); await tools.exec_command({cmd: 'echo 2 >>log'})"
    items = [
        command("a", "sleep 0.3; echo 1 >>log"),
        {"type": "custom_tool_call", "call_id": "b", "name": "exec", "input": source},
        command("c", "echo 3 >>log"),
    ]
    scripts.call("step.dispatch", step=scripts.call("step.open")["step"], items=items)
    assert (workspace / "log").read_text() == "1\n2\n3\n"


def test_a_call_that_holds_the_gate_delays_neither_exec_nor_wait(scripts):
    cell = scripts.background("await tools.alone()")
    id, _, _ = scripts.client.request()
    assert scripts.texts("text('by')") == ["by"]
    assert scripts.wait(cell, terminate=True).status == "Script terminated"
    scripts.client.event("request.cancel", request=id)
    assert scripts.output("echo free") == "free\n"


def test_one_call_can_be_cancelled(scripts):
    request = scripts.launch("text(await tools.alone().catch(e => e))")
    scripts.call("tool.cancel", call_id=scripts.client.request()[2]["call_id"])
    assert scripts.read(request).texts[0].startswith("aborted by user")


@pytest.mark.parametrize("decision", ["approved", "denied", "abort"])
def test_approvals(open_scripts, workspace, decision):
    scripts = open_scripts(approval="untrusted")
    request = scripts.launch(
        "await tools.exec_command({cmd: 'touch made'}).catch(text); store('went on', true)"
    )
    id, method, _ = scripts.client.request()
    assert method == "approval.request"
    scripts.client.reply(id, {"decision": decision})
    ran = scripts.read(request)
    assert (workspace / "made").exists() == (decision == "approved")
    assert ("rejected by user" in str(ran.texts)) == (decision == "denied")
    assert (ran.result["status"] == "aborted") == (decision == "abort")
    assert scripts.value("!load('went on')") == (decision == "abort")


def test_hooks(open_scripts, own_daemon, workspace):
    def hook(command):
        return [{"matcher": "Bash", "hooks": [{"type": "command", "command": command}]}]

    note = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "additionalContext": "Mind."}}
    pre = f"grep -q touch && echo no >&2 && exit 2; echo {shlex.quote(json.dumps(note))}"
    post = "grep -q SECRET || exit 0; echo withheld >&2; exit 2"
    document = {"hooks": {"PreToolUse": hook(pre), "PostToolUse": hook(post)}}
    (own_daemon.config / "hooks.json").write_text(json.dumps(document))
    (workspace / "file").write_text("SECRET")
    ran = open_scripts(own_daemon).script("""
        for (const cmd of ['touch made', 'cat file', 'echo plain'])
            await tools.exec_command({cmd}).then(ran => text(ran.output), text)""")
    blocked = "Command blocked by PreToolUse hook: no. Command: touch made"
    assert ran.texts == [blocked, "withheld", "plain\n"]
    assert ran.result["context"] == ["Mind."]
    assert "SECRET" not in str(ran.result) and not (workspace / "made").exists()


def test_an_mcp_tool_gives_its_raw_result(open_scripts, own_daemon, root):
    tools = [{"name": "echo", "inputSchema": {"type": "object"}}]
    (root / "orders.json").write_text(json.dumps({"tools": tools}))
    args = json.dumps([str(Path(__file__).parents[1] / "mcp_client/mock_server.py"), str(root)])
    table = f'[mcp_servers.m]\ncommand = "{sys.executable}"\nargs = {args}\nrequired = true\n'
    (own_daemon.config / "config.toml").write_text(table)
    scripts = open_scripts(own_daemon)
    for failed in (False, True):
        raw = {"content": [], "structuredContent": {"n": 1}, "isError": failed}
        got = scripts.value(f"await tools.mcp__m__echo({json.dumps({'result': json.dumps(raw)})})")
        assert raw.items() <= got.items()
    assert "Promise<McpResult>" in str(scripts.value("ALL_TOOLS"))
    assert "refused" in scripts.error("await tools.mcp__m__echo({error: 'refused'})")


def test_hooks_see_exec_itself(open_scripts, own_daemon):
    hooks = [{"type": "command", "command": "grep -q SECRET || exit 0; echo no >&2; exit 2"}]
    group = [{"matcher": "exec", "hooks": hooks}]
    document = {"hooks": {"PreToolUse": group, "PostToolUse": group}}
    (own_daemon.config / "hooks.json").write_text(json.dumps(document))
    scripts = open_scripts(own_daemon)
    assert scripts.script("SECRET").status == "Tool call blocked by PreToolUse hook: no. Tool: exec"
    assert scripts.script("throw 'SEC' + 'RET'").result["output"] == "no"


@pytest.mark.parametrize("freeform", [True, False])
def test_apply_patch_takes_a_string(open_scripts, workspace, freeform):
    def patch(name):
        return f"*** Begin Patch\n*** Add File: {name}\n+made\n*** End Patch"

    scripts = open_scripts(provider={"freeform": freeform})
    scripts.freeform = freeform
    assert scripts.value(f"await tools.apply_patch({json.dumps(patch('a'))})") == {}
    command = json.dumps({"cmd": f"apply_patch <<'EOF'\n{patch('b')}\nEOF"})
    ran = scripts.value(f"await tools.exec_command({command})")
    assert ran["exit_code"] == 0 and ran["output"].endswith("files:\nA b\n")
    assert (workspace / "a").read_text() == (workspace / "b").read_text() == "made\n"
    assert "verification failed" in scripts.error("await tools.apply_patch('nonsense')")
    assert "one string" in scripts.error("await tools.apply_patch({})")
