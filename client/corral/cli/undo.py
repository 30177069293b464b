"""`corral history`, `diff` and `undo`: what calls did to the current folder, and taking it back."""

import os
import sys
from argparse import Namespace
from datetime import datetime
from typing import Any

from .._dial import dial
from .._display import complain, print_json, printable, quoted
from .._wire import os_text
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
    session = _session.open_session(daemon, _session.settings(None), None)
    answer: dict[str, Any] = daemon.call(method, session=session, **params)
    return answer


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
    answer = _ask(
        "checkpoint.restore",
        checkpoint=options.checkpoint,
        paths=[os_text(path) for path in options.paths] or None,
        force=options.force,
        dry_run=options.dry_run,
    )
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
