import json
import re
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from authority.tools import ESCALATED
from corral.cli.audit.filters import TYPES
from harness import until

SAMPLE = Path(__file__).parents[1] / "stored/audit-v1.jsonl"
AUDIT = [sys.executable, "-m", "corral", "audit"]


def audit(log, *flags):
    return subprocess.run([*AUDIT, "--file", log, *flags], capture_output=True, text=True)


def records(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def line(number, **fields):
    return json.dumps({"v": 1, "type": "exit", "n": number, **fields}) + "\n"


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("--session bbbb000000000002", "grant"),
        ("--call c1 --last 2", "approval outcome"),
        ("--type denial --type lost", "denial lost"),
        ("--since 2026-01-05T11:00:09+02:00", "approval outcome grant lost"),
        ("--since 2026-01-05T09:00:02Z --type exit --type call", "exit"),
        ("--last 0", ""),
    ],
)
def test_filters(flags, types):
    assert [r["type"] for r in records(audit(SAMPLE, "--json", *flags.split()))] == types.split()


def test_the_daemon_still_writes_the_fields_of_version_1(start_daemon, root):
    daemon = start_daemon()
    (daemon.config / "rules").mkdir(parents=True)
    (daemon.config / "rules/a.rules").write_text('prefix_rule(pattern=["touch"])')
    session = daemon.session(approval="on-failure")
    session.client.handlers["approval.request"] = lambda _: {"decision": "denied"}
    (root / "outside").mkdir()
    session.run(f"touch {root}/outside/new")
    session.call("session.grant", grant={"files": {"write": [str(root / "ws")]}})

    written = records(daemon.cli("audit", "--json", "--since", "1h", "--session", session.id))
    sample = {r["type"]: r for r in records(audit(SAMPLE, "--json")) if r["type"] != "lost"}
    assert {record["type"] for record in written} >= sample.keys()
    for record in written:
        assert record["v"] == 2
        assert record.keys() >= sample.get(record["type"], {}).keys()


def test_rotated_files_come_in_order_and_damage_costs_only_its_line(tmp_path):
    log = tmp_path / "audit.jsonl"
    for number in (10, 2, 1):
        Path(f"{log}.{number}").write_text(line(-number))
    later = line(1, v=2, type="novel", extra={"a": [1]})
    log.write_bytes(b'{"torn\n[]\n\xff\n{"a":"\xff"}\n' + f'{later}{line(2)}{{"v":1,"ti'.encode())
    result = audit(log, "--json")
    assert [record["n"] for record in records(result)] == [-10, -2, -1, 1, 2]
    assert result.stderr.count("skipped") == 5
    assert f"{log}:7" in result.stderr
    assert 'novel n=1 extra={"a":[1]}' in audit(log).stdout


def test_text_stays_text(tmp_path):
    text = "a\x1b[2J\n\u202e\x9b[bold]"
    (tmp_path / "log").write_text(line(1, call_id=text, command=[text], **{text: text}))
    for flags in ([], ["--json"]):
        [shown] = audit(tmp_path / "log", *flags).stdout.splitlines()
        assert shown.isprintable()
        assert shown.count("[bold]") == 4


def test_follow_crosses_rotations_and_waits_for_whole_lines(tmp_path):
    log = tmp_path / "audit.jsonl"
    log.write_text(line(0) + line(1) + line(2)[:9])
    argv = [*AUDIT, "--file", log, "--json", "--follow", "--last", "1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, bufsize=0) as process:

        def take():
            assert select.select([process.stdout], [], [], 60)[0]
            return json.loads(process.stdout.readline())["n"]

        try:
            assert take() == 1
            with log.open("a") as file:
                file.write(line(2)[9:])
            log.rename(f"{log}.1")
            log.write_text(line(3))
            Path(f"{log}.1").rename(f"{log}.2")
            log.rename(f"{log}.1")
            log.write_text(line(4))
            assert [take(), take(), take()] == [2, 3, 4]
            log.unlink()
            log.write_text(line(5))
            assert take() == 5
        finally:
            process.kill()


def test_mistakes_are_named(tmp_path):
    for result, status, cause in [
        (audit(tmp_path / "none"), 1, "does not exist"),
        (audit(SAMPLE, "--since", "lately"), 2, "lately"),
        (audit(SAMPLE, "--last", "-1"), 2, "--last"),
        (audit(SAMPLE, "--type", "denials"), 2, "Did you mean denial?"),
        (audit(SAMPLE, "summary", "--type", "denial,exit"), 2, "denial,exit"),
        (audit(SAMPLE, "verify", "--last", "0"), 2, "--last"),
        (audit(SAMPLE, "--session", "aaaa"), 0, "no session 'aaaa'"),
    ]:
        assert (result.returncode, result.stdout) == (status, "")
        assert cause in result.stderr


@pytest.mark.parametrize("name", ["v1", "v2", "mixed"])
def test_a_stored_log_opens_whole(name):
    log = SAMPLE.with_name(f"audit-{name}.jsonl")
    listed = audit(log, "--json")
    assert len(records(listed)) == len(log.read_text().splitlines()) and not listed.stderr
    summary = audit(log, "summary")
    assert "make docs" in summary.stdout and not summary.stderr
    verified = audit(log, "verify")
    assert verified.returncode == 0
    assert ("Nothing is proven" in verified.stdout) == (name == "v1")


def test_verify_names_the_place_and_looks_for_an_earlier_head(tmp_path):
    log, lines = tmp_path / "log", SAMPLE.with_name("audit-v2.jsonl").read_text().splitlines(True)
    log.write_text("".join(lines))
    head = json.loads(audit(log, "verify", "--json").stdout)["head"]
    assert audit(log, "verify", "--head", head).returncode == 0
    log.write_text("".join(lines).replace("make docs", "make dogs"))
    result = audit(log, "verify")
    assert result.returncode == 1 and f"{log}:" in result.stdout and "altered" in result.stdout
    ends = [number for number, line in enumerate(lines, 1) if '"hash"' in line]
    log.write_text("".join(lines[: ends[-2]]))
    assert [audit(log, "verify", *more).returncode for more in ([], ["--head", head])] == [0, 1]
    log.write_text("")
    assert [audit(path, "verify").returncode for path in (log, tmp_path / "none")] == [1, 2]


def test_the_manual_has_every_type():
    page = (SAMPLE.parents[2] / "docs/reference/audit-log.md").read_text()
    table = page[page.index("| `type` | When") :].partition("\n\n")[0]
    assert sorted(re.findall(r"(?m)^\| `(\w+)`", table)[1:]) == sorted(TYPES)


def test_the_summary_and_the_filters_tell_what_sessions_could_do_and_did(
    start_daemon, root, server
):
    daemon = start_daemon()
    (out := root / "out").mkdir()
    (other := root / "other").mkdir()
    fetch = f"curl -s --noproxy '' http://{server}/"
    flags = ["--write", "../out", "--allow-host", server]
    daemon.cli("run", *flags, "--", "sh", "-c", f"touch made; {fetch}; touch {root}/denied")
    session = daemon.session(cwd=str(other), approval="on-request")
    session.client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    session.output("echo inside")
    session.output("echo free", **ESCALATED)
    daemon.session(profile="danger-full-access", purpose="doctor").output("echo probe")
    until(lambda: daemon.records(type="connect"))

    first, second, _ = json.loads(daemon.cli("audit", "summary", "--json").stdout)["sessions"]
    rights = {each["rights"]: each for each in first["rights"]}[first["commands"][0]["rights"]]
    assert str(out) in rights["files"]["write"] and rights["network"]["allow"] == [server]
    assert str(daemon.home) in rights["files"]["private"]
    assert first["hosts"][server]["bytes_received"] and not first["unsandboxed"]
    assert [first["hosts"][server][key] for key in ("connections", "unclosed")] == [1, 0]
    assert [each["command"][-1] for each in second["unsandboxed"]] == ["echo free"]
    text = daemon.cli("audit", "summary").stdout
    for part in (str(out), "add ", "made", f"write {root}/denied", "approved by user", server):
        assert part in text
    assert "echo probe" not in text and "`corral doctor`'s own, with 1 unsandboxed" in text
    assert "echo probe" in daemon.cli("audit", "summary", "--all").stdout

    def commands(*flags):
        found = records(daemon.cli("audit", "--json", "--type", "attempt", *flags))
        return [(record["command"][-1], record.get("purpose")) for record in found]

    assert commands("--unsandboxed") == [("echo free", None), ("echo probe", "doctor")]
    assert commands("--workspace", "../other") == [("echo inside", None), ("echo free", None)]
    page = daemon.cli("audit", "summary", "--workspace", other).stdout
    assert page.count("session ") == 1 and session.id in page
    assert daemon.cli("audit", "verify").returncode == 0


def test_a_connection_is_on_record_while_it_is_open(start_daemon):
    daemon = start_daemon()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        session = daemon.session(profile={"network": {"allow": [address]}})
        session.start("curl", "-s", "--noproxy", "", f"http://{address}/")
        until(lambda: daemon.records(type="connecting"))
        daemon.process.kill()
        daemon.process.wait()
    page = audit(daemon.state / "audit.jsonl", "summary").stdout
    assert f"{address}: 1 connections" in page and "1 not closed" in page
