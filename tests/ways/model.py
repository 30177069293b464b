"""A scripted model on loopback, and checks against the official SDKs' types."""

import functools
import json
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

from pydantic import TypeAdapter


class Use(NamedTuple):
    """A call that the model makes. Text as `arguments` is sent as it is."""

    name: str
    arguments: dict | str


@functools.cache
def _adapters(format):
    if format == "anthropic":
        from anthropic.types import MessageParam as Item
        from anthropic.types import ToolUnionParam as Tool
    elif format == "chat":
        from openai.types.chat import ChatCompletionMessageParam as Item
        from openai.types.chat import ChatCompletionToolUnionParam as Tool
    else:
        from openai.types.responses import ResponseInputItemParam as Item
        from openai.types.responses import ToolParam as Tool
    return TypeAdapter(list[Tool]), TypeAdapter(list[Item])


def _drained(value):
    """pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: _drained(inner) for key, inner in value.items()}
    return [_drained(inner) for inner in value] if isinstance(value, list | Iterator) else value


def check(format, tools=(), items=()):
    """Validation drops unknown keys, so equality shows that there are none."""
    for adapter, values in zip(_adapters(format), (list(tools), list(items)), strict=True):
        assert _drained(adapter.validate_python(values)) == values
    if format != "responses":
        listed = names(tools)
        assert len(set(listed)) == len(listed)
        assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in listed)


def names(tools):
    return [tool.get("function", tool).get("name") or tool["type"] for tool in tools]


def _text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def calls(format, *uses, turn=0):
    """The items that carry these calls."""
    made = []
    for index, (name, arguments) in enumerate(uses):
        id = f"call_{turn}_{index}"
        function = {"name": name, "arguments": _text(arguments)}
        made.append(
            {
                "anthropic": {"type": "tool_use", "id": id, "name": name, "input": arguments},
                "chat": {"type": "function", "id": id, "function": function},
                "responses": {"type": "function_call", "call_id": id, **function},
            }[format]
        )
    return made


def response(format, turn, number=0):
    """A turn is the final text, or a list of `Use`s and raw items."""
    said, turn = (turn, []) if isinstance(turn, str) else ("Working.", turn)
    items = calls(format, *(use for use in turn if isinstance(use, Use)), turn=number)
    items += [item for item in turn if not isinstance(item, Use)]
    common = {"id": f"r{number}", "model": "scripted"}
    if format == "chat":
        message = {"role": "assistant", "content": said} | ({"tool_calls": items} if items else {})
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if items else "stop",
        }
        return common | {"object": "chat.completion", "created": 0, "choices": [choice]}
    message = {"type": "message", "role": "assistant"}
    if format == "anthropic":
        usage = {"input_tokens": 1, "output_tokens": 1}
        content = [{"type": "text", "text": said}, *items]
        return common | message | {"content": content, "usage": usage}
    content = [{"type": "output_text", "text": said, "annotations": []}]
    message |= {"id": f"m{number}", "status": "completed", "content": content}
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return common | settings | {"object": "response", "created_at": 0, "output": [message, *items]}


class ScriptedModel(HTTPServer):
    _FORMATS = {"responses": "responses", "completions": "chat", "messages": "anthropic"}

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        self.requests.append(request)
        format = self._FORMATS[path.rpartition("/")[2]]
        return response(format, self.script.pop(0), len(self.requests))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.server.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
