"""Corral's notices reach the user by every way in. A mock plays them, whatever their cause."""

import json

import pytest

import corral

NOTICE = "the hook \x1b[2J was set aside"
GIT = {"operation": "git", "target": ".git/config", "evidence": "it is protected", "grant": None}
WRITE = {"operation": "write", "target": "/etc/x", "evidence": "", "grant": None}
END = {
    "type": "exec.end",
    "session": "s",
    "exit_code": 0,
    "timed_out": False,
    "background": False,
    "error": None,
    "created": [],
    "denials": [],
    "notices": [NOTICE],
}


@pytest.fixture(autouse=True)
def opens_sessions(mock):
    mock.answers.update({"session.open": {"session": "s"}, "session.close": {}})


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, rb"corral: the hook \x1b[2J was set aside"),
        (
            {"notices": [], "denials": [WRITE, GIT]},
            b"corral: denied: write /etc/x; no flag allows it\n"
            b"corral: denied: git .git/config: it is protected",
        ),
    ],
)
def test_run_prints_them_although_stderr_is_no_terminal(newcomer, mock, fields, said):
    def start(params):
        mock.send(2, "event", [END | fields])
        return {"process_id": 1}

    mock.answers["process.start"] = start
    result = newcomer.corral("run", "--", "true")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", said + b"\n")


def test_the_sdk_has_them_in_results_and_events(mock):
    part = END | {"output": "", "wall_time": 0, "omitted_bytes": 0}
    parts = iter([part | {"exit_code": None, "process_id": 1, "notices": ["first"]}, part])

    def wait(params):
        mock.send(2, "event", [END])
        return END

    mock.answers["tool.call"] = lambda params: {"status": "completed", "exec": next(parts)}
    mock.answers["process.wait"] = wait
    events = []
    with corral.connect() as client, client.session(on_event=events.append) as session:
        assert session.exec("slow").notices == ["first", NOTICE]
        assert session.process(1).wait().notices == events[0].notices == [NOTICE]


def test_audit_shows_the_record(newcomer):
    log = newcomer.workspace / "audit.jsonl"
    log.write_text(json.dumps({"v": 1, "type": "notice", "session": "s", "text": NOTICE}) + "\n")
    result = newcomer.corral("audit", "--file", log, "--type", "notice")
    assert result.stdout == rb"- s - notice text=$'the hook \x1b[2J was set aside'" + b"\n"
