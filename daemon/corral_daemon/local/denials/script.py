"""What a command's script says about its error messages: where they arose, and if they are its own.

`cat build.log` prints the very line that a refused `touch` prints, and a model's command has one
stream for both. So in a script that displays text, a message must come from a program that ran.

This runs on the daemon's loop, and so reads only the two ends of a long script.
"""

import os
import re
import shlex
from collections.abc import Sequence
from functools import cached_property

from corral_daemon.base import limits
from corral_daemon.policy.rules.reading import Reading

_MAX_FOLDERS = 8
_MAX_OPERANDS = 64
_HOME = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_TAKES_FOLDER = ("git", "make", "tar", "ninja", "env", "go")  # After -C.

_SHELLS = {"bash", "sh", "dash", "zsh"}
_COPIERS = {"cat", "head", "tail"}
_SEARCHERS = {"grep", "egrep", "rg", "ag"}
_VIEWERS = _COPIERS | _SEARCHERS | {"sed", "awk", "less", "more", "bat", "nl", "tac", "jq", "diff"}
_GIT_VIEWERS = {"log", "show", "diff", "grep", "blame", "cat-file"}
# These print nothing of their own but errors.
_QUIET = {"echo", "printf", "cd", "true", "false", "exit", ":", "sort", "uniq", "cut", "wc", "tr"}
_FILE_NAME = re.compile(r"""(?<![^\s/'"])([^\s/:'"]+)(?=/?['"]|/?: | \()""")


class Script:
    def __init__(self, argv: Sequence[str], cwd: str, home: str) -> None:
        most = limits.DENIAL_SCRIPT_CHARACTERS
        if len(argv) > 2 and re.fullmatch(r"-\w*c", argv[-2]):
            text = argv[-1]
        else:
            text = shlex.join(word[:most] for word in argv[:_MAX_OPERANDS])
        self.text = text if len(text) <= 2 * most else f"{text[:most]}\n{text[-most:]}"
        self._cwd = cwd
        self._home = home

    @cached_property
    def commands(self) -> list[list[str]]:
        """Each begins with its program's bare name."""
        found = Reading(self.text).commands
        return [[os.path.basename(words[0]), *words[1:]] for words, _, _ in found]

    def expanded(self, word: str) -> str:
        return _HOME.sub(lambda _: self._home, word)

    @cached_property
    def folders(self) -> list[str]:
        """Where a relative path may have been meant, in order. Empty if that cannot be told."""
        folders, at = [self._cwd], self._cwd
        for words in self.commands:
            moves = words[0] in ("cd", "pushd")
            if moves:
                named = words[-1] if len(words) > 1 else "~"
            elif words[0] in _TAKES_FOLDER and "-C" in words[:-1]:
                named = words[words.index("-C") + 1]
            else:
                continue
            named = self.expanded(named)
            if "$" in named or "`" in named or len(folders) > _MAX_FOLDERS:
                return []
            folder = os.path.join(at, named)
            if os.path.isdir(folder):
                folders.append(folder)
                at = folder if moves else at
        return folders

    def only_quotes(self, line: str, *, failed: bool) -> bool:
        """Whether the error message in `line` is text that the script displayed."""
        if line.strip() in self.text:
            return True
        if self._acting and not self._displays:
            return False
        speaker = os.path.basename(line.partition(": ")[0])
        if speaker in ("fatal", "error", "warning"):
            speaker = "git"
        names = _FILE_NAME.findall(line.partition(": ")[2])
        names_operand = any(name in self._words and not name.isdigit() for name in names)
        if speaker in _SHELLS:
            return not (names_operand or "$" in self.text or "/dev/tcp/" in self.text)
        if speaker in _COPIERS & self._programs:
            operands = " ".join(" ".join(words) for words in self.commands if words[0] == speaker)
            return not (names_operand or re.search(r"[$*?{]", operands) or "xargs" in self._words)
        if speaker in self._acting or (speaker in self._programs and (failed or speaker != "git")):
            return False
        return not (self._acting and (failed or names_operand))

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"[^\s/:'\"<>;&|()=,]+", self.text))

    @cached_property
    def _programs(self) -> set[str]:
        return {words[0] for words in self.commands}

    @cached_property
    def _acting(self) -> set[str]:
        """The programs that do more than pass text on."""
        acting = {words[0] for words in self.commands if not _is_git_viewer(words)}
        return acting - _VIEWERS - _QUIET - _SHELLS if self.commands else {"unknown"}

    @cached_property
    def _displays(self) -> bool:
        """Whether it prints stored text. A filter in a pipeline does not, nor `tail` of its log."""
        operands: list[str] = []
        for words in self.commands:
            searches_tree = words[0] in _SEARCHERS and re.search(r" -\w*[rR]", " ".join(words))
            if searches_tree or _is_git_viewer(words):
                return True
            if words[0] in _VIEWERS:
                operands += words[1:]
        for operand in operands[:_MAX_OPERANDS]:
            if re.search(rf"(>|\btee (-a )?) *[\"']?{re.escape(operand[:256])}", self.text):
                continue
            places = (os.path.join(at, self.expanded(operand)) for at in self.folders)
            if operand.startswith("*.") or (operand and any(map(os.path.exists, places))):
                return True
        return False


def _is_git_viewer(words: list[str]) -> bool:
    return words[0] == "git" and not _GIT_VIEWERS.isdisjoint(words[1:4])
