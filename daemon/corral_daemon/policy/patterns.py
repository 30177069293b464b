"""The patterns of `deny` and `read_only`, such as `**/*.pem`."""

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

_MARKS = re.compile(r"[*?[{]")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_CHOICES = 64


class Pattern(NamedTuple):
    folder: str  # Absolute. All that matches lies beneath it.
    parts: tuple[str, ...]  # Each matches one name, or is `**`.
    denies: bool  # If not, what matches is read-only.
    origin: str

    def __str__(self) -> str:
        return "/".join((self.folder.rstrip("/"), *self.parts))

    def matches(self, path: str) -> bool:
        return len(self.parts) in self._progress(path)[-1]

    def covers(self, path: str) -> bool:
        """Whether it matches `path`, or a folder above it."""
        return any(len(self.parts) in reached for reached in self._progress(path))

    def may_match_in(self, folder: str) -> bool:
        return folder == self.folder or any(n < len(self.parts) for n in self._progress(folder)[-1])

    def _progress(self, path: str) -> list[set[int]]:
        """After each name of `path`, how many of the parts may have been used up."""
        prefix = self.folder.rstrip("/") + "/"
        if not path.startswith(prefix):
            return [set()]
        parts, reached, progress = self.parts, {0}, []
        for name in path[len(prefix) :].split("/"):
            deep = {n for n in reached if parts[n : n + 1] == ("**",)}
            trying = (reached - deep - {len(parts)}) | {n + 1 for n in deep}
            reached = deep | {n + 1 for n in trying if _matcher(parts[n])(name)}
            progress.append(reached)
        return progress


@functools.lru_cache(maxsize=1024)
def _matcher(part: str) -> Callable[[str], object]:
    return re.compile(name_expression(part)).match


def name_expression(part: str) -> str:
    return fnmatch.translate(part.replace("[^", "[!"))


def is_pattern(text: str) -> bool:
    return bool(_MARKS.search(text))


def spellings(text: str) -> list[str]:
    """With each `{a,b}` written out. Raises ValueError."""
    done, todo = [], [text]
    while todo:
        text = todo.pop()
        choice = _CHOICE.search(text)
        if choice:
            start, end = text[: choice.start()], text[choice.end() :]
            todo += (start + each + end for each in reversed(choice[1].split(",")))
        elif "{" in text or text.count("[") > text.count("]"):
            raise ValueError("a bracket is not closed, or braces hold no comma")
        else:
            done.append(text)
        if len(done) + len(todo) > _MAX_CHOICES:
            raise ValueError(f"its braces make more than {_MAX_CHOICES} patterns")
    return done


def split(text: str) -> tuple[str, tuple[str, ...]]:
    """The plain path that `text` starts with, and the parts after it. Raises ValueError."""
    names = text.split("/")
    first = next((at for at, name in enumerate(names) if is_pattern(name)), len(names))
    parts: list[str] = []
    for name in names[first:]:
        if name == ".." or ("**" in name and name != "**"):
            raise ValueError("`**` must stand alone between slashes, and `..` cannot follow a `*`")
        if name not in ("", ".") and [name, *parts[-1:]] != ["**", "**"]:
            parts.append(name)
    if parts[-1:] == ["**"]:  # A rule covers all beneath what it names.
        parts.pop()
    return "/".join(names[:first]) or ("/" if text.startswith("/") else "."), tuple(parts)
