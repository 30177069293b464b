"""A server written on the Python SDK: sdk_server.py FOLDER stdio|FD VERSION.

FD is a listening socket, for streamable HTTP. The SDK serves both versions of the protocol, so for
2026-07-28 the handshake of the older one is refused before it gets there.
"""

import json
import os
import runpy
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations
from pydantic import BaseModel
from starlette.responses import JSONResponse

folder, transport, modern = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "2026-07-28"
server = MCPServer("sample", log_level="CRITICAL")
REFUSAL = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "no handshake here"}}


class Point(BaseModel):
    x: int
    y: int | None


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def mirror(point: Point) -> Point:
    return Point(x=-point.x, y=point.y)


@server.tool(structured_output=False)
def version(ctx: Context) -> str:
    return ctx.request_context.protocol_version


@server.tool(structured_output=False)
def picture():
    return Image(
        data=runpy.run_path(f"{Path(__file__).parents[1]}/pictures.py")["PNG"], format="png"
    )


@server.tool()
def broken() -> str:
    raise ValueError("on purpose")


@server.tool()
async def hang() -> str:
    (folder / "hanging").touch()
    try:
        await anyio.sleep_forever()
    finally:
        (folder / "cancelled").touch()


@server.tool(structured_output=False)
async def grow(name: str, ctx: Context) -> str:
    server.add_tool(lambda: "new", name=name, structured_output=False)
    await (ctx.notify_tools_changed() if modern else ctx.session.send_tool_list_changed())
    return "grown"


@server.resource("note://plain")
def plain() -> str:
    return "a note"


@server.resource("note://about/{topic}")
def about(topic: str) -> str:
    return f"about {topic}"


async def guarded(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if scope["type"] != "http":
        await app(scope, receive, send)
    elif (headers.get(b"authorization"), headers.get(b"x-team")) != (b"Bearer sesame", b"blue"):
        await JSONResponse({}, 401)(scope, receive, send)
    elif modern and b"mcp-protocol-version" not in headers:
        await JSONResponse(REFUSAL, 400)(scope, receive, send)
    else:
        await app(scope, receive, send)


if transport == "stdio":
    if modern:
        while os.read(0, 1) not in (b"\n", b""):
            continue
        print(json.dumps(REFUSAL), flush=True)
    server.run()
else:
    app = server.streamable_http_app()
    config = uvicorn.Config(guarded, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(transport))])
