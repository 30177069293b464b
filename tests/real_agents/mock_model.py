"""A model on loopback that makes scripted tool calls, in three providers' streams."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockModel(ThreadingHTTPServer):
    """Each of `calls` is a tool's name and its arguments, or text for a freeform tool.

    Arguments may be a function of the outputs so far.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script([])
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def script(self, calls):
        self.calls, self.outputs, self.tools, self.keys, self.bodies = calls, [], [], set(), []

    def next_call(self, body, outputs):
        self.bodies.append(body)
        if not body.get("tools"):  # Such as a request for a title.
            return None
        self.tools = [tool.get("name") for tool in body["tools"]]
        self.outputs = list(map(_text, outputs))
        if len(outputs) >= len(self.calls):
            return None
        name, arguments = self.calls[len(outputs)]
        arguments = arguments(self.outputs) if callable(arguments) else arguments
        return f"call_{len(outputs)}", name, arguments


def _text(content):
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.send_error(426)  # Codex then gives up WebSockets at once.

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        names = ("x-api-key", "x-goog-api-key", "Authorization")
        self.server.keys.add(next(filter(None, map(self.headers.get, names)), ""))
        if "contents" in body:
            stream = f"data: {json.dumps(_candidate(self.server, body))}\n\n".encode()
        else:
            events = _responses if "input" in body else _messages
            stream = "".join(
                f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
                for kind, fields in events(self.server, body)
            ).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(stream)))
        self.end_headers()
        self.wfile.write(stream)


def _responses(model, body):
    outputs = [i["output"] for i in body["input"] if i.get("type", "").endswith("call_output")]
    match model.next_call(body, outputs):
        case None:
            content = [{"type": "output_text", "text": "Done."}]
            item = {"type": "message", "role": "assistant", "content": content}
        case call_id, name, str(text):
            item = {"type": "custom_tool_call", "call_id": call_id, "name": name, "input": text}
        case call_id, name, arguments:
            item = {"type": "function_call", "call_id": call_id, "name": name}
            item["arguments"] = json.dumps(arguments)
    yield "response.created", {"response": {"id": "r"}}
    yield "response.output_item.done", {"item": item}
    yield "response.completed", {"response": {"id": "r"}}


def _messages(model, body):
    blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
    call = model.next_call(body, [b["content"] for b in blocks if b["type"] == "tool_result"])
    if call:
        block = {"type": "tool_use", "id": call[0], "name": call[1], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"m{len(model.bodies)}", "role": "assistant", "model": body["model"]}
    yield "message_start", {"message": message | {"type": "message", "content": [], "usage": usage}}
    yield "content_block_start", {"index": 0, "content_block": block}
    yield "content_block_delta", {"index": 0, "delta": delta}
    yield "content_block_stop", {"index": 0}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    yield "message_delta", {"delta": stop, "usage": usage}
    yield "message_stop", {}


def _candidate(model, body):
    parts = [part for content in body["contents"] for part in content["parts"]]
    call = model.next_call(body, [json.dumps(p) for p in parts if "functionResponse" in p])
    part = {"functionCall": {"name": call[1], "args": call[2]}} if call else {"text": "Done."}
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
