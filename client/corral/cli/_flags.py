"""The flags that choose a profile and widen it: from flags to a grant, and from denials back."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from .._display import printable, quoted
from .._wire import os_text
from ..errors import CorralError
from ._session import current_folder

# By the place of each in a grant.
LIST_FLAGS = {
    ("files", "write"): ("--write", "PATH", "also allow writing there"),
    ("files", "read"): ("--read", "PATH", "also allow reading there"),
    ("files", "devices"): ("--device", "PATH", "also allow using that device"),
    ("network", "allow"): ("--allow-host", "HOST", "also allow connecting to HOST or HOST:PORT"),
    ("network", "unix_sockets"): ("--unix-socket", "PATH", "also allow connecting to that socket"),
    ("env", "pass"): ("--env", "NAME", "also pass that variable, although it is a secret"),
}
_REASON = "in the sandbox, "  # So begins evidence that the daemon has worded.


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
    for (section, key), (flag, metavar, _) in LIST_FLAGS.items():
        values = getattr(options, key)
        if values and key != "write":
            values = [_granted_path(flag, path) for path in values] if metavar == "PATH" else values
            made.setdefault(section, {})[key] = list(map(os_text, values))
    sets = [name.lstrip("@") for names in options.sets for name in names.replace(",", " ").split()]
    for name in sets:
        if "." in name or ":" in name:
            message = f"--allow takes sets such as pypi. For a host, use --allow-host {name}"
            raise CorralError("invalid_params", message)
    if sets:
        made.setdefault("network", {}).setdefault("allow", []).extend(f"@{name}" for name in sets)
    if options.publish:
        made.setdefault("network", {})["publish"] = options.publish
    return made


def _absolute(path: str, folder: str = "") -> str:
    path = os.path.join(folder, os.path.expanduser(path))
    path = path if os.path.isabs(path) else os.path.join(current_folder(), path)
    short = os.path.normpath(path)
    real = os.path.realpath(path)
    if real != os.path.realpath(short):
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


def flags_for(wanted: dict[str, Any]) -> list[str]:
    """Those that give this grant."""
    words = ["--git-commit"] if wanted.get("git") else []
    for (section, key), (flag, _, _) in LIST_FLAGS.items():
        for value in wanted.get(section, {}).get(key, ()):
            is_set = key == "allow" and value.startswith("@")
            words += ("--allow", value[1:]) if is_set else (flag, _exact(value))
    return words


def spelled(wanted: dict[str, Any]) -> str:
    """The same, ready for a shell."""
    return " ".join(map(quoted, flags_for(wanted)))


def hints(end: dict[str, Any]) -> Iterator[str]:
    """The denials of an `exec.end` event, each with the flags that would allow it."""
    for denial in end["denials"]:
        if denial["operation"] not in ("git", "more"):
            flags = spelled(denial["grant"] or {})
            remedy = f"to allow it, add {flags}" if flags else "no flag allows it"
            what = f"{denial['operation']} {printable(_exact(denial['target']))}"
            hosts = (denial["grant"] or {}).get("network", {}).get("allow")
            # A host's name may well be allowed already, and a variable is only a guess.
            is_unclear = denial["operation"] == "env" or (hosts and hosts != [denial["target"]])
            is_explained = denial["evidence"].startswith(_REASON)
            if is_unclear or is_explained:
                what += f" ({printable(denial['evidence'])})"
            yield f"denied: {what}" if is_explained and not flags else f"denied: {what}; {remedy}"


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
