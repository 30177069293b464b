"""The apply_patch tool: what the model is told, and its way in through exec_command."""

import os
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from corral_daemon.base.peer import LargeResults, Peer
from corral_daemon.handlers.patch import bundle, heredoc, language
from corral_daemon.handlers.patch.call import Arguments, PatchCall, Services, as_command, unverified
from corral_daemon.handlers.patch.file_tools import writing_tools
from corral_daemon.handlers.patch.pacing import Pause, paced
from corral_daemon.handlers.patch.read import ReadTool
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.orchestrator.file_changes import FileChanges
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import ToolSource
from corral_daemon.tools.spec import (
    Exposure,
    HookView,
    Json,
    Key,
    Kind,
    Outcome,
    Skipped,
    Status,
    Tool,
    object_schema,
    typed,
)

_KEY = Key(None, "apply_patch")
_EXEC = Key(None, "exec_command")
_HOOK_NAMES = ("apply_patch", "Edit")
_NOT_FOUND = re.compile(
    r"apply_patch: (?:command not found|not found|No such file)|(?:not found: |y: ')apply_patch"
)
_HOW_TO_FIND = "To have apply_patch on PATH, name it in the command: end it with `# apply_patch`."
_PATH_WAS_RESET = (
    "If apply_patch was not found, its patch was not applied. Run it before PATH is reset, "
    "or give the patch to the apply_patch tool."
)
_FILE_TOOL_FORMATS = ("anthropic", "mcp")


class _Function(msgspec.Struct):
    input: str
    environment_id: str | None = None


_DESCRIPTION = """\
Adds, changes, moves and deletes files. Either the whole patch is applied, or nothing is.

*** Begin Patch
*** Add File: docs/new.md
+Each line of a new file begins with a plus.
*** Update File: src/app.py
*** Move to: src/main.py
@@ def greet(name):
     name = name.strip()
-    print("Hi", name)
+    print("Hello", name)
*** Delete File: old.txt
*** End Patch

Paths are relative to the workspace. `Move to` is optional. An update is a series of chunks, in \
the file's order. Each begins with `@@`, or with `@@ ` and a whole line of the file that comes \
before it. Its lines begin with a space (unchanged), `-` or `+`. The first place that fits is \
changed, so give about three unchanged lines on each side. End a chunk with `*** End of File` to \
match only there. To replace a file, delete it and then add it, in one patch."""

_GRAMMAR = r"""start: "*** Begin Patch\n" {environment}operation+ "*** End Patch" "\n"?
operation: add | delete | update
add: "*** Add File: " REST ADDED*
delete: "*** Delete File: " REST
update: "*** Update File: " REST ("*** Move to: " REST)? ANCHOR* chunk (ANCHOR+ chunk)*
chunk: (ADDED | OLD)+ "*** End of File\n"?
REST: /[^\n]+\n/
ANCHOR: /@@( [^\n]+)?\n/
ADDED: /\+[^\n]*\n/
OLD: /[ -][^\n]*\n/
"""


def description(environments: list[str], *, freeform: bool) -> str:
    if not freeform:
        return _DESCRIPTION
    text = f"{_DESCRIPTION} Send the patch as it is, not in JSON."
    if len(environments) > 1:
        text += (
            " To choose where to work, make the second line `*** Environment ID: NAME`, with one "
            f"of: {', '.join(environments)}. Default: {environments[0]}."
        )
    return text


def grammar(environments: list[str]) -> Json:
    choice = '("*** Environment ID: " REST)? ' if len(environments) > 1 else ""
    return {"type": "grammar", "syntax": "lark", "definition": _GRAMMAR.format(environment=choice)}


def _schema() -> Json:
    return object_schema(["input"], input=typed("string", "The whole patch."))


def _parse_function(arguments: Any) -> Arguments:
    given = parser(_Function)(arguments)
    return Arguments(given.input, given.environment_id)


class PatchTools:
    def __init__(
        self, orchestrator: Orchestrator, peer: Peer, tracker: Tracker, large: LargeResults
    ) -> None:
        self._services = Services(orchestrator, FileChanges(orchestrator), peer, tracker)
        self._read = ReadTool(orchestrator, large)

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        off = context.why_off("apply_patch", needs_environment=True)
        if off:
            yield Skipped(_KEY, "core", "off", off)
        elif context.settings.provider.freeform:
            yield self._freeform(context)
        else:
            yield Tool(
                key=_KEY,
                description=description(list(context.environments), freeform=False),
                parameters=context.with_environment_id(_schema()),
                parse=_parse_function,
                run=self._run,
                hook_view=HookView(_HOOK_NAMES, "input"),
            )
        yield from self._file_tools(context, off)

    def _file_tools(self, context: Context, off: str | None) -> Iterator[Tool | Skipped]:
        wanted = context.settings.provider.file_tools
        if wanted is False:
            off = off or "provider.file_tools is false"
        elif wanted is None and context.settings.code_mode == "only":
            off = off or "code_mode is `only`, and provider.file_tools is not set"
        for tool in (self._read.tool(context), *writing_tools(context, self._run, _HOOK_NAMES)):
            if off:
                yield Skipped(tool.key, "core", "off", off)
            elif wanted:
                yield tool
            else:
                exposure = Exposure.DIRECT_MODEL_ONLY
                yield replace(tool, exposure=exposure, formats=_FILE_TOOL_FORMATS, gives_way=True)

    def intercepting(self, shell: ToolSource) -> ToolSource:
        """The shell tools, with an exec_command that has apply_patch as a command."""

        def tools(context: Context) -> Iterator[Tool | Skipped]:
            for tool in shell(context):
                if isinstance(tool, Tool) and tool.key == _EXEC:
                    tool = replace(tool, run=partial(self._exec, tool.run), alone=_is_patch)
                yield tool

        return tools

    def _freeform(self, context: Context, environment_id: str | None = None) -> Tool:
        return Tool(
            key=_KEY,
            kind=Kind.FREEFORM,
            description=description(list(context.environments), freeform=True),
            parameters=grammar(list(context.environments)),
            parse=partial(Arguments, environment_id=environment_id),
            run=self._run,
            hook_view=HookView(_HOOK_NAMES, None),
        )

    async def _run(self, invocation: Invocation) -> Outcome:
        return await PatchCall(self._services, invocation).outcome()

    async def _exec(
        self, shell: Callable[[Invocation], Awaitable[Outcome]], invocation: Invocation
    ) -> Outcome:
        given = invocation.arguments
        if not given.may_patch:
            outcome = await shell(invocation)
            if invocation.job and invocation.job.process.status.exit_code:
                _explain_absence(invocation, outcome, _HOW_TO_FIND)
            return outcome
        if heredoc.is_bare(given.cmd):
            return unverified("this is a patch, not a command. Give it to apply_patch")
        if not _has_tool(invocation):  # Then a command is no way to it.
            return await shell(invocation)
        if _is_patch(invocation):  # A hook may have made it one.
            await invocation.run_alone()
        tool = self._freeform(invocation.step.context, given.environment_id)
        found = heredoc.read(given.cmd)
        if found:
            return as_command(await _run_as(tool, invocation, found))
        for each in heredoc.written_in(given.cmd) if invocation.hooks else ():
            outcome = await _run_as(replace(tool, run=partial(_unchanged, each)), invocation, each)
            if outcome.status is Status.BLOCKED:
                return outcome
        given.programs = bundle.programs()
        outcome = await shell(invocation)
        _explain_absence(invocation, outcome, _PATH_WAS_RESET)
        return outcome


def _has_tool(invocation: Invocation) -> bool:
    tool = invocation.step.registry.get(_KEY)
    return tool is not None and tool.origin == "core"


def _is_patch(invocation: Invocation) -> bool:
    given = invocation.arguments
    return bool(given.may_patch) and language.BEGIN in given.cmd and _has_tool(invocation)


async def _run_as(tool: Tool, invocation: Invocation, found: heredoc.Heredoc) -> Outcome:
    given = invocation.arguments
    folder = os.path.join(given.workdir, found.folder) if found.folder else given.workdir
    arguments = Arguments(found.patch, given.environment_id, folder)
    seen = found.patch
    if invocation.hooks and folder:
        seen = await paced(partial(_from_workspace, arguments))
    return await invocation.run_as(tool, seen, arguments)


async def _unchanged(found: heredoc.Heredoc, invocation: Invocation) -> Outcome:
    """Stands in for the tool, where a script's patch is only shown to PreToolUse hooks."""
    if invocation.arguments.input != found.patch:
        reason = "A hook rewrote a patch in this script. Give that patch to apply_patch by itself"
        return Outcome(reason, Status.BLOCKED)
    return Outcome("", Status.ABORTED)  # Nothing has run, so no PostToolUse hook may hear of it.


def _explain_absence(invocation: Invocation, outcome: Outcome, advice: str) -> None:
    """For a command whose text does not show that it needs apply_patch, or that drops its PATH."""
    text = outcome.output
    if isinstance(text, str) and "apply_patch" in text and _has_tool(invocation):
        missing = _NOT_FOUND.search(text)
        outcome.output = f"{text}\n{advice}" if missing else text


def _from_workspace(arguments: Arguments, pause: Pause) -> str:
    """The patch as a direct call would have it, so that `cd` hides no path from a hook."""
    try:
        patch = language.parse(arguments.input, pause)
    except language.PatchError:
        return arguments.input
    return language.render(language.beneath(arguments.folder, patch))
