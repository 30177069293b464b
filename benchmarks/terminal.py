"""A round trip to an interactive program, and what a flood on a terminal costs others."""

import os
import subprocess
from collections.abc import Iterator
from functools import partial

import corral
from measure import Bench, Figure, exec_true

_REPL = "while printf 'ready> '; read -r line; do echo \"got $line\"; done"
_PROMPT = "ready> "


def _read_prompt(master: int) -> None:
    seen = b""
    while not seen.endswith(_PROMPT.encode()):
        seen += os.read(master, 4096)


def _bare(master: int) -> None:
    os.write(master, b"ping\n")
    _read_prompt(master)


def _until_prompt(session: corral.Session, tool: str, **arguments: object) -> int | None:
    result = session.call(tool, {"wait_for": _PROMPT, **arguments})
    if not (result.exec and result.exec.waited_until == "match"):
        raise RuntimeError(result.output)
    return result.exec.process_id


def _round_trip(bench: Bench, session: corral.Session) -> Figure:
    id = _until_prompt(session, "exec_command", cmd=_REPL, tty=True)
    master, slave = os.openpty()
    with subprocess.Popen(["bash", "-c", _REPL], stdin=slave, stdout=slave) as child:
        try:
            _read_prompt(master)
            bare, ours = bench.interleave(
                {
                    "a round trip on a bare PTY": partial(_bare, master),
                    "write_stdin with wait_for": partial(
                        _until_prompt, session, "write_stdin", session_id=id, chars="ping\n"
                    ),
                },
                1000,
            ).values()
        finally:
            child.kill()
            os.close(master)
            os.close(slave)
    extra = (ours.p50 - bare.p50) * 1000
    return Figure("a write_stdin round trip p50, over a bare PTY's", extra, "ms", at_most=1)


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.daemon() as daemon, daemon.session() as session, daemon.session() as other:
        yield _round_trip(bench, session)
        command = partial(exec_true, other)
        [idle] = bench.interleave({"exec_command, with terminals idle": command}, 300).values()
        with session.start(["yes", "a line of a flood on a terminal"], tty=True):
            [busy] = bench.interleave({"exec_command, beside a PTY flood": command}, 300).values()
    yield Figure("p50 beside a flood on a terminal, over idle", busy.p50 / idle.p50, at_most=3)
