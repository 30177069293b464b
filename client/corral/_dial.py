"""Finds the daemon that a client should talk to, and starts one if need be."""

from __future__ import annotations

import _socket
import os
import struct
import time

from . import _own_process, paths
from ._link import Link
from .errors import CorralError
from .version import PROTOCOL, VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PATIENCE = 60.0
# What a client sees of a daemon that is on its way out.
EXITING = ("disconnected", "stopping")


def dial(socket: str | None = None, *, private: bool = False, start: bool = True) -> Link:
    """A link to a daemon of this version."""
    if private:
        return _private()
    if start and not _own_process.is_confined():
        return _shared(socket or paths.socket_path())
    # A daemon started from inside a sandbox would pass that sandbox on to everyone's commands.
    if found := find(socket):
        link, hello = found
        if _is_current(hello):
            return link
        link.socket.close()
        raise other_version(hello)
    if start:
        return _private()
    raise not_running(socket)


def find(socket: str | None = None) -> tuple[Link, dict[str, Any]] | None:
    """A link to the running daemon, of any version, and its `hello`. Starts nothing."""
    if not _own_process.is_confined():
        return _reach(socket or paths.socket_path())
    if not is_named(socket):
        return None
    try:
        return _reach(socket or paths.socket_path())
    except CorralError as error:
        if isinstance(error.__cause__, PermissionError):  # The sandbox hides it.
            return None
        raise


def is_named(socket: str | None = None) -> bool:
    return bool(socket or os.environ.get("CORRAL_SOCKET"))


def not_running(socket: str | None = None) -> CorralError:
    if _own_process.is_confined() and not is_named(socket):
        message = "no daemon is in reach: a confined client uses only one that CORRAL_SOCKET names"
    else:
        message = f"no daemon is running on {socket or paths.socket_path()}"
    return CorralError("not_running", message)


def other_version(hello: dict[str, Any]) -> CorralError:
    return CorralError(
        "version_mismatch",
        f"the daemon (pid {hello.get('pid')}) is version {hello.get('version')} and this client is "
        f"{VERSION}. Run `corral stop`, which ends its sessions, and try again; or set "
        "CORRAL_SOCKET to another path to run both",
    )


def _is_current(hello: dict[str, Any]) -> bool:
    return (hello.get("protocol"), hello.get("version")) == (PROTOCOL, VERSION)


def _shared(path: str) -> Link:
    deadline = time.monotonic() + PATIENCE
    # A client older than the installed package starts a daemon of another version every time.
    replacements_left = 2
    pause = 0.0
    while time.monotonic() < deadline:
        if found := _reach(path):
            link, hello = found
            if _is_current(hello):
                return link
            with link:
                if not (replacements_left and _stop_if_idle(link)):
                    raise other_version(hello)
            replacements_left -= 1
        else:
            from ._launch import start_shared

            start_shared(path, PATIENCE)
            time.sleep(pause)
            pause = 0.05
    raise CorralError("start_failed", f"no daemon came to answer on {path}")


def _private() -> Link:
    from ._launch import DIED, start_private

    link = Link(start_private())
    if _greet(link) is None:
        raise CorralError("start_failed", DIED)
    return link


def _stop_if_idle(link: Link) -> bool:
    link.socket.settimeout(PATIENCE)
    try:
        if not link.call("daemon.stop", if_idle=True)["stopping"]:
            return False
        link.wait_closed()
    except CorralError as error:
        return error.code in EXITING
    return True


def _reach(path: str) -> tuple[Link, dict[str, Any]] | None:
    link = _connect(path)
    if link is None or (hello := _greet(link)) is None:
        return None
    return link, hello


def _connect(path: str) -> Link | None:
    socket = None
    try:
        socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        socket.settimeout(None)
        socket.connect(path)
        credentials = socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    except OSError as error:
        if socket:
            socket.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            return None
        message = f"cannot connect to {path}: {error.strerror or error}"
        raise CorralError("connect_failed", message) from error
    pid, uid, _ = struct.unpack("iII", credentials)
    if uid != os.geteuid():
        socket.close()
        raise CorralError("wrong_user", f"{path} is served by another user (uid {uid})")
    return Link(socket, pid)


def _greet(link: Link) -> dict[str, Any] | None:
    """The daemon's `hello`. Closes the link if there is none."""
    link.socket.settimeout(PATIENCE)
    try:
        hello: dict[str, Any] = link.call("hello")
    except BaseException as error:
        link.socket.close()
        if isinstance(error, CorralError) and error.code in EXITING:
            return None
        raise
    link.socket.settimeout(None)
    return hello
