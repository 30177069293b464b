"""Read: a file's numbered lines, as the sandbox lets a command see them."""

import codecs
import json
import os
from functools import partial
from typing import Annotated

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import LargeResults
from corral_daemon.base.text import OsText, visible
from corral_daemon.executor.files import Files
from corral_daemon.executor.interface import Environment
from corral_daemon.handlers.patch.file_tools import PATH
from corral_daemon.handlers.patch.matching import Lines
from corral_daemon.handlers.patch.pacing import Pause, paced
from corral_daemon.orchestrator.approvals import Question, Rejected
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.approval import Situation
from corral_daemon.policy.profile import Grant
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context, expand_home
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.results import image_item, is_image
from corral_daemon.tools.spec import Key, Outcome, Tool, object_schema, typed

_LINES = 2000
_LINE_CHARACTERS = 2000
_CHARACTERS = 60_000
_FIRST_BYTES = limits.MIB
_SNIFFED_BYTES = 8000
_WIDE = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class _Arguments(msgspec.Struct):
    file_path: OsText
    offset: Annotated[int, msgspec.Meta(ge=0)] = 1
    limit: Annotated[int, msgspec.Meta(ge=1)] = _LINES
    environment_id: str | None = None


class ReadTool:
    def __init__(self, orchestrator: Orchestrator, large: LargeResults) -> None:
        self._orchestrator = orchestrator
        self._large = large

    def tool(self, context: Context) -> Tool:
        schema = object_schema(
            ["file_path"],
            file_path=PATH,
            offset=typed("integer", "The number of the first line to show. Default: 1."),
            limit=typed("integer", f"How many lines to show. Default: {_LINES}."),
        )
        return Tool(
            key=Key(None, "Read"),
            description="Shows a file's lines, each after its number and a tab, or shows an image.",
            parameters=context.with_environment_id(schema),
            parse=parser(_Arguments),
            run=self._run,
            parallel=True,
            read_only=True,
        )

    async def _run(self, invocation: Invocation) -> Outcome:
        arguments: _Arguments = invocation.arguments
        environment = invocation.step.context.environment(arguments.environment_id)
        path = os.path.join(environment.cwd, expand_home(arguments.file_path, environment))
        try:
            return await self._read(invocation, environment, path)
        except PermissionError:
            grant = await self._obtain_grant(invocation, environment, path)
        try:
            return await self._read(invocation, environment, path, grant)
        except PermissionError as error:
            raise _unreadable(path, error.strerror) from None

    async def _read(
        self, caller: Invocation, environment: Environment, path: str, grant: Grant | None = None
    ) -> Outcome:
        """Raises PermissionError or a Refusal."""
        try:
            async with (
                self._large.room(),
                self._orchestrator.files(caller, environment, grant) as files,
            ):
                return await _show(files, path, caller.arguments)
        except PermissionError:
            raise
        except OSError as error:
            raise _unreadable(path, error.strerror) from None

    async def _obtain_grant(
        self, caller: Invocation, environment: Environment, path: str
    ) -> Grant | None:
        """None if it is not the sandbox that refuses."""
        orchestrator, policy = self._orchestrator, caller.policy
        profile = await orchestrator.grants.profile(policy, environment)
        verdict = await environment.executor.explain(profile, "read", path)
        if verdict.allowed:
            return None
        fields = {"operation": "read", "target": verdict.target, "grant": verdict.grant}
        orchestrator.audit.add("denial", caller.call_id, fields)
        denied = f"Sandbox denied: read {visible(verdict.target)} ({visible(verdict.origin)})."
        if not verdict.grant:
            raise Rejected(f"{denied} No grant can allow it.")
        if not policy.asks_about(Situation.GRANT):
            raise Rejected(f"{denied} It needs the grant {json.dumps(verdict.grant)}.")
        grant = await orchestrator.grants.pin(policy, environment, verdict.grant)
        reason = f"The model would read {visible(verdict.target)}, with this grant added."
        question = Question([Situation.GRANT], reason, environment, environment.cwd, grant=grant)
        await orchestrator.approvals.obtain(caller, question)
        return grant


def _unreadable(path: str, why: object) -> Refusal:
    return Refusal("invalid_params", f"cannot read {visible(path)}: {why}")


async def _show(files: Files, path: str, arguments: _Arguments) -> Outcome:
    """Reads no more of a long file than a few times what lies before the last line wanted."""
    first, size = max(arguments.offset, 1) - 1, _FIRST_BYTES
    while True:
        data = await files.read(path, size + 1)
        is_whole = len(data) <= size
        if is_image(data):
            data = data if is_whole else await files.read(path, limits.IMAGE_BYTES + 1)
            try:
                return Outcome([image_item(data)])
            except ValueError as error:
                raise _unreadable(path, f"it {error}") from None
        if data[:2] in _WIDE:
            data = data.decode(_WIDE[data[:2]], errors="replace").encode()
        if b"\0" in data[:_SNIFFED_BYTES]:
            raise _unreadable(path, "it is a binary file. Look at it with a command")
        text = await paced(partial(_numbered, data, first, arguments.limit, is_whole))
        if text is not None:
            return Outcome(text)
        if size >= limits.PATCH_FILE_BYTES:
            raise _unreadable(path, f"those lines lie beyond {size >> 20} MiB. Use a command")
        size *= 4


def _numbered(data: bytes, first: int, count: int, is_whole: bool, pause: Pause) -> str | None:
    """None if more of the file is needed."""
    lines = Lines(data, pause)
    if is_whole and first >= len(lines):
        return f"The file has only {len(lines)} lines." if len(lines) else "The file is empty."
    shown: list[str] = []
    room = _CHARACTERS
    for number in range(first, len(lines)):
        pause()
        if len(shown) == count or room <= 0:
            return "\n".join([*shown, f"(There is more. Read on with offset={number + 1}.)"])
        line = lines[number][: 4 * _LINE_CHARACTERS + 1].decode(errors="replace")
        if len(line) > _LINE_CHARACTERS:
            line = f"{line[:_LINE_CHARACTERS]}… (line cut)"
        shown.append(f"{number + 1:6}\t{line}")
        room -= len(shown[-1])
    return "\n".join(shown) if is_whole else None
