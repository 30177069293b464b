"""`corral policy learn`: one traced run, and the profile that would have allowed it."""

import os
import sys
from argparse import Namespace
from typing import Any, NoReturn

from .._dial import dial
from .._wire import os_text
from ..errors import CorralError
from . import _flags, _session
from ._profile_text import profile_text
from ._relay import Relay
from ._report import print_json
from ._text import complain


def learn(options: Namespace) -> NoReturn:
    """The command is granted nothing that it asks for: it could ask for anything."""
    settings, grant = _session.settings(_flags.profile(options)), _flags.grant(options)
    # Or a mere `git status` would seem to need the commit grant.
    settings["env"].setdefault("GIT_OPTIONAL_LOCKS", "0")
    link = dial()
    session = _session.begin(link, settings | {"trace": True}, grant)
    shown = link.call("policy.show", session=session)
    if shown["tier"] == "none":
        raise CorralError("invalid_params", f"{shown['profile']} has no sandbox to learn from")

    # Standard output is for the profile.
    stdout = os.dup(1)
    os.dup2(2, 1)
    relay = Relay(link, session, tty=False)
    status = relay.run({"argv": list(map(os_text, options.argv)), "timeout": options.timeout})
    os.dup2(stdout, 1)
    if relay.end is None:
        raise CorralError("io", "the command's output could not be written")

    with dial() as link:  # The relay's threads still hold the first.
        session = _session.begin(link, settings, grant)
        learned = link.call("policy.learn", session=session, denials=relay.end["denials"])
    table = _table(options, learned)
    if options.json:
        print_json({"exit_code": status, "profile": table, **learned})
    else:
        sys.stdout.buffer.write(profile_text(options.argv, status, table, learned).encode())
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
        files["read"].insert(0, "/")  # Or the list would take away the reading of all else.
    return table


def _with_entries(table: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Any]:
    for entry in entries:
        section, _, key = entry["key"].partition(".")
        if key:
            table.setdefault(section, {}).setdefault(key, []).append(entry["value"])
        else:
            table[section] = entry["value"]
    return table
