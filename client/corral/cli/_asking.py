"""What `corral run` asks the person at its terminal."""

import os
import sys
import termios
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from .._display import printable
from . import _flags

Answer = Literal["yes", "always", "no"]
# Claims the next input, and gives the function that waits for it.
Listen = Callable[[], Callable[[], bytes]]

_ANSWERS: dict[bytes, Answer] = {b"y": "yes", b"yes": "yes", b"a": "always", b"always": "always"}
_DECISIONS = {"yes": "approved_for_session", "always": "approved_always", "no": "denied"}


def ask(question: str, listen: Listen) -> Answer:
    """Anything but a clear yes is a no, and so is what was typed before the question."""
    termios.tcflush(0, termios.TCIFLUSH)
    read = listen()
    choices = "[y]es, [a]lways in this workspace, [N]o"
    os.write(2, f"\r\ncorral: {printable(question)} {choices}: ".encode())
    typed = read()
    if not typed.endswith(b"\n"):  # A raw terminal has not echoed it.
        os.write(2, b"\r\n")
    return _ANSWERS.get(typed.strip().lower(), "no")


def decide(request: dict[str, Any], listen: Listen) -> dict[str, str]:
    """The answer to an `approval.request`."""
    if request["kind"] != "network":
        return {"decision": "denied"}
    question = f"{request['reason']} Allow it, as {_flags.spelled(request['grant'])} would?"
    return {"decision": _DECISIONS[ask(question, listen)]}


def lacking(end: dict[str, Any]) -> dict[str, Any]:
    """The one grant for what a command was denied. A host has had its question already."""
    grant: dict[str, Any] = {}
    for denial in end["denials"]:
        is_path = denial["target"].startswith("/") and denial["operation"] != "git"
        for section, keys in ((is_path and denial["grant"]) or {}).items():
            if isinstance(keys, str):
                grant[section] = keys
                continue
            for key, values in keys.items():
                known = grant.setdefault(section, {}).setdefault(key, [])
                known += (value for value in values if value not in known)
    return grant


def run_again(flags: list[str]) -> NoReturn:
    """In place of this process, whose threads are still blocked on the last run."""
    import signal

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    program = [sys.executable, "-P", "-m", "corral"]
    os.execv(sys.executable, [*program, "run", *flags, *sys.argv[2:]])
