"""The flags that choose a profile and widen it: from flags to a grant, and back."""

import os
import re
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


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < float("inf"):
        raise ValueError(text)
    return value


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise ArgumentTypeError(f"{text!r} is not a port number from 1 to 65535")
    return int(text)


def command(parser: ArgumentParser, options: Namespace) -> list[str]:
    argv: list[str] = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        parser.error("a command is required")
    return argv


def add_command_to(parser: ArgumentParser) -> None:
    parser.add_argument("--timeout", metavar="S", type=seconds, help="end it after S seconds")
    parser.add_argument("argv", metavar="ARGV", nargs="...", help="the program and its arguments")


def add_to(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--profile", metavar="NAME|FILE", type=filled, help="a FILE has a slash or ends in .toml"
    )
    for (_, key), (flag, metavar, help) in _LISTS.items():
        parser.add_argument(
            flag, dest=key, metavar=metavar, type=filled, action="append", default=[], help=help
        )
    parser.add_argument(
        "--publish",
        metavar="PORT",
        type=port,
        action="append",
        help="show the sandbox's PORT on the host's loopback",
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
    return {"extends": name or "workspace", "files": {"write": written(options)}}


def written(options: Namespace) -> list[str | bytes]:
    return [os_text(_absolute(path)) for path in options.write]


def grant(options: Namespace) -> dict[str, Any]:
    """The other flags. In a profile, `files.read` would take away the reading of all else."""
    made: dict[str, Any] = {"git": "commit"} if options.git_commit else {}
    for (section, key), (flag, metavar, _) in _LISTS.items():
        if key != "write" and (values := getattr(options, key)):
            values = [_granted_path(flag, path) for path in values] if metavar == "PATH" else values
            made.setdefault(section, {})[key] = list(map(os_text, values))
    if options.publish:
        made.setdefault("network", {})["publish"] = options.publish
    return made


def _absolute(path: str, folder: str = "") -> str:
    path = os.path.join(folder, os.path.expanduser(path))
    path = path if os.path.isabs(path) else os.path.join(current_folder(), path)
    short = os.path.normpath(path)
    if ".." in path and (real := os.path.realpath(path)) != os.path.realpath(short):
        message = f"{path} has .. after a link. Name {real} or {short}, whichever you mean"
        raise CorralError("invalid_params", message)
    return short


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


def _exact(sent: str) -> str:
    """The daemon sends a byte that is not UTF-8 as an escape, which names no file."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), sent)


def spelled(wanted: dict[str, Any]) -> str:
    """The flags that give this grant, ready for a shell."""
    words = ["--git-commit"] if wanted.get("git") else []
    for (section, key), (flag, _, _) in _LISTS.items():
        values = wanted.get(section, {}).get(key, ())
        words += (f"{flag} {quoted(_exact(value))}" for value in values)
    return " ".join(words)


def hints(end: dict[str, Any]) -> Iterator[str]:
    """The denials of an `exec.end` event, each with the flags that would allow it."""
    for denial in end["denials"]:
        if denial["operation"] not in ("git", "more"):
            flags = spelled(denial["grant"] or {})
            remedy = f"to allow it, add {flags}" if flags else "no flag allows it"
            what = f"{denial['operation']} {printable(_exact(denial['target']))}"
            hosts = (denial["grant"] or {}).get("network", {}).get("allow")
            if hosts and hosts != [denial["target"]]:  # Its name may well be allowed already.
                what += f" ({printable(denial['evidence'])})"
            yield f"denied: {what}; {remedy}"


def notices(end: dict[str, Any]) -> Iterator[str]:
    """What nobody may miss. Git, for one, may exit with 0 although it was refused something."""
    yield from map(printable, end["notices"])
    for denial in end["denials"]:
        if denial["operation"] == "git":
            what, why = printable(denial["target"]), printable(denial["evidence"])
            flags = spelled(denial["grant"] or {})
            yield f"denied: git {what}: {why}" + (f"; to allow it, add {flags}" if flags else "")
        elif denial["operation"] == "more":
            yield printable(denial["evidence"])


def warnings(end: dict[str, Any]) -> Iterator[str]:
    for path in end["created"]:
        yield (
            f"the command created {printable(path)}. Programs outside the sandbox may run what "
            "it holds, so check it. It is read-only from now on"
        )
