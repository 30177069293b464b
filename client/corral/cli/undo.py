"""`corral history`, `diff` and `undo`: what calls did to the current folder, and taking it back."""

import os
import sys
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import Any

from .._dial import dial
from .._display import complain, print_json, printable, quoted
from .._wire import SimpleConnection, os_text
from ..errors import CorralError
from . import _session

_LETTERS = {"add": "A", "update": "M", "delete": "D"}
_SHOWN_CHANGES = 10
_OMISSIONS = {
    "denied": "the profile denies it",
    "unrecorded": "undo has no copy of it",
    "too_large": "it is too large",
}


def _ask(method: str, **params: object) -> dict[str, Any]:
    """In a session of its own, which ends with this program."""
    daemon = dial()
    answer: dict[str, Any] = daemon.call(method, session=_nearest_history(daemon), **params)
    return answer


def _nearest_history(daemon: SimpleConnection) -> str:
    """A session in the current folder, or else in the nearest above it that has a history."""
    here = Path(_session.current_folder())
    sessions = []
    for folder in (here, *here.parents):
        try:
            given = _session.settings(None, str(folder))
            sessions.append(_session.open_session(daemon, given, None))
            checkpoints = daemon.call("checkpoint.list", session=sessions[-1])["checkpoints"]
        except CorralError:
            if folder == here:
                raise
            break  # It holds the home folder, so no workspace lies further up.
        if checkpoints:
            if folder != here:
                complain(f"in the workspace {printable(str(folder))}")
            return sessions[-1]
    return sessions[0]


def history(options: Namespace) -> int:
    checkpoints = _ask("checkpoint.list")["checkpoints"]
    if options.json:
        print_json(checkpoints)
        return 0
    if not checkpoints:
        print(f"No call has changed anything in {printable(_session.current_folder())}.")
    for each in checkpoints:
        when = datetime.fromtimestamp(each["time"]).strftime("%b %d %H:%M:%S")
        kind = "" if each["kind"] == "command" else f"[{each['kind']}] "
        print(f"{each['checkpoint']}  {when}  {kind}{printable(each['summary'])}")
        shown = each["changes"][:_SHOWN_CHANGES]
        for change in shown:
            print(f"    {_LETTERS[change['kind']]} {printable(change['path'])}")
        if each["change_count"] > len(shown):
            print(f"    and {each['change_count'] - len(shown):,} more")
        for path in each["unrecorded"]:
            print(f"    ! {printable(path)} was not recorded, and cannot be brought back")
    return 0


def diff(options: Namespace) -> int:
    answer = _ask("checkpoint.diff", since=options.checkpoint)
    if sys.stdout.isatty():
        for line in answer["diff"].split(b"\n")[:-1]:
            print(printable(line.expandtabs()))
    else:
        sys.stdout.buffer.write(answer["diff"])
    sys.stdout.flush()
    for each in answer["omitted"]:
        complain(f"{printable(each['path'])} is not shown, as {_OMISSIONS[each['reason']]}")
    return 0


def undo(options: Namespace) -> int:
    try:
        answer = _ask(
            "checkpoint.restore",
            checkpoint=options.checkpoint,
            paths=[os_text(os.path.abspath(path)) for path in options.paths] or None,
            force=options.force,
            dry_run=options.dry_run,
        )
    except CorralError as error:
        if error.code == "unknown_checkpoint" and not (options.checkpoint or "0").isdecimal():
            error.message += f". For a path, run: corral undo -- {quoted(options.checkpoint)}"
        raise
    if answer["conflicts"] and not options.force:
        names = "".join(f"\n    {quoted(os.fsdecode(path))}" for path in answer["conflicts"])
        complain(
            f"nothing was undone, as these have been changed again since:{names}\n"
            "Use --force to overwrite them, which can be undone too, or name other paths after --"
        )
        return 1
    verb = "Would restore" if options.dry_run else "Restored"
    for path in answer["restored"]:
        print(f"{verb} {printable(path)}")
    if answer["restored_count"] > len(answer["restored"]):
        print(f"and {answer['restored_count'] - len(answer['restored']):,} more")
    if not answer["restored"]:
        print("Nothing to restore.")
    elif answer["checkpoint"]:
        print(f"To take this back: corral undo {answer['checkpoint']}")
    sys.stdout.flush()
    for notice in answer["notices"]:
        complain(notice)
    return 0
