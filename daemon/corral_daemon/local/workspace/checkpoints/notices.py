"""What results say about undo, and how each session hears it once."""

from collections.abc import Sequence

from corral_daemon.base.text import visible
from corral_daemon.executor.checkpoints import ChangeObserver
from corral_daemon.local.workspace.checkpoints.history import Author, Change, listed

_NAMES_IN_A_NOTICE = 8
_UNREAD_NOTICES = 8


def some_of(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMES_IN_A_NOTICE
    names = ", ".join(map(visible, paths[:_NAMES_IN_A_NOTICE]))
    return f"{names} and {more:,} more" if more > 0 else names


def restore_notice(author: Author, changes: list[Change]) -> str:
    words = {"add": "Brought back", "update": "Changed back", "delete": "Removed"}
    shown = listed(changes)
    groups = {word: [c.path for c in shown if c.kind == kind] for kind, word in words.items()}
    parts = [f"{word}: {some_of(paths)}." for word, paths in groups.items() if paths]
    return " ".join([f"Changes to the workspace were undone ({author.summary}).", *parts])


class Listener:
    """One executor's hold on a workspace, with what its next result is to say."""

    def __init__(self, session: str) -> None:
        self.session = session
        self.notices: list[str] = []
        self._problem: str | None = None

    def add(self, notice: str) -> None:
        self.notices = [*self.notices, notice][-_UNREAD_NOTICES:]

    def add_problem(self, notice: str) -> None:
        if notice != self._problem:
            self._problem = notice
            self.add(notice)

    def tell_problem(self, observer: ChangeObserver) -> None:
        """For a call that ends. A restore waits for a new call, as nobody may read this one."""
        if self._problem in self.notices:
            self.notices.remove(self._problem)
            observer.noticed(self._problem)

    def tell(self, observer: ChangeObserver) -> None:
        notices, self.notices = self.notices, []
        for notice in notices:
            observer.noticed(notice)
