"""What a command writes as HEAD, as a todo list or as the config gives the host nothing to run."""

import os

from corral_daemon.local.workspace.git import config, state
from corral_daemon.local.workspace.git.config import Refused

_CONFIG = "[core]\n\thooksPath = /dev/null\n"


def _git_accepts(name):
    """The rules of git-check-ref-format(1)."""
    return (
        all(part and part[0] != "." and not part.endswith(".lock") for part in name.split("/"))
        and not any(bad in name for bad in ("..", "@{", *" ~^:?*[\\\x7f", *map(chr, range(32))))
        and not name.endswith(".")
    )


def _passes(function, *arguments):
    try:
        function(*arguments)
    except Refused:
        return False
    return True


def check(data):
    text = os.fsdecode(data)
    if "\n" not in text:
        assert _passes(state.check, "refs/a", f"ref: refs/{text}\n") == _git_accepts(f"refs/{text}")
    if "\0" not in text:
        disarmed = state.disarm(text, "")
        assert not any(line.split()[:1] in (["exec"], ["x"]) for line in _lines(disarmed))
        assert state.disarm(disarmed, "") == disarmed
    if _passes(config.check_change, _CONFIG, text, lambda url: None):
        settings = config.parse(config.normalize(text))
        assert [s.value for s in settings if s.name == "core.hookspath"] == ["/dev/null"]
        assert not any(s.name.startswith(("alias.", "include")) for s in settings)


def _lines(todo):
    return [line for line in todo.split("\n") if line.lstrip(" \t\r")[:1].isalpha()]


WORDS = [b"refs/", b".lock", b"@{", b"..", b"exec ", b"\nx ", b"[alias]", b"\\\n", b'"', b"\r"]
SEEDS = [b"heads/a", b"pick 1234 a\nexec make\n# b\n", _CONFIG.encode() + b"[user]\nname = n\n"]
