"""exec_command's arguments, and the layout that models are trained on."""

import json

import pytest


def exited(code, tokens, text):
    return f"Process exited with code {code}\nOriginal token count: {tokens}\nOutput:\n{text}"


def cut(tokens, second_line, text):
    warning = f"Warning: truncated output (original token count: {tokens})"
    return exited(0, tokens, f"{warning}\n{second_line}\nFull output: PATH\n\n{text}")


def numbers(first, last):
    return "".join(f"{n}\n" for n in range(first, last + 1))


@pytest.mark.parametrize(
    ("cmd", "arguments", "expected"),
    [
        ("echo ok", {}, exited(0, 1, "ok\n")),
        ("", {}, exited(0, 0, "")),
        ("echo one; echo two >&2; printf end; exit 7", {}, exited(7, 3, "one\ntwo\nend")),
        ("stty size", {"tty": True}, exited(0, 2, "24 80\r\n")),
        ("cat; echo eof", {}, exited(0, 1, "eof\n")),
        ("kill -KILL $$", {}, exited(137, 0, "")),
        ("kill -TERM $$", {"tty": True}, exited(143, 0, "")),
        ("yes | head -1", {}, exited(0, 1, "y\n")),
        (
            "seq 100",
            {"max_output_tokens": 10},
            cut(73, "Total output lines: 100", f"{numbers(1, 9)}10…63 tokens truncated…\n")
            + numbers(95, 100),
        ),
        (
            "printf 一二三四五六七八九十百千",
            {"max_output_tokens": 4},
            cut(9, "Total output lines: 1", "一二…5 tokens truncated…百千"),
        ),
        (
            "seq 500000",
            {"max_output_tokens": 20},
            cut(847224, "... 2340319 bytes omitted ...", numbers(1, 16))
            + f"1…262132 tokens truncated…9995\n{numbers(499996, 500000)}",
        ),
        (
            "echo hidden",
            {"max_output_tokens": 0},
            cut(2, "Total output lines: 1", "…2 tokens truncated…"),
        ),
    ],
)
def test_layout(session, steady, cmd, arguments, expected):
    result = session.exec(cmd, **arguments)
    assert steady(result) == expected
    assert result["status"] == "completed"
    assert result["exec"]["output"] == result["output"].partition("Output:\n")[2]
    assert result["exec"]["process_id"] is None
    item = {"type": "function_call_output", "call_id": result["call_id"]}
    assert result["item"] == {**item, "output": result["output"]}


def test_a_command_that_outlasts_the_wait_runs_on(session, steady):
    result = session.exec("sleep 600", yield_time_ms=1, timeout_ms=1)
    id = result["exec"]["process_id"]
    assert steady(result) == (
        f"Process running with session ID {id}\nOriginal token count: 0\nOutput:\n"
    )
    assert 1000 <= id <= 99_999
    assert result["exec"]["wall_time"] >= 0.25
    assert session.call("process.wait", process_id=id, timeout=0)["exit_code"] is None


def test_wall_time_is_the_whole_time(session):
    assert session.run("sleep .2")["wall_time"] >= 0.2


def test_the_budget_has_a_ceiling(session):
    ran = session.run("printf %050000d 0", max_output_tokens=1_000_000)
    assert ran["omitted_bytes"] == 10_000


def test_workdir(session, workspace):
    folder = workspace / "a b"
    folder.mkdir()
    for workdir, expected in [("a b", folder), (str(folder), folder), ("", workspace)]:
        assert session.output("pwd", workdir=workdir) == f"{expected}\n"


def test_arguments_as_json_text_with_nulls_and_unknown_keys(session):
    text = json.dumps({"cmd": "echo é", "workdir": None, "colour": "red"})
    assert session.tool("exec_command", text)["exec"]["output"] == "é\n"


def test_a_denied_write_is_an_ordinary_result(open_session, workspace):
    ran = open_session(profile="read-only").run("touch new")
    assert ran["exit_code"] == 1
    assert "Read-only file system" in ran["output"]
    assert not (workspace / "new").exists()
    open_session().output("touch new")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{oops", "at line 1 column 2"),
        ("[]", "JSON object"),
        ('{"cmd": "echo \\ud800"}', "line 1"),
        ({}, "cmd"),
        ({"cmd": ["ls"]}, "cmd"),
        ({"cmd": "echo a\0b"}, "NUL"),
        ({"cmd": "true", "workdir": "a\0"}, "NUL"),
        ({"cmd": "true", "tty": "yes"}, "tty"),
        ({"cmd": "true", "yield_time_ms": 1000.5}, "yield_time_ms"),
        ({"cmd": "true", "yield_time_ms": "1s"}, "yield_time_ms"),
        ({"cmd": "true", "max_output_tokens": -1}, "max_output_tokens"),
    ],
)
def test_bad_arguments_are_for_the_model_to_read(session, arguments, cause):
    result = session.tool("exec_command", arguments)
    assert result["status"] == "failed"
    assert result["output"].startswith("failed to parse function arguments: ")
    assert cause in result["output"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cmd": "true", "workdir": "absent"}, "absent: No such file or directory"),
        ({"cmd": "true", "workdir": "/etc/passwd"}, "Not a directory"),
        ({"cmd": "#" * 7_000_000}, "use a file"),
        ({"cmd": "#" * 20_000_000}, "MiB"),
    ],
)
def test_a_failed_launch_says_why(session, tty, arguments, cause):
    result = session.exec(**arguments, tty=tty)
    assert result["status"] == "failed"
    assert result["output"].startswith("exec_command failed: ")
    assert cause in result["output"]
    assert session.call("process.list")["processes"] == []
    assert session.output("printf fine", tty=tty) == "fine"


def test_a_long_script_runs(session):
    assert session.output(f"#{'x' * 120_000}\necho end") == "end\n"


def test_an_unknown_tool(session):
    result = session.tool("shell", {})
    assert (result["status"], result["output"]) == ("failed", "unsupported call: shell")
