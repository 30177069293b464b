"""Tools that the client declares, and runs itself."""

from collections.abc import Iterator
from typing import Any

import msgspec

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.settings import Table
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.outside import checked_output, outside_tool, unusable
from corral_daemon.tools.spec import Exposure, Key, Outcome, Skipped, Status, Tool, key_of


class _Declared(Table, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    namespace: str | None = None
    namespace_description: str = ""
    exposure: Exposure = Exposure.DIRECT
    parallel: bool = False


class DynamicTools:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        for index, given in enumerate(context.settings.dynamic_tools):
            origin = f"the client (dynamic_tools[{index}])"
            try:
                declared = msgspec.convert(given, _Declared)
            except msgspec.ValidationError as error:
                name = given.get("name") if isinstance(given, dict) else None
                yield unusable(Key(None, name if isinstance(name, str) else ""), origin, error)
                continue
            yield outside_tool(
                key_of(declared.namespace, declared.name),
                origin,
                declared.description,
                declared.parameters,
                self._invoke,
                namespace_description=declared.namespace_description,
                exposure=declared.exposure,
                parallel=declared.parallel,
            )

    async def _invoke(self, invocation: Invocation) -> Outcome:
        call = invocation.call
        params = {
            "name": call.key.name,
            "namespace": call.key.namespace,
            "arguments": invocation.arguments,
            "extra": call.extra or {},
        }
        answer = await self._peer.request(call.call_id, "tool.invoke", params)
        if not isinstance(answer, dict) or "output" not in answer:
            raise Refusal("invalid_params", "the client's answer has no `output`")
        success = answer.get("success", True)
        if not isinstance(success, bool):
            raise Refusal("invalid_params", "the client's `success` is not true or false")
        status = Status.COMPLETED if success else Status.FAILED
        return Outcome(checked_output(answer["output"]), status)
