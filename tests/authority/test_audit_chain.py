"""The log's chain and its bounds, as the daemon writes them and `audit verify` reads them."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from corral.cli.audit.verify import Chain
from corral_daemon.audit.log import Audit, AuditLog
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.profile import unconfined
from harness import RpcError, until

STORED = Path(__file__).parents[1] / "stored"
# Writes a log of small files, as a daemon would, until it has committed that many records.
WRITER = """
import sys
from corral_daemon.audit.log import Audit, AuditLog
from corral_daemon.base import limits
limits.AUDIT_BYTES = int(sys.argv[2])
audit = Audit(AuditLog(sys.argv[1]), sys.argv[3])
print(flush=True)
sys.stdin.read()
for number in range(int(sys.argv[4])):
    audit.add("call", str(number), {})
    audit.commit("attempt", str(number), {"command": ["x" * (number % 7) ** 4]})
"""


def files(log):
    older = [Path(f"{log}.{number}") for number in range(limits.AUDIT_FILES, 0, -1)]
    return [path for path in (*older, log) if path.exists()]


def problems(log):
    present = files(log)
    chain = Chain(len(present) - 1)
    for path in present:
        with path.open("rb") as stream:
            chain.check(stream, is_oldest=path == present[0])
    return chain.problems


def everything(log):
    return [json.loads(line) for path in files(log) for line in path.read_text().splitlines()]


def write(audit, count=1):
    for _ in range(count):
        audit.add("call", "c", {})
        rights = audit.rights(unconfined("/srv/app"))
        audit.commit("attempt", "c", {"command": ["true"], "rights": rights})


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def open_audit(log):
    """Each is a session of a daemon of its own."""
    logs = []

    def open_audit(name="s"):
        logs.append(AuditLog(str(log)))
        audit = Audit(logs[-1], name)
        audit.describe_session({"approval": "never"})
        return audit

    yield open_audit
    for each in logs:
        each._file.close()


@pytest.mark.parametrize("rounds", [7, 30])  # With its first file, and after that has gone.
def test_every_removal_and_alteration_is_found(log, open_audit, monkeypatch, rounds):
    monkeypatch.setattr(limits, "AUDIT_BYTES", 3000)
    steady = open_audit("steady")
    for number in range(rounds):
        write(steady)
        write(open_audit(f"brief{number}"))  # A daemon that never writes again.
    assert len(files(log)) > 2 and not problems(log)
    for path in files(log):
        whole = path.read_bytes()
        lines = whole.splitlines(keepends=True)
        for at, line in enumerate(lines):
            altered = line.replace(b'"time":"2', b'"time":"1')
            for changed in ([], [altered], [line, line]):
                path.write_bytes(b"".join([*lines[:at], *changed, *lines[at + 1 :]]))
                assert problems(log), (path.name, at, changed)
        ends = [0, *(at + 1 for at, line in enumerate(lines) if b'"hash"' in line)]
        for first, last in zip(ends, ends[1:-1] if path == log else ends[1:], strict=False):
            path.write_bytes(b"".join(lines[:first] + lines[last:]))
            assert problems(log), (path.name, first, last)
        if path != log:
            path.unlink()
            assert problems(log), path.name
        path.write_bytes(whole)


def test_each_file_has_the_settings_and_rights_that_its_records_need(log, open_audit, monkeypatch):
    monkeypatch.setattr(limits, "AUDIT_BYTES", 3000)
    one, other = open_audit("one"), open_audit("other")
    for _ in range(6):
        write(one, 3)
        write(other)
    assert len(files(log)) > 3
    for path in files(log):
        known = set()
        for record in map(json.loads, path.read_text().splitlines()):
            if record["type"] == "attempt":
                assert {(record["session"], None), (record["session"], record["rights"])} <= known
            elif record["type"] in ("session", "rights"):
                known.add((record["session"], record.get("rights")))


def test_daemons_that_race_lose_nothing_and_keep_the_chain(log):
    argv = [sys.executable, "-c", WRITER, log, "400000"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*argv, name, "800"], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
        writer.stdout.close()
    assert [writer.wait() for writer in writers] == [0] * 3
    assert len(files(log)) > 3 and not problems(log)
    assert sum(record["type"] == "attempt" for record in everything(log)) == 3 * 800


def test_writes_under_way_are_not_taken_for_torn_ones(log, open_audit, monkeypatch):
    write(open_audit("busy"), 3)
    whole = log.read_bytes()
    # Each time that the writer waits, the other daemon has got half way through its next write.
    ends = [seal.end() for seal in re.finditer(rb'"hash":"\w+"}\n', whole)]
    first, *later = [*(end - 50 for end in ends), len(whole)]
    log.write_bytes(whole[:first])
    monkeypatch.setattr(os, "fchmod", lambda *_: log.write_bytes(whole[: later.pop(0)]))
    write(open_audit())
    assert log.read_bytes().startswith(whole) and not problems(log)


@pytest.mark.parametrize("torn", [1, 20, 200])
def test_a_torn_write_is_no_alteration(log, open_audit, torn):
    write(open_audit(), 2)
    os.truncate(log, log.stat().st_size - torn)
    assert not problems(log)
    write(open_audit())
    assert not problems(log)
    assert json.loads(log.read_text().splitlines()[-1])["type"] == "attempt"


def test_a_later_write_does_not_hide_a_removal(log, open_audit):
    running = open_audit()
    write(running, 2)
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:-1]))
    write(open_audit())
    assert problems(log)
    log.unlink()
    write(running)
    assert problems(log)


def test_records_of_version_1_are_taken_into_the_chain(log, open_audit):
    log.write_bytes((STORED / "audit-v1.jsonl").read_bytes())
    write(open_audit())
    assert not problems(log)
    log.write_text(log.read_text().replace("make docs", "make dogs"))
    assert problems(log)


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["sh", "-c", "\x01" * 100_000]},
        {"command": ["x"] * 100_000, "cwd": "é" * 100_000},
        {"command": ["\udcff" * 100_000], "reason": "r" * 100_000, "cwd": "c" * 100_000},
        {"grant": {"files": {"write": ["/" + "p" * 4000] * 500}}},
        {"environments": {f"{n:0200}": ["/srv", "workspace"] for n in range(1000)}},
    ],
)
@pytest.mark.parametrize("room", [limits.AUDIT_SHORT_RECORD_BYTES, limits.AUDIT_RECORD_BYTES])
def test_no_record_is_longer_than_the_limit(log, open_audit, fields, room):
    audit = open_audit()
    audit.share.room = room
    audit.commit("attempt", "c", fields | {"sandboxed": False})
    line = log.read_bytes().splitlines()[-1]
    record = json.loads(line)
    assert len(line) < room + 100 and record["cut"] and record["sandboxed"] is False
    assert all(type(record[name]) is type(value) for name, value in fields.items())


def test_children_draw_on_their_parents_share(log, open_audit, monkeypatch):
    monkeypatch.setattr(limits, "AUDIT_LONG_RECORDS_BYTES", 2000)
    monkeypatch.setattr(limits, "AUDIT_SESSION_BYTES", 5000)
    parent = open_audit()
    with pytest.raises(Refusal, match="share"):
        for number in range(20):
            write(Audit(parent._log, f"child{number}", parent))
    with pytest.raises(Refusal, match="share"):
        write(parent)
    write(Audit(parent._log, "another"))


def test_long_commands_flush_out_nothing(own):
    own.session().output("echo history")
    session = own.session(profile="read-only")
    script = f"echo start {'x' * 8_000_000} end"
    for _ in range(6):
        session.exec(script)
    assert (own.state / "audit.jsonl").stat().st_size < 7 * limits.AUDIT_RECORD_BYTES
    first, *_, last = own.records(type="attempt")
    assert first["command"][-1] == "echo history"
    kept = last["command"][-1]
    assert kept.startswith("echo start x") and kept.endswith("x end")
    assert hashlib.sha256(script.encode()).hexdigest() in kept
    whole = json.dumps([*last["command"][:-1], script], separators=(",", ":")).encode()
    assert last["cut"]["command"] == {
        "bytes": len(whole),
        "sha256": hashlib.sha256(whole).hexdigest(),
    }


def test_a_session_that_has_spent_its_share_stops(start_daemon, root):
    (root / "site").mkdir()
    (root / "site/sitecustomize.py").write_text(
        "from corral_daemon.base import limits\n"
        "limits.AUDIT_LONG_RECORDS_BYTES, limits.AUDIT_SESSION_BYTES = 50_000, 100_000\n"
    )
    daemon = start_daemon(PYTHONPATH=str(root / "site"))
    session = daemon.session()
    session.live("sleep 7501")
    with pytest.raises(RpcError, match=r"audit_failed.*Open a new session"):
        for number in range(100):
            session.exec(f"touch {number} # {'x' * 20_000}")
    until(lambda: not daemon.descendants("sleep", "7501"))
    attempts = daemon.records(type="attempt")
    assert len(attempts) > len(os.listdir(daemon.workspace)) > 10
    assert "cut" not in attempts[1] and "cut" in attempts[-1]
    assert len(daemon.records(type="spent", session=session.id)) == 1
    daemon.session().output("true")


def test_no_command_runs_off_the_record_when_the_daemon_is_killed(start_daemon, root):
    def work(session, name):
        with pytest.raises((EOFError, OSError)):
            for number in range(1_000_000):
                session.exec(f": >{name}-{number}")

    for round in range(3):
        daemon = start_daemon()
        threads = [
            threading.Thread(target=work, args=(daemon.session(), f"{round}{name}"))
            for name in "abc"
        ]
        for thread in threads:
            thread.start()
        until(lambda round=round: (root / f"ws/{round}c-10").exists())
        daemon.process.kill()
        for thread in threads:
            thread.join()
    log = daemon.state / "audit.jsonl"
    text = log.read_text()
    assert [name for name in os.listdir(root / "ws") if f'": >{name}"' not in text] == []
    assert not problems(log)
