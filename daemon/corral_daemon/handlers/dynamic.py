"""Tools that the client declares, and runs itself."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import trio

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
        self._given: list[Any] = []
        self._made: list[Tool | Skipped] = []

    async def prepare(self, context: Context) -> None:
        """Compiles the schemas in a thread, as thousands of them take a second."""
        given = context.settings.dynamic_tools
        if given and given is not self._given:
            self._made = await trio.to_thread.run_sync(list, self._make(given))
            self._given = given

    def tools(self, context: Context) -> Iterable[Tool | Skipped]:
        given = context.settings.dynamic_tools
        # An update that failed has left the tools of other settings.
        return self._made if given is self._given else self._make(given)

    def _make(self, declarations: list[Any]) -> Iterator[Tool | Skipped]:
        for index, given in enumerate(declarations):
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
