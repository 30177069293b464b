"""Corral as the sandbox `corral` of Inspect AI. Needs the `inspect-ai` extra."""

import errno
import os
import pwd
import re
from contextlib import AsyncExitStack, suppress
from typing import Any, Literal, overload

import anyio
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
    store,
)
from pydantic import BaseModel

from . import aio
from ._shell import NOT_RUN, explanations
from .errors import CorralError
from .results import CheckpointDiff

__all__ = ["CorralConfig", "CorralSandbox"]

_EXIT_CODES = {
    "command_not_found": 127,
    **dict.fromkeys(("launch_failed", "rejected", "limit", "invalid_params"), NOT_RUN),
}
# Inspect installs the server behind `bash_session` and `text_editor` in this folder of /var/tmp.
_TOOLS_FOLDER = re.compile(r"\.da7be258e003d428(-v\d+)?")


class CorralConfig(BaseModel, frozen=True, extra="forbid"):
    """A plain string in its place is the `profile`."""

    profile: str = "workspace"
    source: str | None = None  # The folder that each workspace begins as a copy of.


@sandboxenv(name="corral")
class CorralSandbox(SandboxEnvironment):
    def __init__(self, workspace: aio.Workspace, opened: AsyncExitStack) -> None:
        super().__init__()
        self.workspace = workspace
        self._opened = opened
        self._is_set_up = False
        self._marking = anyio.Lock()

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CorralConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if config is None or isinstance(config, str):
            config = CorralConfig(profile=config or "workspace")
        if not isinstance(config, CorralConfig):
            raise TypeError(f"the sandbox takes a profile or a CorralConfig, not {config!r}")
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(aio.connect())
            workspace = client.workspace(config.source, profile=config.profile)
            return {"default": cls(await stack.enter_async_context(workspace), stack.pop_all())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox = environment.as_type(CorralSandbox)
            with anyio.CancelScope(shield=True):
                async with sandbox._opened:
                    store().set("corral", await sandbox._changes_for_log())

    async def diff(self) -> CheckpointDiff:
        """What has changed since the sample's `files` were copied and its `setup` ran."""
        await self._note_end_of_setup()
        return await self.workspace.diff()

    async def _changes_for_log(self) -> dict[str, Any]:
        try:
            changed = await self.diff()
        except CorralError as error:
            return {"error": error.message}
        omitted = {
            os.fsencode(p).decode(errors="replace"): why for p, why in changed.omitted.items()
        }
        return {"diff": changed.diff.decode(errors="replace"), "omitted": omitted}

    async def _note_end_of_setup(self) -> None:
        """Inspect tells a provider nothing of that, but its transcript shows the solvers' start."""
        async with self._marking:
            if not self._is_set_up and any(
                event.event == "span_begin" and event.name == "solvers"
                for event in transcript().events
            ):
                await self.workspace.mark()
                self._is_set_up = True

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        session, argv = self.workspace.session, _with_tools_in_tmp(cmd)
        limits = SandboxEnvironmentLimits
        try:
            await self._note_end_of_setup()
            ran = await session.run(argv, input=input, cwd=cwd, env=env, timeout=timeout)
        except CorralError as error:
            if error.code == "not_executable":
                raise PermissionError(errno.EACCES, error.message, cmd[0]) from None
            if error.code == "limit" and "stream" in error.details:
                raise OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, None) from None
            if error.code not in _EXIT_CODES:
                raise SandboxUnavailableError(error.message) from error
            return ExecResult(False, _EXIT_CODES[error.code], "", error.message)
        stdout, stderr = ran.stdout.decode(errors="replace"), ran.stderr.decode(errors="replace")
        if ran.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if max(len(ran.stdout), len(ran.stderr)) > limits.MAX_EXEC_OUTPUT_SIZE:
            kept = (stdout + stderr)[-limits.MAX_EXEC_OUTPUT_SIZE :]
            raise OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, kept)
        stderr += "".join(f"{note}\n" for note in explanations(ran))
        return ExecResult(ran.exit_code == 0, ran.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        _check_user(user)
        await self._note_end_of_setup()
        await self.workspace.session.files.write(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        _check_user(user)
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await self.workspace.session.files.read(file, max_bytes=most + 1)
        if len(data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    def default_polling_interval(self) -> float:
        return 0.2


def _with_tools_in_tmp(cmd: list[str]) -> list[str]:
    """/var/tmp is the host's, and read-only. Inspect names its folder whole, or as two words."""
    argv = list(cmd)
    for index, word in enumerate(cmd):
        if word.startswith("/var/tmp/") and _TOOLS_FOLDER.fullmatch(word.split("/")[3]):
            argv[index] = word.removeprefix("/var")
        elif index and cmd[index - 1] == "/var/tmp" and _TOOLS_FOLDER.fullmatch(word):
            argv[index - 1] = "/tmp"
    return argv


def _check_user(user: str | None) -> None:
    if user in (None, str(os.geteuid())):
        return
    with suppress(KeyError):
        if user == pwd.getpwuid(os.geteuid()).pw_name:
            return
    raise SandboxUserUnsupportedError(f"Corral works only as the user who runs it, not as {user!r}")
