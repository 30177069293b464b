"""`corral policy learn`: one traced run, and the profile that would have allowed it."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .._dial import dial
from .._display import complain, print_json, printable, quoted
from .._wire import os_text
from ..errors import CorralError
from . import _flags, _session
from ._relay import Relay

_EXAMPLES = 5
_PATH_KEYS = ("files.read", "files.also_read", "files.write", "network.unix_sockets")


def main(options: Namespace) -> NoReturn:
    """The command is granted nothing that it asks for: it could ask for anything."""
    settings, grant = _session.settings(_flags.profile(options)), _flags.grant(options)
    # Or a mere `git status` would seem to need the commit grant.
    settings["env"].setdefault("GIT_OPTIONAL_LOCKS", "0")
    daemon = dial()
    session = _session.open_session(daemon, settings | {"trace": True}, grant)
    shown = daemon.call("policy.show", session=session)
    if shown["tier"] == "none":
        raise CorralError("invalid_params", f"{shown['profile']} has no sandbox to learn from")

    # Standard output is for the profile.
    stdout = os.dup(1)
    os.dup2(2, 1)
    relay = Relay(daemon, session, tty=False)
    status = relay.run({"argv": list(map(os_text, options.argv)), "timeout": options.timeout})
    os.dup2(stdout, 1)
    if relay.end is None:
        raise CorralError("io", "the command's output could not be written")

    with dial() as daemon:  # The relay's threads still hold the first.
        session = _session.open_session(daemon, settings, grant)
        learned = daemon.call("policy.learn", session=session, denials=relay.end["denials"])
    table = _table(options, learned)
    if options.json:
        print_json({"exit_code": status, "profile": table, **learned})
    else:
        sys.stdout.buffer.write(_profile_text(options.argv, status, table, learned).encode())
    sys.stdout.flush()
    for line in (*_flags.warnings(relay.end), *_flags.notices(relay.end)):
        complain(line)
    if status and learned["entries"]:
        flags = _flags.spelled(_with_entries({}, learned["entries"]))
        complain(f"it failed, and may need more. If you agree, learn again and add {flags}")
    os._exit(0)  # The relay's threads are blocked in system calls.


def _table(options: Namespace, learned: dict[str, Any]) -> dict[str, Any]:
    """What the flags gave belongs to the profile too."""
    base = _flags.profile_name(options.profile) if options.profile else "workspace"
    table = {"extends": base, **_flags.grant(options)}
    if options.write:
        table.setdefault("files", {})["write"] = _flags.written(options)
    files = _with_entries(table, learned["entries"]).get("files", {})
    if "read" in files and learned["reads_everything"]:
        files["also_read"] = files.pop("read")  # `read` would take away the reading of all else.
    return table


def _with_entries(table: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Any]:
    for entry in entries:
        section, _, key = entry["key"].partition(".")
        if key:
            table.setdefault(section, {}).setdefault(key, []).append(entry["value"])
        else:
            table[section] = entry["value"]
    return table


def _profile_text(
    argv: Sequence[str], status: int, table: dict[str, Any], learned: dict[str, Any]
) -> str:
    """The profile as TOML, with the reason for each line beside it."""
    causes = {(entry["key"], entry["value"]): entry["denials"] for entry in learned["entries"]}
    lines = [
        f"# Learned from one run, which exited with {status}: {' '.join(map(quoted, argv))}",
        "# The command chose what to try, so review each line."
        if causes
        else "# There is nothing to add.",
    ]

    def why(key: str, value: str) -> str:
        denials = causes.get((key, value))
        if not denials:
            return ""
        more = f", and {len(denials) - 1} more" if denials[1:] else ""
        return f"  # {_named(denials[0])}{more}"

    for key, value in table.items():
        if not isinstance(value, dict):
            lines.append(f"{key} = {_string(value)}{why(key, value)}")
    for section in ("files", "network"):
        lines += ["", f"[{section}]"] if section in table else []
        for name, values in table.get(section, {}).items():
            key = f"{section}.{name}"
            if key == "network.publish":
                lines.append(f"{name} = {values}")
                continue
            spell = _portable if key in _PATH_KEYS else os.fsdecode
            entries = (f"    {_string(spell(value))},{why(key, value)}" for value in values)
            lines += [f"{name} = [", *entries, "]"]
    return "\n".join([*lines, *_left_out(learned["left_out"]), ""])


def _left_out(groups: list[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        denials = group["denials"]
        yield f"\n# Left out: {printable(group['reason'])}."
        yield from (f"#   {_named(denial)}" for denial in denials[:_EXAMPLES])
        if len(denials) > _EXAMPLES:
            yield f"#   and {len(denials) - _EXAMPLES} more, which --json lists"


def _named(denial: dict[str, Any]) -> str:
    return f"{denial['operation']} {printable(denial['target'])}"


def _portable(written: str | bytes) -> str:
    """So that the profile serves another checkout, and another user."""
    path = os.fsdecode(written)
    for folder, mark in ((_session.current_folder(), "."), (os.path.expanduser("~"), "~")):
        if f"{path}/".startswith(f"{folder}/"):
            return mark + path.removeprefix(folder)
    return path


def _string(value: str | bytes) -> str:
    text = os.fsdecode(value)
    if isinstance(os_text(text), bytes):
        raise CorralError("invalid_params", f"a profile cannot spell {text}: it is not UTF-8")
    escaped = (
        f"\\{char}" if char in '"\\' else char if char.isprintable() else f"\\U{ord(char):08x}"
        for char in text
    )
    return f'"{"".join(escaped)}"'
