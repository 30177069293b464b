"""The frozen tools and settings behind one model request."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..results import CallResult
from . import params
from .connection import Connection
from .resource import Resource
from .toolbox import Toolbox


class Step(Resource):
    """`tools` is the menu for the model. `results` has the details of the latest `dispatch`."""

    # Items are `Any` so that the model SDKs, which each have their own types, accept them.
    def __init__(
        self, connection: Connection, session: str, id: int, tools: list[Any], toolbox: Toolbox
    ) -> None:
        toolbox.freeze(id)
        self._toolbox = toolbox
        self._connection = connection
        self._session = session
        self.id = id
        self.tools = tools
        self.results: list[CallResult] = []

    async def dispatch(self, items: Iterable[Any], *, stream: bool = False) -> list[Any]:
        """Runs the calls among a response's items (dicts or pydantic models).

        Returns their output items, in call order, and then any context that hooks added.
        """
        plain = [_plain(item) for item in items]
        call_ids = [item["call_id"] for item in plain if "call_id" in item]
        fields = {"session": self._session, "step": self.id, "items": plain, "stream": stream}
        # Last first, or ending one call would let the next through the gate.
        stop = [params.cancellation(self._session, call_id) for call_id in reversed(call_ids)]
        with self._toolbox.calling(self.id, call_ids):
            answer = await self._connection.call("step.dispatch", fields, stop=stop)
        self.results = [CallResult.from_wire(result) for result in answer["results"]]
        return list(answer["items"])

    async def close(self) -> None:
        """Releases the step early. The daemon keeps only a session's latest steps anyway."""
        await self._connection.clean_up(
            "step.close", {"session": self._session, "step": self.id}, unless="unknown_step"
        )


def _plain(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if not hasattr(item, "model_dump"):
        raise TypeError(f"an item is a dict or a pydantic model, not {type(item).__name__}")
    return dict(item.model_dump(mode="json", by_alias=True, exclude_none=True))
