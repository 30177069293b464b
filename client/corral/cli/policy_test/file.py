"""The file of tests. docs/guide/review.md describes it."""

import os
import tomllib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ...errors import CorralError

MAX_CHARACTERS = 4 << 20

Text = Annotated[str, Meta(min_length=1)]
Word = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Name = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]


class Table(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Denied(Table):
    operation: Literal["read", "write", "connect"]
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
                if problem := _fixture_problem(
                    name, text, suite.workspace, case.home or suite.home
                ):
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
