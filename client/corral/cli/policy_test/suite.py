"""The file of tests, and how a run is compared with it. docs/reference/review.md has both.

In a difference, `-` is the expected and `+` the actual.
"""

import difflib
import hashlib
import os
import stat
import tomllib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from ...errors import CorralError
from .._trial import Outcome

MAX_CHARACTERS = 4 << 20
_SHOWN = 40
_COMPARED = 2000  # difflib's cost grows with the square.

T = TypeVar("T")
Snapshot = dict[str, tuple[object, ...]]

Text = Annotated[str, Meta(min_length=1)]
Word = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Name = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Denied(Table):
    operation: Literal["read", "write", "connect", "execute", "git"]
    target: Name


class Case(Table):
    name: Text
    run: Name | Annotated[list[Word], Meta(min_length=1)]
    exit: Annotated[int, Meta(ge=0, le=255)] | Literal["nonzero", "any", "rejected"] = 0
    stdout: str | None = None
    output_has: Text | list[Text] = []
    output_lacks: Text | list[Text] = []
    denied: Denied | list[Denied] | None = None
    changed: Name | list[Name] = []
    unchanged: Name | list[Name] = []
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 60
    home: Name | None = None
    env: dict[Name, Word] = {}
    fixtures: dict[Name, str] = {}

    @property
    def argv(self) -> list[str]:
        return ["/bin/sh", "-c", self.run] if isinstance(self.run, str) else self.run


class Suite(Table):
    test: Annotated[list[Case], Meta(min_length=1)]
    version: Literal[1] = 1
    profile: Name = "workspace"
    # Real folders, in place of scratch ones.
    workspace: Name | None = None
    home: Name | None = None
    env: dict[Name, Word] = {}
    fixtures: dict[Name, str] = {}


def load(path: str) -> Suite:
    """Its `workspace` and `home` come back as absolute paths."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is larger than {MAX_CHARACTERS >> 20} MiB")
        suite = msgspec.convert(tomllib.loads(text), Suite)
        _check(suite, os.path.dirname(path))
    except OSError as error:
        raise CorralError("invalid_config", f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CorralError("invalid_config", f"{path}: it is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CorralError("invalid_config", f"{path}: {error}") from None
    return suite


def _check(suite: Suite, folder: str) -> None:
    suite.workspace = _folder(suite.workspace, folder, "$.workspace")
    suite.home = _folder(suite.home, folder, "$.home")
    names = set()
    for index, case in enumerate(suite.test):
        key = f"$.test[{index}]"
        if case.name in names:
            raise ValueError(f"an earlier test is named {case.name!r} too - at `{key}.name`")
        names.add(case.name)
        case.home = _folder(case.home, folder, f"{key}.home")
        for owner, fixtures in (("$", suite.fixtures), (key, case.fixtures)):
            for name, text in fixtures.items():
                problem = _fixture_problem(name, text, suite.workspace, case.home or suite.home)
                if problem:
                    raise ValueError(f"{name!r} {problem} - at `{owner}.fixtures`")


def _folder(written: str | None, folder: str, key: str) -> str | None:
    if written is None:
        return None
    path = os.path.realpath(os.path.join(folder, os.path.expanduser(written)))
    if not os.path.isdir(path):
        raise ValueError(f"{path} is not a folder - at `{key}`")
    return path


def _fixture_problem(name: str, text: str, workspace: str | None, home: str | None) -> str | None:
    """Fixtures are written with no sandbox, so they must stay in the scratch folders."""
    in_home = name.startswith("~/")
    if home if in_home else workspace:
        return f"would be written to the real {'home' if in_home else 'workspace'}"
    rest = name.removeprefix("~/" if in_home else "../outside/")
    if rest.startswith("/") or ".." in rest.split("/"):
        return "is not in the workspace, ~/ or ../outside/"
    if name.endswith("/") and text:
        return 'is a folder, so its value must be ""'
    return None


class Folders(NamedTuple):
    workspace: Path
    home: Path

    def locate(self, name: str) -> Path:
        if name == "~" or name.startswith("~/"):
            return Path(f"{self.home}{name[1:]}")
        return self.workspace / name


def _each(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]


def compare_command(case: Case, ran: Outcome | CorralError, folders: Folders) -> Iterator[str]:
    if isinstance(ran, CorralError):
        if not (ran.code == case.exit == "rejected"):
            yield from (f"- exit: {case.exit}", f"+ no result: {ran.message}")
            return
        ran = Outcome(0, False, "", ran.message, [])
    elif ran.timed_out:
        yield from (f"- exit: {case.exit}", f"+ still running after {case.timeout:g} seconds")
    elif case.exit == "nonzero" and ran.exit_code == 127:
        # A typo, or a program that is not installed, must not pass for a denial.
        yield from ("- exit: nonzero", "+ exit: 127, as a program was not found")
    elif not _is_wanted_exit(case.exit, ran.exit_code):
        yield from (f"- exit: {case.exit}", f"+ exit: {ran.exit_code}")
    yield from _compare_output(case, ran)
    if case.denied is not None:
        yield from _compare_denials(_each(case.denied), ran.denials, folders)


def _is_wanted_exit(wanted: int | str, exit_code: int) -> bool:
    if wanted == "nonzero":
        return exit_code != 0
    return wanted in ("any", exit_code)


def _compare_output(case: Case, ran: Outcome) -> Iterator[str]:
    if case.stdout not in (None, ran.stdout):
        wanted, got = (text.splitlines(keepends=True) for text in (case.stdout or "", ran.stdout))
        same = next(i for i, (a, b) in enumerate(zip_longest(wanted, got)) if a != b)
        wanted, got = wanted[same : same + _COMPARED], got[same : same + _COMPARED]
        changes = [line for line in difflib.unified_diff(wanted, got, n=0) if line[0] != "@"][2:]
        yield from (f"{line[0]} stdout: {line[1:]!r}" for line in changes[:_SHOWN])
    for text in _each(case.output_has):
        if text not in ran.stdout and text not in ran.stderr:
            yield from (f"- output has: {text!r}", "+ it does not")
    for text in _each(case.output_lacks):
        if text in ran.stdout or text in ran.stderr:
            yield from (f"- output lacks: {text!r}", "+ it is there")


def _compare_denials(
    wanted: list[Denied], got: list[dict[str, Any]], folders: Folders
) -> Iterator[str]:
    def same(expected: Denied, denial: dict[str, Any]) -> bool:
        target = denial["target"]
        if expected.operation != denial["operation"]:
            return False
        if target.startswith("/"):
            return bool(target == os.path.realpath(folders.locate(expected.target)))
        return expected.target.lower() in (target, target.rpartition(":")[0])

    missing = [each for each in wanted if not any(same(each, denial) for denial in got)]
    if missing or (got and not wanted):
        if not missing:
            yield "- denied: nothing"
        yield from (f"- denied: {each.operation} {each.target}" for each in missing)
        others = [denial for denial in got if not any(same(each, denial) for each in wanted)]
        if not others:
            yield "+ no such denial"
        yield from (f"+ denied: {each['operation']} {each['target']}" for each in others)


def snapshots(case: Case, folders: Folders) -> dict[str, Snapshot]:
    names = (*_each(case.changed), *_each(case.unchanged))
    return {name: _snapshot(str(folders.locate(name))) for name in names}


def _snapshot(top: str) -> Snapshot:
    """A link that a test names counts with its target. Those in a folder are not followed."""
    found: Snapshot = {}
    todo = [(top, ".")]
    if os.path.islink(top):
        todo.append((os.path.realpath(top), "->"))
    while todo:
        path, name = todo.pop()
        try:
            status = os.lstat(path)
            found[name] = (status.st_mode,)
            if stat.S_ISDIR(status.st_mode):
                todo += ((f"{path}/{entry}", f"{name}/{entry}") for entry in os.listdir(path))
                continue
            found[name] += (status.st_ino, status.st_size, status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    found[name] += (hashlib.file_digest(file, "sha256").digest(),)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
    return found


def compare_files(
    case: Case, before: dict[str, Snapshot], after: dict[str, Snapshot]
) -> Iterator[str]:
    for name in _each(case.changed):
        if before[name] == after[name]:
            yield f"- changed: {name}"
            yield f"+ {'unchanged' if after[name] else 'absent'}: {name}"
    for name in _each(case.unchanged):
        old, new = before[name], after[name]
        if old != new:
            yield f"- unchanged: {name}"
            for entry in sorted({entry for entry, _ in old.items() ^ new.items()})[:_SHOWN]:
                how = "created" if entry not in old else "changed" if entry in new else "removed"
                yield f"+ {how}: {os.path.normpath(os.path.join(name, entry))}"
