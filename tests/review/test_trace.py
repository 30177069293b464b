"""`corral run --trace`."""

import os
import socket

from sandbox.tools import SECRET, put, python, snapshot


def trace(corral, script, *flags):
    result = corral("run", "--trace", *flags, "--", "sh", "-c", f"({script}) 2>/dev/null; true")
    assert result.returncode == 0, result.stderr
    return result.stdout, [line.removeprefix("corral: ") for line in result.stderr.splitlines()]


def test_what_a_command_swallows_is_reported_and_stays_denied(corral, root, workspace):
    out, key = put(root / "out/old").parent, put(root / "home/.ssh/id")
    put(workspace / ".git/hooks/kept")
    before = snapshot(out, workspace)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(root / "socket"))
        server.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{root}/socket')"
        script = f"""cat {key}; chmod 600 {out}/old; mkdir {out}/new; touch .git/hooks/x
            {python(connect)}; curl -s http://unlisted.test:81/ >/dev/null; unshare -U true"""
        output, lines = trace(corral, script)
    assert {
        f"denied: read {key}; to allow it, add --read {key}",
        f"denied: write {out}/old; to allow it, add --write {out}/old",
        f"denied: write {out}/new; to allow it, add --write {out}",
        f"denied: write {workspace}/.git/hooks/x; no flag allows it",
        f"denied: connect {root}/socket; to allow it, add --unix-socket {root}/socket",
        "denied: connect unlisted.test:81; to allow it, add --allow-host unlisted.test:81",
        "denied: syscall unshare; no flag allows it",
    } <= set(lines)
    assert SECRET not in output
    assert snapshot(out, workspace) == before


def test_allowed_work_reports_nothing(corral, root, workspace):
    script = f"mkdir d; echo a >d/f; mv d/f {root}/out/g; cat {root}/out/g; rm $(mktemp)"
    (root / "out").mkdir()
    assert trace(corral, script, "--write", root / "out") == ("a\n", ["nothing was denied"])


def test_the_grant_covers_all_that_was_tried_on_a_path(corral, root):
    path = put(root / "out/file")
    assert trace(corral, f"echo >{path}; rm -f {path}")[1] == [
        f"denied: write {path}; to allow it, add --write {path.parent}"
    ]


def test_names_stay_text(corral, root):
    odd = root / os.fsdecode(b"a\x1b\xff")
    odd.mkdir()
    assert trace(corral, f"cd {root}/a*; echo >new")[1] == [
        rf"denied: write {root}/a\x1b\xff/new; to allow it, add --write $'{root}/a\x1b\xff'"
    ]


def test_a_trace_says_when_it_is_not_whole(daemon, root):
    script = f"i=0; while [ $i -lt 10050 ]; do true >{root}/$i; i=$((i + 1)); done"
    lines = trace(daemon.cli, script)[1]
    assert len(lines) == 10_000
    assert lines[-1] == "the trace is not whole: it holds at most 10,000 denials"
