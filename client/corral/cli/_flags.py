"""The flags that choose a profile and widen it: from flags to a grant, and back."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

from .._wire import os_text
from ..errors import CorralError
from ._session import current_folder
from ._text import printable, quoted

# By the place of each in a grant.
_LISTS = {
    ("files", "write"): ("--write", "PATH", "also allow writing there"),
    ("files", "read"): ("--read", "PATH", "also allow reading there"),
    ("files", "devices"): ("--device", "PATH", "also allow using that device"),
    ("network", "allow"): ("--allow-host", "HOST", "also allow connecting to HOST or HOST:PORT"),
    ("network", "unix_sockets"): ("--unix-socket", "PATH", "also allow connecting to that socket"),
}


def filled(text: str) -> str:
    """An unset shell variable must not turn into the current folder or the default profile."""
    if not text:
        raise ArgumentTypeError("it cannot be empty")
    return text


def add_to(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--profile", metavar="NAME|FILE", type=filled, help="a FILE has a slash or ends in .toml"
    )
    for (_, key), (flag, metavar, help) in _LISTS.items():
        parser.add_argument(
            flag, dest=key, metavar=metavar, type=filled, action="append", default=[], help=help
        )
    parser.add_argument("--git-commit", action="store_true", help="also allow `git commit`")


def profile_name(name: str, folder: str = "") -> str | bytes:
    # Going by what exists would let a file in the workspace stand in for a built-in profile.
    is_file = "/" in name or name.endswith(".toml")
    return os_text(_absolute(name, folder) if is_file else name)


def profile(options: Namespace, default: str | bytes | None = None) -> object:
    """--write is part of the profile, since that is refused in the home folder without it."""
    name = profile_name(options.profile) if options.profile else default
    if not options.write:
        return name
    paths = [os_text(_absolute(path)) for path in options.write]
    return {"extends": name or "workspace", "files": {"write": paths}}


def grant(options: Namespace) -> dict[str, Any]:
    """The other flags. In a profile, `files.read` would take away the reading of all else."""
    made: dict[str, Any] = {"git": "commit"} if options.git_commit else {}
    for (section, key), (flag, metavar, _) in _LISTS.items():
        if key != "write" and (values := getattr(options, key)):
            values = [_granted_path(flag, path) for path in values] if metavar == "PATH" else values
            made.setdefault(section, {})[key] = list(map(os_text, values))
    return made


def _absolute(path: str, folder: str = "") -> str:
    path = os.path.join(folder, os.path.expanduser(path))
    return os.path.normpath(path if os.path.isabs(path) else os.path.join(current_folder(), path))


def _granted_path(flag: str, written: str) -> str:
    path = _absolute(written)
    real = os.path.realpath(path)
    if not os.path.exists(path):
        raise CorralError("invalid_params", f"{flag}: {path} does not exist")
    if real != path and path.startswith(f"{current_folder()}/"):
        raise CorralError(
            "invalid_params",
            f"{flag}: {path} goes through a link that a command could have made. "
            f"If {real} is what you mean, name that",
        )
    return path


def spelled(wanted: dict[str, Any]) -> str:
    """The flags that give this grant, ready for a shell."""
    words = ["--git-commit"] if wanted.get("git") else []
    for (section, key), (flag, _, _) in _LISTS.items():
        words += (f"{flag} {quoted(value)}" for value in wanted.get(section, {}).get(key, ()))
    return " ".join(words)


def hints(end: dict[str, Any]) -> Iterator[str]:
    """What a person should know of an `exec.end` event."""
    for denial in end["denials"]:
        flags = spelled(denial["grant"] or {})
        remedy = f"to allow it, add {flags}" if flags else "no flag allows it"
        yield f"denied: {denial['operation']} {printable(denial['target'])}; {remedy}"
    for path in end["created"]:
        yield (
            f"the command created {printable(path)}. Programs outside the sandbox may run what "
            "it holds, so check it. It is read-only from now on"
        )
