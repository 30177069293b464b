"""What the model reads: whole, valid, counted and bounded."""

import os
import re
from pathlib import Path

import pytest

MIB = 1 << 20
LONG = {"yield_time_ms": 30_000}


def numbers(count):
    return "".join(f"{n}\n" for n in range(1, count + 1))


def spill_of(text):
    return re.search(r"(?:Full output|First \d+ bytes of output): (\S+)", text)[1]


def test_polls_neither_lose_nor_repeat(session, workspace, tty):
    script = "until [ -e go ]; do printf '%d語 ' $((++i)); sleep .002; done; printf =$i"
    ran = session.run(script, stdin=True, tty=tty, yield_time_ms=0)
    id, text = ran["process_id"], ran["output"]
    session.read_until(id, b" ")
    for _ in range(2):  # Ctrl-Q has no echo, and input makes the wait a short one.
        text += session.write(id, "\x11")["exec"]["output"]
    (workspace / "go").touch()
    words, count = (text + session.write(id, **LONG)["exec"]["output"]).split("=")
    assert words == "".join(f"{n}語 " for n in range(1, int(count) + 1))


def test_a_character_or_escape_split_between_polls(session):
    script = r"printf 'a\xe8\xaa'; read; printf '\x9e\033[3'; read; printf '1mb\xff\0c\xe8'"
    ran = session.run(script, stdin=True, yield_time_ms=0)
    id = ran["process_id"]
    texts = [ran["output"], session.write(id, "\n")["exec"]["output"]]
    texts.append(session.write(id, "\n", **LONG)["exec"]["output"])
    assert "".join(texts) == "a語b\ufffdc\ufffd"


def test_the_first_and_last_words_always_arrive(session, tty):
    arguments = {"cmd": "printf first; sleep .02; printf last", "tty": tty, **LONG}
    client = session.client
    for _ in range(4):
        client.events.clear()
        for call in [session.begin("exec_command", arguments, stream=True) for _ in range(50)]:
            result = client.answer(call)
            assert result["exec"]["output"] == "firstlast"
            events = [e for e in client.events if e["call_id"] == result["call_id"]]
            assert b"".join(e["data"] for e in events[2:-2]) == b"firstlast"
            assert events[-2]["type"] == "exec.end"


def test_a_burst_just_before_the_exit_arrives_whole(session, tty):
    for _ in range(20):
        assert session.output("seq 6000", tty=tty).replace("\r\n", "\n") == numbers(6000)


def test_redraws_are_cleaned_before_the_cut(session):
    ran = session.run(r"printf '\r\033[1m%s\033[0m' $(seq 900); echo", max_output_tokens=5)
    assert (ran["output"], ran["omitted_bytes"]) == ("900\n", 0)


def test_the_final_error_survives_the_cut(session):
    ran = session.run("printf '%03000000d\\n' 0; echo BROKE; exit 3")
    assert ran["exit_code"] == 3
    assert ran["output"].endswith("000\nBROKE\n")
    assert ran["omitted_bytes"] == 3_000_007 - 40_000
    assert f"... {3_000_007 - MIB} bytes omitted ..." in ran["output"]


@pytest.mark.parametrize("profile", ["workspace", "read-only", "danger-full-access"])
@pytest.mark.parametrize("count", [100, 400_000])
def test_the_notice_names_a_file_with_everything(open_session, profile, count):
    session = open_session(profile=profile)
    path = spill_of(session.output(f"seq {count}", max_output_tokens=5))
    assert Path(path).read_text() == numbers(count)
    session.output(f"seq {count} | cmp - {path}")


def test_the_file_is_read_only_and_the_sessions_own(open_session):
    session = open_session()
    path = spill_of(session.output("seq 100", max_output_tokens=5))
    assert session.run(f"echo >>{path}")["exit_code"] == 1
    assert open_session().run(f"cat {path}")["exit_code"] == 1
    open_session(profile="danger-full-access").output(f"cat {path} && echo >>{path}")


def test_a_flood_is_bounded_in_memory_and_on_disk(start_daemon):
    daemon = start_daemon()
    session = daemon.session()
    session.output("true")
    before = daemon.process.memory_info().rss
    ran = session.run(f"yes | head -c {300 * MIB}")
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 - before < 30 * MIB
    assert ran["omitted_bytes"] == 300 * MIB - 40_000
    assert f"First {64 * MIB} bytes of output: " in ran["output"]
    assert os.path.getsize(spill_of(ran["output"])) == 64 * MIB


def test_old_files_make_way(session):
    paths = [spill_of(session.output("seq 100", max_output_tokens=5)) for _ in range(66)]
    assert [os.path.exists(path) for path in paths] == [False] * 2 + [True] * 64


def test_reads_say_where_bytes_were_dropped(session):
    id = session.start("sh", "-c", f"head -c {70 * MIB - 3} /dev/zero; printf end")
    session.call("process.wait", process_id=id)
    kept = session.call("process.read", process_id=id, offset=64 * MIB - 5)
    assert (kept["offset"], kept["next_offset"], kept["eof"]) == (64 * MIB - 5, 64 * MIB, False)
    tail = session.call("process.read", process_id=id, offset=64 * MIB, max_bytes=2**62)
    assert (tail["offset"], tail["next_offset"], tail["eof"]) == (69 * MIB, 70 * MIB, True)
    assert tail["data"].endswith(b"\0end")


def test_reads_and_streams_are_byte_exact(session, workspace, tty):
    data = os.urandom(3 * MIB + 1)
    (workspace / "data").write_bytes(data)
    script = "stty raw -echo; cat data" if tty else "cat data & cat data >&2; wait"
    id = session.start("sh", "-c", script, tty=tty, stream=True)
    end = session.client.event("exec.end", process_id=id)
    assert session.client.events[-1] is end
    for stream in ["stdout"] if tty else ["stdout", "stderr"]:
        streamed, read = bytearray(), bytearray()
        for event in session.client.events:
            if event.get("stream") == stream:
                assert event["offset"] == len(streamed)
                streamed += event["data"]
        while len(read) < len(data):
            part = session.call("process.read", process_id=id, stream=stream, offset=len(read))
            assert 0 < len(part["data"]) <= MIB
            read += part["data"]
        assert streamed == read == data
