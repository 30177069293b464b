"""The prefix that an approval of "always" would save."""

import re
from collections.abc import Sequence

from corral_daemon.policy.rules.reading import Command, Reading
from corral_daemon.policy.rules.words import MAX_DEPTH, Dynamic
from corral_daemon.policy.rules.wrappers import SHELLS, WRAPPERS

_INTERPRETERS = (
    "python pythonw py pypy ipython node nodejs deno bun tsx ts-node perl ruby irb php lua luajit "
    "julia R Rscript java tclsh expect awk gawk mawk sed pwsh powershell osascript source ."
)
# Each takes a subcommand or an operand, and can do nearly anything without one.
_TOOLS = "git gh hg cargo go pip apt apt-get systemctl find ssh curl wget parallel tmux screen"
_LAUNCHERS = "npm pnpm yarn uv pipx poetry pipenv pdm hatch conda bundle docker podman kubectl"
_RUNNERS = ("npx", "pnpx", "bunx", "uvx")
_RUN = ("run", "run-script", "exec", "x", "dlx", "eval", "tool", "compose")
_CODE_TAKERS = frozenset([*SHELLS, *_INTERPRETERS.split()])
_RUN_TAKERS = frozenset([*_LAUNCHERS.split(), "deno", "bun"])
_OPEN_ENDED = frozenset([*_CODE_TAKERS, *_RUN_TAKERS, *_RUNNERS, *_TOOLS.split()])

# The word after any other option may be only that option's value.
_BEFORE_OPERAND = re.compile(r"--|--no-pager|--yes|--[\w-]+=.*|-[BOsuxy]")
_BEFORE_CODE = re.compile(r"-[a-z]*[cem]|-jar")
_VERSION = re.compile(r"(?<=[A-Za-z])[-@]?\d[\d.]{0,16}[a-z]?$")


def propose_prefix(
    script_or_argv: str | Sequence[str], wanted: Sequence[str] | None
) -> list[str] | None:
    reading = Reading(script_or_argv)
    if not reading.certain:
        return None
    commands = [c.words for c in reading.commands if _is_outermost(c, reading.commands)]
    prefixes = [words[: len(wanted)] for words in commands] if wanted else []
    candidates = [prefix for prefix in prefixes if list(prefix) == list(wanted or ())][:1]
    if len(commands) == 1:
        candidates.append(commands[0])
    for prefix in candidates:
        if all(map(_can_be_saved, prefix)) and not _is_too_broad(prefix):
            return [str(word) for word in prefix]
    return None


def _is_outermost(command: Command, commands: list[Command]) -> bool:
    """Whether it needs a rule, and no command around it does."""
    needs_rule = command.needs_rule
    while needs_rule and command.source:
        command = commands[command.source.parent]
        needs_rule = not command.needs_rule
    return needs_rule


def _can_be_saved(word: str) -> bool:
    return not isinstance(word, Dynamic) and not re.search("[\ud800-\udfff]", word)


def _is_too_broad(words: Sequence[str]) -> bool:
    """Whether words added after these could still choose what runs."""
    for _ in range(MAX_DEPTH):
        if not words or not words[0]:
            return True
        name = _VERSION.sub("", words[0].rpartition("/")[2])
        if name in WRAPPERS:
            inner = WRAPPERS[name](words).inner
            if not inner or isinstance(inner[0].command, str):
                return True
            words = words[inner[0].position :]
            continue
        if name == "rm":
            return all(word.startswith("-") for word in words[1:])
        if name not in _OPEN_ENDED:
            return False
        rest = _from_operand(words, name in _CODE_TAKERS)
        if name in _RUN_TAKERS and rest and rest[0] in _RUN:
            words = ["uv" if rest[0] in ("tool", "compose") else "npx", *rest[1:]]
        elif name == "ssh":
            words = rest[1:]
        elif name in _RUNNERS:
            words = rest
        else:
            return not rest or rest[0] == "/dev/stdin"
    return True


def _from_operand(words: Sequence[str], takes_code: bool) -> Sequence[str]:
    for at in range(1, len(words)):
        before = words[at - 1]
        if words[at] == "-":
            break
        if not words[at].startswith(("-", "+")) and (
            not before.startswith(("-", "+"))
            or _BEFORE_OPERAND.fullmatch(before)
            or (takes_code and _BEFORE_CODE.fullmatch(before))
        ):
            return words[at:]
    return ()
