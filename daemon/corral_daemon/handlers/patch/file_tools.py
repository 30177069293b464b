"""Write and Edit, for models that do not know apply_patch. Each call is a patch of one file.

Users have hooks that guard paths by reading a patch's text. So hooks, and whoever is asked for an
approval, are shown each call as a patch too.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.text import OsText
from corral_daemon.handlers.patch import language
from corral_daemon.handlers.patch.call import Arguments
from corral_daemon.handlers.patch.edit import encoded
from corral_daemon.handlers.patch.language import INSERT, REMOVE, Chunk, Line, Operation, Patch
from corral_daemon.handlers.patch.replace import replace_text
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context, expand_home
from corral_daemon.tools.spec import Handler, HookView, Json, Key, Tool, object_schema, typed

PATH = typed("string", "The file's path: absolute, or relative to the workspace.")


class _InFile(msgspec.Struct, kw_only=True):
    file_path: OsText
    environment_id: str | None = None

    def __post_init__(self) -> None:
        if not self.file_path or "\n" in self.file_path:
            raise ValueError("file_path must be a path on one line")

    def operation(self) -> Operation:
        raise NotImplementedError


class _Write(_InFile):
    content: str

    def operation(self) -> Operation:
        data = encoded(self.content)
        return Operation("add", self.file_path, self.content, rewrite=lambda *_: data)


class _Edit(_InFile):
    old_string: str
    new_string: str
    replace_all: bool = False

    def operation(self) -> Operation:
        old, new = self.old_string, self.new_string
        if old == new:
            raise ValueError("old_string and new_string are the same, so nothing would change")
        rewrite = partial(replace_text, old, new, self.replace_all)
        if not old:
            return Operation("add", self.file_path, new, rewrite=rewrite)
        lines = [*_signed(REMOVE, old), *_signed(INSERT, new)]
        chunk = Chunk("every occurrence" if self.replace_all else None, lines)
        return Operation("update", self.file_path, chunks=[chunk], rewrite=rewrite)


def _signed(sign: str, text: str) -> list[Line]:
    if text.count("\n") > limits.PATCH_LINES:
        raise ValueError(f"a string may have {limits.PATCH_LINES} lines")
    return [Line(sign, line) for line in text.removesuffix("\n").split("\n")] if text else []


def _parse(kind: type[_InFile], payload: Any) -> Arguments:
    if isinstance(payload, str):  # A hook has put a patch of its own in the call's place.
        return Arguments(payload)
    given = parser(kind)(payload)
    return Arguments("", given.environment_id, operation=given.operation())


def _for_hooks(kind: type[_InFile], context: Context, payload: Any) -> Json:
    if isinstance(payload, str):
        return {"command": payload}
    given = parser(kind)(payload)
    environment = context.environment(given.environment_id)
    workspace, named = environment.cwd, expand_home(given.file_path, environment)
    path = os.path.normpath(os.path.join(workspace, named)).removeprefix(f"{workspace}/")
    patch = Patch([replace(given.operation(), path=path)], given.environment_id)
    return {**payload, "file_path": named, "command": language.render(patch)}


_TOOLS: dict[str, tuple[type[_InFile], str, Json]] = {
    "Write": (
        _Write,
        "Creates a file, and its folders, or replaces all that it holds. To change a part of a "
        "file, use Edit.",
        object_schema(
            ["file_path", "content"], file_path=PATH, content=typed("string", "The whole text.")
        ),
    ),
    "Edit": (
        _Edit,
        "Replaces exact text in a file. It changes nothing unless old_string occurs exactly once, "
        "or replace_all is true. Leave out the line numbers that Read shows.",
        object_schema(
            ["file_path", "old_string", "new_string"],
            file_path=PATH,
            old_string=typed("string", "The text to replace, with its exact indentation."),
            new_string=typed("string", "The text to put in its place."),
            replace_all=typed("boolean", "Replace every occurrence. Default: false."),
        ),
    ),
}


def writing_tools(context: Context, run: Handler, hook_names: tuple[str, ...]) -> Iterator[Tool]:
    for name, (kind, description, schema) in _TOOLS.items():
        yield Tool(
            key=Key(None, name),
            description=description,
            parameters=context.with_environment_id(schema),
            parse=partial(_parse, kind),
            run=run,
            hook_view=HookView(hook_names, None, partial(_for_hooks, kind, context)),
        )
