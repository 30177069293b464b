"""Codex's exec-server protocol: JSON-RPC with no `jsonrpc` key, a message on each line."""

import os
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from urllib.parse import quote, unquote_to_bytes, urlsplit

import msgspec

Json = dict[str, Any]
Notify = Callable[[str, Json], None]
Method = tuple[type[Any], Callable[[Any], Awaitable[Json]]]

INVALID_REQUEST = -32600
UNKNOWN_METHOD = -32601
INVALID_PARAMS = -32602
FAILED = -32603
NOT_FOUND = -32004


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.fields = {"code": code, "message": message} | ({"data": data} if data else {})


class Params(msgspec.Struct, rename="camel", kw_only=True):
    """Unknown fields are ignored, as each release of Codex adds some."""


class Special(msgspec.Struct):
    kind: str
    subpath: str | None = None


class Place(msgspec.Struct):
    type: Literal["path", "glob_pattern", "special"]
    path: str = ""
    pattern: str = ""
    value: Special | None = None


class Entry(msgspec.Struct):
    path: Place
    access: Literal["read", "write", "deny", "none"]


class FileSystem(msgspec.Struct):
    type: Literal["restricted", "unrestricted"]
    entries: list[Entry] = []


class Permissions(msgspec.Struct):
    type: Literal["managed", "external", "disabled"]
    file_system: FileSystem = msgspec.field(default_factory=lambda: FileSystem("restricted"))
    network: Literal["restricted", "enabled"] = "restricted"


class Sandbox(Params):
    permissions: Permissions
    cwd: str | None = None
    workspace_roots: list[str] = []


def path_of(url: str) -> str:
    parts = urlsplit(url)
    path = os.fsdecode(unquote_to_bytes(parts.path))
    is_local = parts.scheme == "file" and parts.netloc in ("", "localhost")
    if not is_local or path[:1] != "/" or "\0" in path or parts.query or parts.fragment:
        raise RpcError(INVALID_PARAMS, f"{url!r:.200} is not a file: URL of this host")
    return os.path.normpath("/" + path.lstrip("/"))


def url_of(path: str) -> str:
    return "file://" + quote(os.fsencode(path), safe="/!$&'()*+,;=:@[]")
