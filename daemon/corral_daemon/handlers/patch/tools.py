"""The apply_patch tool, and its way in through exec_command."""

import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from corral_daemon.base.peer import Peer
from corral_daemon.handlers.patch import heredoc, language, report, specs
from corral_daemon.handlers.patch.pacing import Pause, paced
from corral_daemon.handlers.patch.run import Run, Services
from corral_daemon.handlers.patch.specs import Arguments
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.orchestrator.file_changes import FileChanges
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import ToolSource
from corral_daemon.tools.spec import HookView, Key, Kind, Outcome, Skipped, Tool

_KEY = Key(None, "apply_patch")
_EXEC = Key(None, "exec_command")
_HOOK_NAMES = ("apply_patch", "Edit")


class PatchTools:
    def __init__(self, orchestrator: Orchestrator, peer: Peer, tracker: Tracker) -> None:
        self._services = Services(orchestrator, FileChanges(orchestrator), peer, tracker)

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        if off := context.why_off("apply_patch", needs_environment=True):
            yield Skipped(_KEY, "core", "off", off)
        elif context.settings.provider.freeform:
            yield self._freeform(context)
        else:
            yield Tool(
                key=_KEY,
                description=specs.description(list(context.environments), freeform=False),
                parameters=context.with_environment_id(specs.schema()),
                parse=specs.parse_function,
                run=self._run,
                hook_view=HookView(_HOOK_NAMES, "input"),
            )

    def intercepting(self, shell: ToolSource) -> ToolSource:
        """The shell tools, with an exec_command that hands a heredoc patch to apply_patch."""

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
            description=specs.description(list(context.environments), freeform=True),
            parameters=specs.grammar(list(context.environments)),
            parse=partial(Arguments, environment_id=environment_id),
            run=self._run,
            hook_view=HookView(_HOOK_NAMES, None),
        )

    async def _run(self, invocation: Invocation) -> Outcome:
        return await Run(self._services, invocation).outcome()

    async def _exec(
        self, shell: Callable[[Invocation], Awaitable[Outcome]], invocation: Invocation
    ) -> Outcome:
        given = invocation.arguments
        if "atch" not in given.cmd:  # As in apply_patch and in Begin Patch. This is the exec path.
            return await shell(invocation)
        if heredoc.is_bare(given.cmd):
            return report.unverified("this is a patch, not a command. Give it to apply_patch")
        if not (found := _patch_in(invocation)):
            return await shell(invocation)
        await invocation.run_alone()
        folder = os.path.join(given.workdir, found.folder) if found.folder else given.workdir
        arguments = Arguments(found.patch, given.environment_id, folder)
        seen = found.patch
        if invocation.hooks and folder:
            seen = await paced(partial(_from_workspace, arguments))
        tool = self._freeform(invocation.step.context, given.environment_id)
        return report.as_command(await invocation.run_as(tool, seen, arguments))


def _patch_in(invocation: Invocation) -> heredoc.Heredoc | None:
    """Where the step lacks apply_patch, a heredoc is no way to it."""
    found = heredoc.read(invocation.arguments.cmd)
    tool = found and invocation.step.registry.get(_KEY)
    return found if tool and tool.origin == "core" else None


def _is_patch(invocation: Invocation) -> bool:
    return "atch" in invocation.arguments.cmd and _patch_in(invocation) is not None


def _from_workspace(arguments: Arguments, pause: Pause) -> str:
    """The patch as a direct call would have it, so that `cd` hides no path from a hook."""
    try:
        patch = language.parse(arguments.input, pause)
    except language.PatchError:
        return arguments.input
    return language.render(language.beneath(arguments.folder, patch))
