"""Judges commands by a set of rules, and proposes new rules.

The two directions are not alike. A `forbidden` or `prompt` rule holds if any command in a script
matches it, under any path. An `allow` rule counts only if every command is allowed, is spelled out,
and is the program that its name suggests.
"""

import copy
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from corral_daemon.base import limits
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.rules.declarations import Decision, Declarations, PrefixRule
from corral_daemon.policy.rules.reading import FoundCommand, Reading, is_system_program
from corral_daemon.policy.rules.words import Dynamic
from corral_daemon.policy.rules.wrappers import SHELLS, WRAPPERS

MAX_MATCHES = 64
_SHOWN_CHARACTERS = 200
_RANK = {"forbidden": 0, "prompt": 1, "allow": 2}
_RM = re.compile(r"""r[\\'"$\n]*+m(?!\w)""")
_CHARACTER_CODE = re.compile(r"\\[0-7xuU]")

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


class Judgement(NamedTuple):
    decision: Decision | None = None
    # Strictest first: {command, prefix, decision, justification, origin}.
    matches: Sequence[dict[str, Any]] = ()
    reason: str = ""
    dangerous: bool = False
    unsandboxed: bool = False


_NOTHING = Judgement()


class _Match(NamedTuple):
    words: Sequence[str]
    rule: PrefixRule

    def describe(self, decision: str | None = None) -> dict[str, Any]:
        words = [str(word) for word in self.words]
        return {
            "command": words,
            "prefix": words[: len(self.rule.pattern)],
            "decision": decision or self.rule.decision,
            "justification": self.rule.justification,
            "origin": self.rule.origin,
        }


class _Index:
    """Rules by their first word."""

    def __init__(self, rules: Iterable[PrefixRule]) -> None:
        self.by_program: dict[str, list[tuple[list[Sequence[str]], PrefixRule]]] = {}
        for rule in rules:
            programs, *rest = rule.choices()
            for program in set(programs):
                self.by_program.setdefault(program, []).append((rest, rule))

    def find(self, names: Iterable[str], words: Sequence[str]) -> tuple[list[PrefixRule], bool]:
        """The rules that match as written, and whether an expansion could make another match."""
        found = []
        possible = False
        for name in names:
            for rest, rule in self.by_program.get(name, ()):
                for at, choices in enumerate(rest, 1):
                    if at == len(words):
                        break
                    if words[at] not in choices:
                        possible = possible or isinstance(words[at], Dynamic)
                        break
                else:
                    found.append(rule)
        return found, possible


class RuleSet:
    def __init__(self, files: Sequence[Declarations] = ()) -> None:
        rules = [rule for file in files for rule in file.prefixes]
        unsandboxed = [rule for file in files for rule in file.unsandboxed]
        self._empty = not rules and not unsandboxed
        self._strict = _Index(rule for rule in rules if rule.decision != "allow")
        self._allowing = _Index(rule for rule in rules if rule.decision == "allow")
        self._unsandboxed = _Index(unsandboxed)
        self._executables = {name: at for file in files for name, at in file.executables.items()}
        self._grants = [grant for file in files for grant in file.grants]

        hosts = [host for file in files for host in file.hosts]
        asked = [host for host, decision in hosts if decision == "prompt"]
        # An allow list has no exceptions, so an entry that shares a host with a `prompt` goes.
        self.allowed_hosts = tuple(
            str(host)
            for host, decision in hosts
            if decision == "allow" and not any(overlap(host, other) for other in asked)
        )
        self.asked_hosts = tuple(asked)
        self.denied_hosts = tuple(host for host, decision in hosts if decision == "forbidden")

    def grants(self, workspace: str, profile: str) -> list[dict[str, Any]]:
        key = os.path.normpath(workspace), profile
        return [copy.deepcopy(r.grant) for r in self._grants if (r.workspace, r.profile) == key]

    def restricting(self, program: str) -> list[PrefixRule]:
        return [rule for _, rule in self._strict.by_program.get(program, ())]

    def judge_script(self, script: str) -> Judgement:
        if self._empty and not _may_name_rm(script):
            return _NOTHING
        return self._judge(Reading(script))

    def judge_argv(self, argv: Sequence[str]) -> Judgement:
        if self._empty and not _may_name_rm(" ".join(argv)):
            return _NOTHING
        return self._judge(Reading(argv))

    def _trusted_names(self, program: str) -> Sequence[str]:
        """Anyone can make a program called `make`, so few paths get the rights of the bare name."""
        if "/" not in program:
            return (program,)
        name = program.rpartition("/")[2]
        paths = self._executables.get(name)
        trusted = is_system_program(program) if paths is None else program in paths
        return (program, name) if trusted else (program,)

    def _judge(self, reading: Reading) -> Judgement:
        matches: list[_Match] = []
        allowed = reading.certain
        dangerous = None
        # For each command, how many of its words an allow rule spells out.
        allowed_words: list[int] = []
        listed = set()  # A command can be written twice, or read twice in a nested script.
        for command in reading.commands:
            words = command.words
            rules, possible = self._strict.find(_all_names(words[0]), words)
            allowing, _ = self._allowing.find(self._trusted_names(words[0]), words)
            length = _inherited(command, allowed_words)
            for rule in allowing:
                if Dynamic not in map(type, words[: len(rule.pattern)]):
                    length = max(length, len(rule.pattern))
                    rules.append(rule)
            allowed_words.append(length)
            if rules and tuple(words) not in listed:
                listed.add(tuple(words))
                matches += [_Match(words, rule) for rule in dict.fromkeys(rules)]
            if possible or (command.needs_rule and not length):
                allowed = False
            if not length and _is_forced_rm(words):
                dangerous = dangerous or words

        if not (matches or dangerous or self._unsandboxed.by_program) and reading.complete:
            return _NOTHING
        matches.sort(key=lambda match: _RANK[match.rule.decision])
        described = [match.describe() for match in matches[:MAX_MATCHES]]
        decision: Decision | None = matches[0].rule.decision if matches else None
        if decision in ("forbidden", "prompt"):
            return Judgement(decision, described, _objection(matches[0]), bool(dangerous))
        if not reading.complete and self._strict.by_program:
            reason = "the script is too long or too deeply nested to check against the rules"
            return Judgement("prompt", described, reason, bool(dangerous))

        reason = ""
        if dangerous:
            reason = f"`{_shown(dangerous)}` removes files by force"
        elif decision and allowed:
            reason = "rules allow every command in it"
        leaving = self._leaving_sandbox(reading)
        described += [match.describe("unsandboxed") for match in leaving[:MAX_MATCHES]]
        decision = decision if allowed else None
        return Judgement(decision, described, reason, bool(dangerous), bool(leaving))

    def _leaving_sandbox(self, reading: Reading) -> list[_Match]:
        """A match for every command, or none at all."""
        if not reading.plain or not self._unsandboxed.by_program:
            return []
        matches = []
        for words, _, _ in reading.commands:
            rules, _ = self._unsandboxed.find(self._trusted_names(words[0]), words)
            if not rules:
                return []
            matches.append(_Match(words, rules[0]))
        return matches


def overlap(allowed: HostRule, asked: HostRule) -> bool:
    return allowed.spans(asked.host, allowed.port) or asked.spans(allowed.host, None)


def _may_name_rm(text: str) -> bool:
    return bool(_RM.search(text) or ("$'" in text and _CHARACTER_CODE.search(text)))


def _all_names(program: str) -> Iterable[str]:
    if "/" not in program:
        return (program,)
    return dict.fromkeys((program, os.path.normpath(program), program.rpartition("/")[2]))


def _inherited(command: FoundCommand, allowed_words: list[int]) -> int:
    """A rule for `sudo make` also allows that `make`. A rule for `sudo` alone does not."""
    if command.source is None:
        return 0
    parent, position, in_script = command.source
    length = max(allowed_words[parent] - position, 0)
    return sys.maxsize if length and in_script else length


def _is_forced_rm(words: Sequence[str]) -> bool:
    if words[0] != "rm" and not words[0].endswith("/rm"):
        return False
    for word in words[1:]:
        if word == "--":
            break
        if word.startswith("--"):
            if "--force".startswith(word):
                return True
        elif word.startswith("-") and "f" in word:
            return True
    return False


def _shown(words: Sequence[str]) -> str:
    text = " ".join(word if isinstance(word, Dynamic) else shlex.quote(word) for word in words)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return text if text.isprintable() else "".join(repr(character)[1:-1] for character in text)


def _objection(match: _Match) -> str:
    words, rule = match
    prefix = _shown(words[: len(rule.pattern)])
    if rule.decision == "forbidden":
        why = rule.justification or f"a rule forbids commands starting with `{prefix}`"
        return f"`{_shown(words)}` rejected: {why}"
    why = rule.justification or f"a rule asks about commands starting with `{prefix}`"
    return f"`{_shown(words)}` needs approval: {why}"


def propose_prefix(
    script_or_argv: str | Sequence[str], wanted: Sequence[str] | None
) -> list[str] | None:
    """The prefix that an approval of "always" would save. `wanted` is the model's suggestion."""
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


def _is_outermost(command: FoundCommand, commands: list[FoundCommand]) -> bool:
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
    for _ in range(limits.JUDGED_SCRIPT_DEPTH):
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
