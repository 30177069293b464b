"""The C output core against the plain model, at any chunking and with small sizes."""

import os
import tempfile
from contextlib import closing, contextmanager

import msgpack
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from corral_native.output import Output
from output_model import Model

seeded = settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)

# Long enough to reach the vector paths.
TEXT = [b"a", b" ", b"\n", b"\t", b"plain text of some length", b"line\r\n" * 5]
TEXT += [text.encode() for text in ("é", "日本語" * 4, "😀" * 5, "한글 ไทย привет ©", "\U0010ffff")]
CONTROLS = [b"\r", b"\r\n", b"\b", b"\b" * 9, b"\0", b"\0" * 35, b"\a", b"\x7f", b"\xc2\x9c"]
ESCAPES = [
    b"\x1b" + rest
    for rest in b"[ ] P ( (B \\ 7 [m [1;31m [38:5:1m [K [0K [1K [2K [G [01G [10G [?2K ]0;t".split()
] + [b"\x1b", b"2", b"K", b"m"]
EDGE_BYTES = b"\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xec\xed\xef\xf0\xf1\xf4\xf5\xff"

pieces = st.one_of(
    st.sampled_from(TEXT),
    st.sampled_from(TEXT + CONTROLS),
    st.sampled_from(ESCAPES),
    st.lists(st.sampled_from(EDGE_BYTES), max_size=4).map(bytes),
    st.binary(max_size=3),
)
streams = st.lists(pieces, min_size=5, max_size=60).map(b"".join)
budgets = st.none() | st.integers(0, 40)
sizes = st.fixed_dictionaries(
    {
        "ring_bytes": st.integers(2, 100) | st.just(5000),
        "spill_bytes": st.integers(0, 300) | st.just(5000),
        "keep_bytes": st.integers(0, 60) | st.just(5000),
        "line_bytes": st.integers(0, 40) | st.just(4096),
        "escape_length": st.integers(0, 12) | st.just(4096),
    }
)
steps = st.lists(
    st.one_of(
        st.tuples(st.sampled_from(["feed", "pump"]), st.integers(0, 8) | st.integers(0, 200)),
        st.tuples(st.just("take"), budgets),
    ),
    max_size=25,
)


@contextmanager
def pair(sizes, spill=True):
    with tempfile.NamedTemporaryFile() as file:
        path = file.name if spill else None
        opened = []

        def open_spill():
            opened.append(path)
            return path and (os.open(path, os.O_RDWR), path)

        model = Model(path=path, **sizes)
        with closing(Output(clean=True, open_spill=open_spill, **sizes)) as output:
            yield output, model
        assert len(opened) <= (model.truncated or len(model.raw) >= model.ring_bytes)
        assert file.read() == (model.raw[: model.spill_bytes] if opened else b"")


def pump(output, data):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.write(writer, data)
    os.close(writer)
    while output.pump(reader):
        pass
    os.close(reader)


@seeded
@given(streams, steps, sizes, st.booleans(), budgets)
def test_text_at_any_chunking_and_interleaving(stream, steps, sizes, spill, last_budget):
    with pair(sizes, spill) as (output, model):
        for action, argument in [*steps, ("feed", len(stream))]:
            if action == "take":
                assert output.take(argument) == model.take(argument)
                continue
            chunk, stream = stream[:argument], stream[argument:]
            output.feed(chunk) if action == "feed" else pump(output, chunk)
            model.feed(chunk)
            assert output.peek() == model.peek()
        output.finish()
        model.finish()
        assert output.take(last_budget) == model.take(last_budget)


@seeded
@given(streams, sizes, st.integers(1, 8), budgets)
def test_whole_and_bytewise_agree_with_the_model(stream, sizes, repeats, budget):
    stream *= repeats
    for chunks in ([stream], [bytes([byte]) for byte in stream]):
        with pair(sizes) as (output, model):
            for chunk in chunks:
                output.feed(chunk)
            model.feed(stream)
            assert output.take(budget) == model.take(budget)


@seeded
@given(st.lists(st.binary(max_size=150)), sizes, st.booleans(), st.data())
def test_reads_and_frames(chunks, sizes, spill, data):
    prefix = b"\x83" + msgpack.packb("id") + msgpack.packb(7)
    with pair(sizes, spill) as (output, model):
        for chunk in chunks:
            output.feed(chunk)
            model.feed(chunk)
            assert output.size == len(model.raw)
            offset = data.draw(st.integers(0, output.size + 1))
            count = data.draw(st.integers(0, 400))
            assert output.read(offset, count) == model.read(offset, count)
            served, expected = model.read(offset, model.ring_bytes // 2)
            frame, next_offset = output.frame(prefix, offset)
            assert msgpack.unpackb(frame) == {"id": 7, "offset": served, "data": expected}
            assert next_offset == served + len(expected)


def test_utf8_repair_is_pythons_at_every_place_in_a_vector():
    alphabet = EDGE_BYTES + b"a"
    cases = [
        bytes([first, second]) + rest
        for first in alphabet
        for second in alphabet
        for rest in (b"", b"\x80", b"\x80\xbf", b"\xbf\x80\x80")
    ]
    without_c1 = dict.fromkeys(range(0x80, 0xA0))
    with closing(Output(clean=True, open_spill=lambda: None)) as output:
        for place in range(18):
            for case in cases:
                stream = "é".encode() + b"x" * place + case + b"y" * 24
                output.feed(stream)
                expected = stream.decode(errors="replace").translate(without_c1)
                assert output.take(None).text == expected, stream
