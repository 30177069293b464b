"""The frozen tools and settings behind one model request."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..results import CallResult
from .callbacks import Toolbox
from .connection import Connection, Message, Params, cancel_request
from .resource import Resource

_STREAMED = ("chat.completion.chunk", "response.", "message_start", "content_block_")


class Step(Resource):
    """`tools` is the menu for the model. `results` and `items` are the latest `dispatch`'s."""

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
        self.items: list[Any] = []

    async def dispatch(self, response: Any, *, stream: bool = False) -> list[Any]:
        """Runs the calls in a response, a message or a list of items (dicts or pydantic models).

        Returns what follows the response in the history: the outputs in call order, and then any
        context that hooks added. That is nothing if the model made no call.

        If this is cancelled, `items` still has all of that, with `aborted` for unfinished calls.
        """
        self.results, self.items = [], []
        items = list(_items(response))
        call_ids = list(filter(None, map(_call_id, items)))
        fields = {"session": self._session, "step": self.id, "items": items, "stream": stream}
        # Last first, or ending one call would let the next through the gate.
        stop = [cancel_request(self._session, call_id) for call_id in reversed(call_ids)]

        def keep(answer: Params) -> list[Message]:
            self.results = [CallResult.from_wire(result) for result in answer["results"]]
            self.items = list(answer["items"])
            return []

        begun = self._toolbox.begin(self.id, call_ids)
        try:
            answer = await self._connection.call(
                "step.dispatch", fields, stop=stop, undo=keep, instead=fields | {"cancelled": True}
            )
        finally:
            self._toolbox.end(begun)
        keep(answer)
        return list(answer["items"])

    async def close(self) -> None:
        """Releases the step early. The daemon keeps only a session's latest steps anyway."""
        await self._connection.clean_up(
            "step.close", {"session": self._session, "step": self.id}, unless="unknown_step"
        )


def _items(value: Any) -> Iterator[Params]:
    """Opens whatever holds calls: a Response, a ChatCompletion, a choice or a message."""
    if hasattr(value, "model_dump"):
        # The SDKs do not validate what they receive, and would warn of each type that is new.
        value = value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    match value:
        case None:  # The `tool_calls` of a message that has none.
            return
        case {"object": str(kind)} | {"type": str(kind)} if kind.startswith(_STREAMED):
            # Passing over it would look like a model that has finished.
            raise ValueError(f"{kind!r} is a piece of a stream; dispatch takes the final response")
        case {"choices": choices}:
            if len(choices or ()) != 1:
                raise ValueError(
                    f"the completion has {len(choices or ())} choices; dispatch takes one"
                )
            yield from _items(choices)
        case {"output": list(inner)} if "type" not in value:
            status = value.get("status")
            yield from _marked(inner, "status", None if status == "completed" else status)
        case {"message": Mapping() as inner} | {"tool_calls": [_, *_] as inner}:
            yield from _marked(inner, "finish_reason", value.get("finish_reason"))
        case {"role": "assistant", "content": list(inner)}:
            yield from _marked(inner, "stop_reason", value.get("stop_reason"))
        case {"type": "tool_use", "input": Mapping() as arguments}:
            # As text, since a model's JSON can hold what MessagePack cannot.
            yield {**value, "input": json.dumps(dict(arguments))}
        case Mapping():
            yield dict(value)
        case Iterable() if not isinstance(value, str | bytes):
            for item in value:
                yield from _items(item)
        case _:
            raise TypeError(f"an item is a dict or a pydantic model, not {type(value).__name__}")


def _marked(value: Any, field: str, ending: object) -> Iterator[Params]:
    """Each item with how its response ended, as the calls of an unfinished one must not run."""
    for item in _items(value):
        yield {**item, field: ending} if ending else item


def _call_id(item: Params) -> Any:
    if item.get("type") == "tool_use" or "function" in item or "custom" in item:
        return item.get("id")
    return item.get("call_id")
