"""The output core by example, at its real sizes and on real descriptors."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from corral_native.output import RING_BYTES, Output


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spill"


@pytest.fixture
def make(path):
    made = []

    def open_file():
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL), str(path)

    def make(data=b"", *, clean=True, open_spill=open_file, **sizes):
        made.append(Output(clean=clean, open_spill=open_spill, **sizes))
        made[-1].feed(data)
        return made[-1]

    yield make
    for output in made:
        output.close()


@pytest.fixture
def pipe():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader, "rb", 0), open(writer, "wb", 0) as file:
        yield reader, file


def seq(last):
    return "".join(f"{number}\n" for number in range(1, last + 1)).encode()


def test_codex_truncates_the_middle(make):
    assert make(seq(100), open_spill=lambda: None).take(10) == (
        "Warning: truncated output (original token count: 73)\nTotal output lines: 100\n\n"
        "1\n2\n3\n4\n5\n6\n7\n8\n9\n10…63 tokens truncated…\n95\n96\n97\n98\n99\n100\n",
        73,
        292 - 40,
    )


def test_codex_cuts_between_characters(make):
    assert make("日本語".encode() * 4, open_spill=lambda: None).take(4) == (
        "Warning: truncated output (original token count: 9)\nTotal output lines: 1\n\n"
        "日本…5 tokens truncated…本語",
        9,
        24,
    )


def test_codex_overflows_its_buffer(make):
    assert make(seq(500000), open_spill=lambda: None).take(20) == (
        "Warning: truncated output (original token count: 847224)\n"
        "... 2340319 bytes omitted ...\n\n"
        "1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n11\n12\n13\n14\n15\n16\n1…262132 tokens truncated…"
        "9995\n499996\n499997\n499998\n499999\n500000\n",
        847224,
        3388895 - 80,
    )


def test_the_last_error_survives_and_the_file_has_everything(make, path):
    data = b"0" * 3_000_000 + b"\nBROKE\n"
    output = make(data)
    text, _, omitted = output.take(10000)
    assert f"omitted ...\nFull output: {path}\n\n000" in text
    assert text.endswith("0\nBROKE\n")
    assert omitted == len(data) - 40000
    assert path.read_bytes() == data
    assert output.read(0, 2**70) == (0, data)


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b"".join(b"\r\x1b[1m%d\x1b[0m" % n for n in range(1, 901)) + b"\n", "900\n"),
        (b"a\r\nb\r\r\nc\r", "a\r\nb\r\nc"),
        (b"kept\nlong line\rnew", "kept\nnew"),
        (b"old\x1b[1Gnew\x1b[K", "new"),
        (b"old\r\x1b[K", ""),
        (b"old\x1b[2Knew", "new"),
        ("a\n\bé日\b!".encode(), "a\né!"),
        (b"x" * 4096 + b"\ry", "y"),
        (b"x" * 4097 + b"\b\x1b[2K\ry", "x" * 4097 + "\ny"),
        (b"\x1b]8;;file:///a\x1b\\link\x1b]8;;\a\x1b(B\x1b=!", "link!"),
        (b"\x1b]0;never ended\nerror", "\nerror"),
        (b"\x1bP" + b"q" * 4095 + b"rest", "rest"),
        (b"a\0\a\x7f\xc2\x85\tb", "a\tb"),
        (b"\xff ok \xe6\x97", "\ufffd ok \ufffd"),
    ],
    ids=range(14),
)
def test_cleaning(make, raw, text):
    output = make(raw)
    output.finish()
    output.finish()
    assert output.take(None).text == text
    assert output.read(0, len(raw)) == (0, raw)


def test_a_take_holds_back_what_is_incomplete(make):
    output = make()
    taken = []
    for chunk in (b"a\xe6\x97", b"\xa5\x1b[3", b"1mb\r", b"\n"):
        output.feed(chunk)
        taken.append(output.take(None).text)
    assert taken == ["a", "日", "b", "\r\n"]


def test_peek_shows_the_end_and_takes_nothing(make):
    output = make("日".encode() * 6000)
    assert output.peek() == "日" * (16384 // 3)
    assert output.take(None).text == "日" * 6000
    assert output.peek() == ""


def test_a_raw_output_keeps_no_text(make):
    output = make(b"\x1b[1m\xff", clean=False)
    assert output.peek() == "\x1b[1m\ufffd"
    with pytest.raises(ValueError, match="clean=True"):
        output.take(None)


def test_the_file_is_opened_only_when_needed(make, path):
    output = make(b"x" * RING_BYTES)
    assert output.take(None).omitted_bytes == 0
    assert not path.exists()
    output.feed(b"y")
    assert path.stat().st_size == RING_BYTES + 1


def test_a_file_that_cannot_be_opened_is_not_named(make):
    def refuse():
        raise OSError(errno.EMFILE, "too many open files")

    output = make(b"0123456789", open_spill=refuse, ring_bytes=4)
    assert output.read(0, 10) == (6, b"6789")
    assert "Total output lines: 1\n\n" in output.take(0).text


def test_a_write_error_stops_the_spill(path):
    script = """
import os, resource, sys
from corral_native.output import Output
path = sys.argv[1]
fd = os.open(path, os.O_RDWR | os.O_CREAT)
resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))
output = Output(clean=True, open_spill=lambda: (fd, path), ring_bytes=4)
output.feed(b"0123456789abcdef")
print(output.take(0).text.splitlines()[2], output.read(0, 99), output.read(5, 99))
"""
    printed = subprocess.check_output([sys.executable, "-B", "-c", script, path], text=True)
    assert printed == f"First 5 bytes of output: {path} (0, b'01234') (12, b'cdef')\n"


def test_a_deleted_file_is_not_named_but_is_still_read(make, path):
    output = make(b"0123456789", ring_bytes=4)
    path.unlink()
    assert str(path) not in output.take(0).text
    assert output.read(0, 10) == (0, b"0123456789")


def test_a_shortened_file_gets_no_hole(make, path):
    output = make(b"0123456789", ring_bytes=4)
    os.truncate(path, 2)
    assert output.read(3, 10) == (6, b"6789")
    output.feed(b"abcdef")
    assert path.read_bytes() == b"01"
    assert f"First 2 bytes of output: {path}\n" in output.take(0).text


def test_pump_stops_at_half_the_ring(make, pipe):
    reader, writer = pipe
    output = make(b"x" * 7, ring_bytes=10)
    assert output.pump(reader)
    writer.write(b"y" * 12)
    writer.close()
    assert [(output.pump(reader), output.size) for _ in range(3)] == [
        (True, 12),
        (True, 17),
        (False, 19),
    ]


def test_only_a_flood_grows_the_pipe(make, pipe):
    reader, writer = pipe
    output = make()
    before = fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    writer.write(b"x")
    output.pump(reader)
    assert fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ) == before
    while output.size < RING_BYTES:
        writer.write(b"x" * 4096)
        output.pump(reader)
    assert fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ) > before


def test_a_closed_terminal_is_the_end(make):
    master, slave = os.openpty()
    os.set_blocking(master, False)
    os.write(slave, b"bye\n")
    os.close(slave)
    output = make()
    while output.pump(master):
        pass
    os.close(master)
    assert output.take(None).text == "bye\r\n"


def test_bad_arguments_lose_nothing(make):
    output = make(b"text")
    for call in (lambda: output.take(-1), lambda: output.read(-1, 1), lambda: output.read(0, -1)):
        with pytest.raises(ValueError, match="must not be negative"):
            call()
    with pytest.raises(OSError, match="Bad file descriptor"):
        output.pump(-1)
    assert output.read(2**70, 1) == (4, b"")
    assert output.take(2**70).text == "text"


def test_close_releases_the_file_and_later_use_raises(make, path):
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    output = make(b"0123456789", open_spill=lambda: (fd, str(path)), ring_bytes=4)
    frame, _ = output.frame(b"", 8)
    output.close()
    assert frame[-2:] == b"89"
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)
    calls = {"pump": [0], "feed": [b""], "read": [0, 1], "frame": [b"", 0], "take": [None]}
    for name, arguments in {**calls, "finish": [], "peek": []}.items():
        with pytest.raises(ValueError, match="closed"):
            getattr(output, name)(*arguments)
