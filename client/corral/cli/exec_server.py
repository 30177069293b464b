"""`corral exec-server`."""

import asyncio
import os
from argparse import Namespace
from contextlib import suppress
from itertools import pairwise

from ..exec_server.server import serve
from . import _flags, _session


def main(options: Namespace) -> int:
    words = _arguments_of_codex()
    workspace = os.path.expanduser(options.cwd) if options.cwd else _folder_among(words)
    settings = _session.settings(_flags.profile(options), workspace)
    is_shared = "app-server" in words and not options.cwd
    asyncio.run(serve(settings, _flags.grant(options), is_shared))
    return 0


def _arguments_of_codex() -> list[str]:
    with suppress(OSError), open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
        program, *words = os.fsdecode(file.read()).split("\0")
        if os.path.basename(program).startswith("codex"):
            return words
    return []


def _folder_among(words: list[str]) -> str | None:
    """`codex -C DIR` starts this program in its own folder, and not in DIR."""
    for word, following in pairwise(words):
        if word == "--":
            break
        if word in ("-C", "--cd"):
            return following
        if word.startswith(("--cd=", "-C")):
            return word.removeprefix("--cd").removeprefix("-C").removeprefix("=")
    return None
