"""Fits a result's images to the provider.

Image decoders have a long record of memory errors, and a command can craft the image. So the daemon
reads only a file's structure, and leaves the rare scaling to a process in a sandbox of its own.
"""

import base64
import contextlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Runtime
from corral_daemon.handlers import bare_python
from corral_daemon.handlers.images.structure import Shape, repaired, shape_of
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.results import image_item, image_kind
from corral_daemon.tools.spec import Json, Outcome, Status


class _Limits(NamedTuple):
    side: int
    size: int


_USUAL = _Limits(8000, limits.IMAGE_BYTES)
# Anthropic takes 8000 pixels too, but only until a conversation has 20 images. Its 5 MiB are of
# base64. The model behind an MCP client is unknown.
_BY_FORMAT = dict.fromkeys(("anthropic", "mcp"), _Limits(2000, 5 * limits.MIB * 3 // 4))
_SCRIPT = os.path.realpath(os.path.join(os.path.dirname(__file__), "scale.py"))
_SCALING = trio.CapacityLimiter(2)
_SECONDS = 30


class Images:
    def __init__(self, open_runtime: Callable[[], Runtime]) -> None:
        self._open_runtime = open_runtime

    async def fit(self, invocation: Invocation, outcome: Outcome) -> Outcome:
        step = invocation.step
        if isinstance(outcome.output, str) or not step.context.settings.provider.images:
            return outcome
        allowed = _BY_FORMAT.get(step.format or "", _USUAL)
        items: list[Json] = []
        for item in outcome.output:
            if item["type"] != "input_image" or item["image_url"].startswith(("http:", "https:")):
                items.append(item)
                continue
            try:
                items += await self._fit(item, allowed)
            except ValueError as error:
                if (
                    len(outcome.output) == 1
                    and invocation.tool
                    and invocation.tool.origin == "core"
                ):
                    name = invocation.call.key.name  # To show the image was all that it had to do.
                    return Outcome(f"{name} failed: the image {error}", Status.FAILED)
                items.append(_text(f"(An image was left out: it {error}.)"))
        return replace(outcome, output=items)

    async def _fit(self, item: Json, allowed: _Limits) -> list[Json]:
        """Raises ValueError, whose text follows a name for the image."""
        data, shape = await trio.to_thread.run_sync(_read, item["image_url"])
        remarks = []
        if (
            shape.animated
            or max(shape.width, shape.height) > allowed.side
            or len(data) > allowed.size
        ):
            data = await self._scaled(data, allowed)
            new = await trio.to_thread.run_sync(_shape, data)
            what = "first frame of an animation" if shape.animated else "image"
            sizes = f"{shape.width} by {shape.height} pixels, shown at {new.width} by {new.height}"
            remarks.append(_text(f"(This is the {what} of {sizes}.)"))
        return [item | {"image_url": image_item(data)["image_url"]}, *remarks]

    async def _scaled(self, data: bytes, allowed: _Limits) -> bytes:
        output, why = bytearray(), f"it took over {_SECONDS} s"
        try:
            async with _SCALING, contextlib.aclosing(self._open_runtime()) as runtime:
                with trio.move_on_after(_SECONDS):
                    folder = _pillow_folder()
                    arguments = [folder, *map(str, allowed)]
                    process, stdout = await bare_python.start(runtime, _SCRIPT, arguments, [folder])
                    async with stdout:
                        assert process.stdin
                        await process.stdin.write(data, close=True)
                        while len(output) <= allowed.size and (more := await stdout.receive_some()):
                            output += more
                    await process.exited.wait()
                    if process.exit_code == 0 and len(output) <= allowed.size:
                        return bytes(output)
                    await process.gone.wait()
                    why = process.outputs[0].peek().strip().rpartition("\n")[2][:200]
        except Refusal as refusal:
            why = refusal.message
        most = f"{allowed.side} pixels a side and {allowed.size / limits.MIB:g} MiB"
        raise ValueError(f"must be still, and within {most}, and could not be scaled: {why}")


def _pillow_folder() -> str:
    spec = importlib.util.find_spec("PIL")
    if not (spec and spec.origin):
        raise Refusal("launch_failed", "the package pillow is missing")
    return os.path.dirname(os.path.dirname(os.path.realpath(spec.origin)))


def _read(url: str) -> tuple[bytes, Shape]:
    head, _, encoded = url.partition(";base64,")
    try:
        data = base64.b64decode(encoded) if head.startswith("data:") else b""
    except ValueError:
        raise ValueError("is cut short or damaged") from None
    data = repaired(image_kind(data), data)
    return data, _shape(data)


def _shape(data: bytes) -> Shape:
    shape = shape_of(image_kind(data), data)
    if shape is None:
        raise ValueError("is cut short or damaged")
    return shape


def _text(text: str) -> Json:
    return {"type": "input_text", "text": text}
