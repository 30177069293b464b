"""Run when a daemon has died while a file was a suspect. Takes the state folder and the root."""

import contextlib
import sys
import time

from corral_daemon.local.workspace.protection.planted import notice_of
from corral_daemon.local.workspace.protection.store import Store
from corral_daemon.local.workspace.protection.survey import Survey

if __name__ == "__main__":
    state, root = sys.argv[1:]
    time.sleep(0.1)  # The daemon's commands end within moments of it.
    with contextlib.closing(Survey(root, Store(state), {state})) as survey:
        incidents = survey.look(list, None, lambda _: True, lambda: None)
        if incidents:
            survey.ledger.leave_word(notice_of(incidents))
