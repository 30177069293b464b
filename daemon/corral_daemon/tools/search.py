"""tool_search: finds deferred tools, ranked by BM25."""

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Protocol

import msgspec

from corral_daemon.tools.arguments import parser
from corral_daemon.tools.formats import responses, rewriting
from corral_daemon.tools.spec import Exposure, Key, Kind, Outcome, Tool, object_schema, typed

if TYPE_CHECKING:
    import sqlite3

KEY = Key(None, "tool_search")

_WORD = re.compile(r"[^\W_]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_STOP_WORDS = frozenset(
    "a an and are as at be by for from i in is it of on or that the this to what with".split()  # noqa: SIM905
)
_MAX_TERMS = 64
_MAX_QUERY = 4096
_NAMED_SOURCES = 40
# Every tool of a namespace repeats its description, which must not drown their own.
_MAX_NAMESPACE_TEXT = 200


class _Arguments(msgspec.Struct):
    query: str
    limit: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 8


class _Search(Protocol):
    arguments: _Arguments


def _words(text: str) -> list[str]:
    """`getWeather` counts as itself, `get` and `weather`."""
    words = _WORD.findall(text)
    if _HUMP.search(text):
        words += [part for word in words for part in _HUMP.split(word) if part != word]
    return words


class _Index:
    def __init__(self, tools: list[Tool]) -> None:
        self._tools = tools

    @cached_property
    def _database(self) -> "sqlite3.Connection":
        import sqlite3

        database = sqlite3.connect(":memory:", check_same_thread=False)
        database.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, about, content='', tokenize='porter')"
        )
        database.executemany(
            "INSERT INTO tools (rowid, name, about) VALUES (?, ?, ?)",
            ((row, *_texts(tool)) for row, tool in enumerate(self._tools)),
        )
        return database

    def __del__(self) -> None:
        if "_database" in vars(self):
            self._database.close()

    def find(self, query: str, limit: int) -> list[Tool]:
        words = dict.fromkeys(word.lower() for word in _words(query[:_MAX_QUERY]))
        terms = [f'"{word}"' for word in words if word not in _STOP_WORDS][:_MAX_TERMS]
        if not terms:
            return []
        rows = self._database.execute(
            "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 1), rowid LIMIT ?",
            (" OR ".join(terms), limit),
        )
        return [self._tools[row] for (row,) in rows]

    async def run(self, invocation: _Search) -> Outcome:
        found = self.find(invocation.arguments.query, invocation.arguments.limit)
        specs = responses.entries(
            (rewriting.accepted(tool, renaming=False) for tool in found), found=True
        )
        return Outcome(json.dumps(specs, ensure_ascii=False), details={"tools": specs})


def _texts(tool: Tool) -> tuple[str, str]:
    properties = tool.parameters.get("properties")
    parameters = properties if isinstance(properties, dict) else ()
    namespace = tool.key.namespace or "", tool.namespace_description[:_MAX_NAMESPACE_TEXT]
    about = " ".join([*namespace, tool.description, *parameters])
    return " ".join(_words(tool.key.name)), " ".join(_words(about))


def search_tool(deferred: list[Tool]) -> Tool:
    namespaces = sorted({tool.key.namespace for tool in deferred if tool.key.namespace})
    sources = f" They include those of: {', '.join(namespaces[:_NAMED_SOURCES])}."
    return Tool(
        key=KEY,
        kind=Kind.SEARCH,
        description="Finds more tools by keyword, and makes them available to call."
        + (sources if namespaces else ""),
        parameters=object_schema(
            ["query"],
            query=typed("string", "Words that describe the tool."),
            limit=typed("integer", "The most tools to return. Default: 8."),
        ),
        parse=parser(_Arguments),
        run=_Index(deferred).run,
        exposure=Exposure.DIRECT_MODEL_ONLY,
        parallel=True,
        read_only=True,
    )
