"""Codex gets `corral exec-server` as its only environment."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil
import tomlkit

from ...exec_server.protocol import url_of
from . import trial
from .settings import Settings, drop_if_empty, parse, read, restore

NAME = "Codex"
SERVER = ["exec-server"]
_ID = "corral"
_SHARING = "daemon_auto_start"


def _path(name: str) -> str:
    home = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")
    return os.path.abspath(os.path.join(home, name))


def files() -> list[Settings]:
    return [
        Settings(_path("environments.toml"), _add, _remove),
        Settings(_path("config.toml"), _unshare, _share, names_corral=False),
    ]


def _unshare(document: Any, argv: list[str]) -> None:
    """Codex's background server would give every project the first one's folder and variables."""
    document.setdefault("features", {})[_SHARING] = False


def _share(document: Any, before: Any) -> None:
    if document.get("features", {}).get(_SHARING) is False:
        restore(document["features"], before.get("features", {}), _SHARING)
        drop_if_empty(document, before, "features")


def _has_background_server() -> bool:
    with suppress(OSError, ValueError, LookupError, psutil.Error):
        pid = json.loads(read(_path("app-server-daemon/daemon.pid")) or "")["pid"]
        return "app-server" in psutil.Process(pid).cmdline()
    return False


def _take_out(document: Any) -> bool:
    listed = document.get("environments", [])
    ours = [index for index, entry in enumerate(listed) if entry.get("id") == _ID]
    for index in reversed(ours):
        del listed[index]
    return bool(ours)


def _add(document: Any, argv: list[str]) -> None:
    _take_out(document)
    document["default"] = _ID
    document["include_local"] = False  # Or the model could choose the host for each call.
    if not document.get("environments"):
        document.pop("environments", None)
        document["environments"] = tomlkit.aot()
    document["environments"].append({"id": _ID, "program": argv[0], "args": argv[1:]})


def _remove(document: Any, before: Any) -> None:
    if not _take_out(document):
        return
    for entry in before.get("environments", ()):
        if entry.get("id") == _ID:
            document["environments"].append(entry.unwrap())
    drop_if_empty(document, before, "environments")
    if document.get("default") == _ID:
        restore(document, before, "default")
    if document.get("include_local") is False:
        restore(document, before, "include_local")


def warnings() -> Iterator[str]:
    if _has_background_server():
        yield (
            "Codex's background server keeps the settings that it started with, and may run "
            "commands outside Corral. Before you start Codex, run: codex app-server daemon stop"
        )
    path = _path("environments.toml")
    for entry in parse(path, read(path)).get("environments", ()):
        if entry.get("id") != _ID:
            yield f"Codex's environment {entry.get('id')} stays, and Corral does not confine it"
    path = _path("config.toml")
    config = parse(path, read(path))
    if _ID in config.get("mcp_servers", ()):
        yield "Codex no longer needs `corral mcp`. Remove it with: codex mcp remove corral"
    for name, server in config.get("mcp_servers", {}).items():
        is_local = "command" in server and server.get("environment_id", "local") == "local"
        if name != _ID and is_local and server.get("enabled", True):
            worse = ", and so will not start at all" if server.get("required") else ""
            yield (
                f"Codex can no longer start the MCP server {name} on the host{worse}. To run it "
                'in the sandbox, add environment_id = "corral" and cwd = "/" '
                f"to its table in {path}"
            )
    if config.get("features", {}).get("shell_tool") is False:
        yield f"{path} turns Codex's shell off. Remove `shell_tool = false` to use it in Corral"


def check(argv: list[str]) -> None:
    trial.check(argv, _dialogue)


def _dialogue(workspace: str, script: str) -> trial.Dialogue:
    yield {"id": 1, "method": "initialize", "params": {"clientName": "setup"}}, lambda _: True
    entries = [
        {"path": {"type": "special", "value": {"kind": kind}}, "access": access}
        for kind, access in (("root", "read"), ("project_roots", "write"))
    ]
    permissions = {"type": "managed", "file_system": {"type": "restricted", "entries": entries}}
    start = {
        "processId": "1",
        "argv": ["/bin/sh", "-c", script],
        "cwd": url_of(workspace),
        "sandbox": {"permissions": permissions},
    }
    yield (
        {"id": 2, "method": "process/start", "params": start},
        lambda message: message.get("method") == "process/exited",
    )
