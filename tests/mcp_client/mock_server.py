"""A quick stdio server that can misbehave. Its folder holds its orders, and gets its log.

orders.json: `tools`, `page` (tools to a page), `modern`, `hold` (start once `go` exists),
`fail` (exit at once), `endless` (pages), `child` (leave one running).
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

folder = Path(sys.argv[1])
lock = threading.Lock()
replies = queue.Queue()


def orders():
    return json.loads((folder / "orders.json").read_text())


def note(entry):
    with open(folder / "log", "a") as log:
        log.write(json.dumps(entry) + "\n")


def send(**message):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.01)


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def ask(question, params):
    request = {"method": "elicitation/create", "params": question}
    if "inputResponses" in params:
        return text(json.dumps(params["inputResponses"]["q"]))
    if orders().get("modern"):
        return {"resultType": "input_required", "inputRequests": {"q": request}}
    send(id="q", **request)
    reply = replies.get()
    return text(json.dumps(reply.get("result") or reply["error"]))


def call(id, params):
    arguments = params.get("arguments") or {}
    if "wait" in arguments:
        wait_for(arguments["wait"])
    if "die" in arguments:
        print(arguments["die"], file=sys.stderr, flush=True)
        os._exit(3)
    if "flood" in arguments:
        for _ in range(arguments["flood"]):
            sys.stdout.write("x" * 2**20)
        sys.stdout.flush()
        return
    if "error" in arguments:
        send(id=id, error={"code": -32602, "message": arguments["error"]})
        return
    if "announce" in arguments:
        send(method="notifications/tools/list_changed")
    if "result" in arguments:
        result = json.loads(arguments["result"])
    elif "state" in arguments and "requestState" not in params:
        result = {"resultType": "input_required", "requestState": arguments["state"]}
    elif "ask" in arguments:
        result = ask(arguments["ask"], params)
    elif "repeat" in arguments:
        result = text("line\n" * arguments["repeat"])
    elif "write" in arguments:
        try:
            result = text(str(Path(arguments["write"]).write_text("written")))
        except OSError as error:
            result = text(error.strerror) | {"isError": True}
    else:
        seen = {"folder": folder.name, "cwd": os.getcwd(), "env": dict(os.environ)}
        result = text(json.dumps(params | seen))
    answer(id, result)
    note({"method": "answered", "id": id})


def answer(id, result):
    modern = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    send(id=id, result=modern | result if orders().get("modern") else result)


def handle(id, method, params):
    modern = orders().get("modern")
    capabilities = {"tools": {}, "resources": {}}
    if method == "initialize" and not modern:
        hello = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "mock", "version": "1"}}
        answer(id, hello | {"capabilities": capabilities, "instructions": "A mock."})
    elif method == "server/discover" and modern:
        answer(id, {"supportedVersions": ["2026-07-28"], "capabilities": capabilities})
    elif method == "tools/list":
        tools, start = orders()["tools"], int(params.get("cursor", 0))
        end = start + orders().get("page", len(tools))
        more = {"nextCursor": str(end)} if end < len(tools) else {}
        answer(
            id,
            {"tools": tools[start:end]}
            | ({"nextCursor": "0"} if orders().get("endless") else more),
        )
    elif method == "resources/list":
        page = params.get("cursor", "one")
        more = {"nextCursor": orders().get("cursor", "two")} if page == "one" else {}
        answer(id, {"resources": [{"uri": f"mock://{page}", "name": page}]} | more)
    elif method == "tools/call":
        threading.Thread(target=call, args=(id, params), daemon=True).start()
    else:
        send(id=id, error={"code": -32601, "message": "no such method"})


note({"method": "started"})
if orders().get("child"):
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
if orders().get("fail"):
    sys.exit(orders()["fail"])
if orders().get("hold"):
    wait_for("go")
print("A banner, which is not JSON.", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    note({"method": "reply"} | message)
    if "method" not in message:
        replies.put(message)
    elif "id" in message:
        handle(message["id"], message["method"], message.get("params") or {})
note({"method": "input ended"})
