"""view_image: shows the model a picture from its environment."""

import os
from collections.abc import Iterator

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import LargeResults
from corral_daemon.base.text import OsText
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context, expand_home
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.results import image_item
from corral_daemon.tools.spec import Key, Outcome, Skipped, Tool, object_schema, typed

_KEY = Key(None, "view_image")


class _Arguments(msgspec.Struct):
    path: OsText
    detail: str = "high"
    environment_id: str | None = None


class ViewImage:
    def __init__(self, orchestrator: Orchestrator, large: LargeResults) -> None:
        self._orchestrator = orchestrator
        self._large = large

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        provider = context.settings.provider
        off = context.why_off("view_image", needs_environment=True)
        if off:
            yield Skipped(_KEY, "core", "off", off)
        elif not provider.images:
            yield Skipped(_KEY, "core", "off", "provider.images is false")
        else:
            schema = object_schema(["path"], path=typed("string", "A PNG, JPEG, GIF or WebP file."))
            if "original" in provider.image_details:
                detail = typed("string", "`original` keeps the full resolution. Default: high.")
                schema["properties"]["detail"] = detail | {"enum": ["high", "original"]}
            yield Tool(
                key=_KEY,
                description="Shows you an image file.",
                parameters=context.with_environment_id(schema),
                parse=parser(_Arguments),
                run=self._run,
                parallel=True,
                read_only=True,
                for_reviewers=True,
            )

    async def _run(self, invocation: Invocation) -> Outcome:
        async with self._large.room():
            return await self._read(invocation)

    async def _read(self, invocation: Invocation) -> Outcome:
        arguments: _Arguments = invocation.arguments
        environment = invocation.step.context.environment(arguments.environment_id)
        path = os.path.join(environment.cwd, expand_home(arguments.path, environment))
        try:
            async with self._orchestrator.files(invocation, environment) as files:
                data = await files.read(path, limits.IMAGE_BYTES + 1)
        except OSError as error:
            raise Refusal("invalid_params", f"cannot read {path}: {error.strerror}") from None
        try:
            return Outcome([image_item(data, arguments.detail)])
        except ValueError as error:
            raise Refusal("invalid_params", f"{path} {error}") from None
