"""What a thousand registered tools cost a step, a search and a command."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgpack

import corral
from measure import Bench, Figure, exec_true

TOOLS = 1000
_VERBS = ("get", "list", "create", "update", "delete", "search", "export", "sync", "merge", "move")
_NOUNS = ("issue", "invoice", "ticket", "branch", "calendar", "contact", "report", "weather")


def _tools(exposure: str) -> list[dict[str, Any]]:
    """With few distinct words, so that a search has to rank most of them."""
    choose = random.Random(0)
    return [
        {
            "name": f"{choose.choice(_VERBS)}_{choose.choice(_NOUNS)}_{number}",
            "namespace": f"service_{number % 20}",
            "description": " ".join(choose.choices(_VERBS + _NOUNS, k=20)),
            "parameters": {
                "type": "object",
                "properties": {
                    f"{noun}_id": {"type": "string", "description": f"Which {noun} to use."}
                    for noun in choose.sample(_NOUNS, 4)
                },
            },
            "exposure": exposure,
        }
        for number in range(TOOLS)
    ]


def _search(session: corral.Session) -> None:
    result = session.call("tool_search", {"query": "get the weather report"})
    if not result.item["tools"]:
        raise RuntimeError(result.output)


def measure(bench: Bench) -> Iterator[Figure]:
    with (
        bench.daemon() as daemon,
        bench.daemon() as other,  # Of its own, so that it does not share the larger heap.
        daemon.session(dynamic_tools=_tools("direct")) as listed,
        daemon.session(dynamic_tools=_tools("deferred")) as deferred,
        other.session() as bare,
    ):
        opened, encoded = bench.interleave(
            {
                "step.open and its decoding, 1,000 tools": listed.step,
                "encoding that reply": partial(msgpack.packb, listed.step().tools),
            },
            300,
        ).values()
        searches = {"tool_search, 1,000 tools": partial(_search, deferred)}
        (search,) = bench.interleave(searches, 300).values()
        many, none = bench.interleave(
            {
                "exec_command, 1,000 tools": partial(exec_true, listed),
                "exec_command, no added tools": partial(exec_true, bare),
            },
            2000,
        ).values()
    yield Figure("unchanged step.open p50, to encoding it", opened.p50 / encoded.p50, at_most=5)
    yield Figure("tool_search p50, 1,000 tools", search.p50 * 1000, "ms", at_most=5)
    yield Figure("exec_command p50, 1,000 tools to none", many.p50 / none.p50, at_most=1.05)
