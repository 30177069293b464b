"""Puts together again the calls that ran side by side.

A checkpoint is a position among the changes, so a call gets a new one whenever another's changes
come between its own. Beside a server that writes a log, the last checkpoint is then a line of that
log, and a slow command lies in many pieces. People mean neither by "the latest call".
"""

import os

from corral_daemon.base.errors import Refusal
from corral_daemon.local.workspace.checkpoints.history import Change, History, Mark, net
from corral_daemon.local.workspace.checkpoints.restore import Selection, everything


def joined(history: History) -> list[list[Mark]]:
    """The pieces of each entry of the history, oldest first.

    A new call or a label ends the entries before it. Otherwise a shell that has been open all day
    would be undone in one go.
    """
    entries: list[list[Mark]] = []
    known: set[str] = set()
    growing: dict[str, list[Mark]] = {}
    for mark in history.marks():
        token = mark.author.token
        if token not in known:
            known.add(token)
            growing = {}
        if token not in growing:
            growing[token] = []
            entries.append(growing[token])
        growing[token].append(mark)
    return entries


def made_by(history: History, pieces: list[Mark]) -> list[Change]:
    return net(change for mark in pieces for change in history.made_by(mark))


def own_changes(history: History, first: Mark) -> list[Change]:
    """Those of a call from that checkpoint of its own on."""
    own = net(change for change in history.since(first, alone=True) if change.by_call)
    return [change for change in own if not change.is_noise]


def latest_call(history: History, selected: Selection, *, restorable: bool = False) -> Mark:
    """The checkpoint of its entry. A call does not become the latest by adding to its log."""
    firsts = {mark.author.token: mark for mark in history.marks("ORDER BY id DESC")}
    for pieces in sorted(joined(history), key=lambda pieces: -pieces[-1].id):
        changes = [
            change
            for change in made_by(history, pieces)
            if selected(change.path) and (not restorable or history.has(change.old))
        ]
        first = firsts[pieces[0].author.token]
        if changes and first != pieces[0] and all(_appends(history, each) for each in changes):
            earlier = {c.path: c.by_call for c in history.since(first, pieces[0], alone=True)}
            changes = [change for change in changes if not earlier.get(change.path)]
        if changes:
            return pieces[0]
    what = "anything" if selected is everything else "those paths"
    raise Refusal(
        "unknown_checkpoint", f"no call has changed {what} in {os.fsdecode(history.root)}"
    )


def _appends(history: History, change: Change) -> bool:
    _, old, new, _ = change
    if not (old and new and old.mode == new.mode and old.size < new.size):
        return False
    can_compare = history.has(old) and history.has(new)
    return not can_compare or history.data(new).startswith(history.data(old))
