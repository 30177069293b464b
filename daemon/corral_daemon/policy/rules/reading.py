"""Every command that a script starts, followed through wrappers and nested shells."""

from collections.abc import Sequence
from typing import NamedTuple

from corral_daemon.policy.rules import syntax
from corral_daemon.policy.rules.words import Dynamic, ScriptState, TooComplex
from corral_daemon.policy.rules.wrappers import UNWRAP, WRAPPERS

_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")


class FoundIn(NamedTuple):
    """Where in another command's words a command was found."""

    parent: int  # An index into Reading.commands.
    position: int
    in_script: bool  # Inside the word at `position`, rather than from that word on.


class FoundCommand(NamedTuple):
    words: Sequence[str]
    needs_rule: bool
    source: FoundIn | None


def is_system_program(path: str) -> bool:
    return path.rpartition("/")[0] in _SYSTEM_FOLDERS


class Reading(ScriptState):
    def __init__(self, subject: str | Sequence[str]) -> None:
        """`subject` is a script, or the words of one command."""
        self.commands: list[FoundCommand] = []  # Each comes before those that it starts.
        self.complete = True
        try:
            if isinstance(subject, str):
                super().__init__(len(subject))
                self._script(subject, None, [])
            else:
                super().__init__(sum(map(len, subject)) + len(subject))
                self._command(subject, None, [])
        except TooComplex:
            self.complete = False
        if not self.complete:
            self.mark_uncertain()

    def _script(self, text: str, source: FoundIn | None, outer: list[list[str]]) -> None:
        found: list[syntax.SimpleCommand] = []
        try:
            syntax.parse(text, self, found)
        except TooComplex:
            self.complete = False  # What was found up to there is still judged.
        # A loop or a group passes its input on to the commands inside it.
        shared = [text for words, feed in found if not words for text in _drain(feed)]
        for words, feed in found:
            self._command(words, source, [feed, shared, *outer])
            if words and words[0] in ("echo", "printf"):
                feed.append(_printed(words))

    def _command(
        self, words: Sequence[str], source: FoundIn | None, feeds: list[list[str]]
    ) -> None:
        if not words:
            return
        program = words[0]
        name = program.rpartition("/")[2]
        if isinstance(program, Dynamic):
            self.mark_uncertain()
        if name not in UNWRAP:
            self.commands.append(FoundCommand(words, True, source))
            if isinstance(program, Dynamic) and name.startswith(("$", "`")):
                with self:  # As in `$SUDO rm`: it may well be a wrapper, or nothing.
                    self.spend(len(words))
                    self._command(words[1:], None, feeds)
            return

        inner, certain, runs_input, needs_rule = UNWRAP[name](words)
        if not certain:
            self.mark_uncertain()
        if inner or not needs_rule or name in WRAPPERS:
            self.plain = False
        parent = len(self.commands)
        genuine = name == program or is_system_program(program)
        self.commands.append(FoundCommand(words, needs_rule or not genuine, source))
        with self:
            for position, command in inner:
                if isinstance(command, str):
                    self._script(command, FoundIn(parent, position, True), feeds)
                else:
                    self.spend(len(command))
                    self._command(command, FoundIn(parent, position, False), feeds)
            if runs_input:
                for text in [text for feed in feeds for text in _drain(feed)]:
                    self._script(text, None, [])


def _drain(feed: list[str]) -> list[str]:
    texts = feed.copy()
    feed.clear()
    return texts


def _printed(words: Sequence[str]) -> str:
    """Roughly what echo or printf writes, in case a shell reads it."""
    arguments = words[2:] if len(words) > 1 and words[1].startswith("-") else words[1:]
    return (" " if words[0] == "echo" else "\n").join(arguments).replace("\\n", "\n")
