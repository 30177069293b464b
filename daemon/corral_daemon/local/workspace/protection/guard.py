"""Decides when one root is looked at, and tells each command what was taken back of its work.

It is looked at just before a call and before each result. For most commands the event queue is
empty both times, and that is all they pay. A command that lives on is followed, so that what it
plants does not wait for its end, and so that the user's edits meanwhile are not taken for its own.
"""

import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import msgspec
import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.local.workspace.checkpoints.activity import Activity
from corral_daemon.local.workspace.protection.planted import Incident, Suspect, notice_of
from corral_daemon.local.workspace.protection.survey import Claim, Survey
from corral_daemon.local.workspace.protection.writers import Writer
from corral_daemon.policy.denial import MAX_DENIALS, Denial

log = logging.getLogger(__name__)

# Between two looks at live commands: at first, while names come and go, and while nothing happens.
_FIRST_PAUSE, _BUSY_PAUSE, _IDLE_PAUSE = 0.02, 0.05, 2.0
_CLAIM_SECONDS = 0.15
# A write through a mapping causes no event until that ends, so the files are also read again.
_REREAD_SECONDS = 1.0
# How long a running command may keep a file: at the top, where an editor is open, and deeper.
_TOP_GRACE, _GRACE = 0.5, 3.0
# It waits for a line. If the daemon dies instead, it does what the next daemon would.
_JANITOR = 'read -r _ || exec "$0" -I -m corral_daemon.local.workspace.protection.janitor "$@"'


class Guard:
    """One root, for all of a daemon's sessions."""

    def __init__(
        self,
        survey: Survey,
        state: str,
        poller: Poller,
        nursery: trio.Nursery,
        threads: trio.CapacityLimiter,
    ) -> None:
        self.survey = survey
        self.tree = survey.tree
        self.writers: dict[Writer, None] = {}
        self.notices: list[str] = []  # For the next call.
        self.users = 0
        self.expiry: trio.CancelScope | None = None
        self._state = state
        self._poller = poller
        self._nursery = nursery
        self._threads = threads
        self._lock = trio.StrictFIFOLock()
        self._holders = 0  # Of the lock, with those that wait for it.
        self._unjudged: list[Writer] = []  # Their last look failed.
        self._claimed_at = 0.0
        self._reread_at = 0.0
        self._has_run = False  # Whether a live command has, since the files were last read again.
        self._janitor: subprocess.Popen[bytes] | None = None
        self._is_listening = False
        self._is_following = False
        self._pause = _FIRST_PAUSE
        self._stirred = trio.Event()
        self._has_warned = False

    def is_due(self) -> bool:
        """Whether `look` has anything to do."""
        return bool(self._holders or self.survey.inspector.suspects or self.tree.is_stale())

    def add(self, writer: Writer) -> None:
        self.writers[writer] = None
        if not self._is_listening:
            self._listen()

    def remove(self, writer: Writer) -> None:
        del self.writers[writer]
        if not self.writers:
            if self.survey.ledger.is_claimed and not self._unjudged:
                self.survey.ledger.claim(b"")
            if writer.find_keeper:
                self._stirred.set()

    async def look(
        self,
        reporting: Writer | None = None,
        *,
        is_ending: bool = False,
        first: Callable[[], None] | None = None,
    ) -> None:
        """Nothing that `reporting` may have planted is left. `first` runs with the lock held."""
        self._holders += 1
        try:
            async with self._lock:
                if first:
                    first()
                work = partial(self._look, reporting, reporting if is_ending else None)
                try:
                    incidents = await trio.to_thread.run_sync(work, limiter=self._threads)
                except Exception as error:
                    self._unjudged = list({*self._unjudged, *self.writers})
                    if not isinstance(error, OSError | RuntimeError):
                        log.error("a look at %s failed", self.tree.root, exc_info=error)
                    message = f"{self.tree.root} cannot be checked for protected files: {error}"
                    raise Refusal("exhausted", message) from None
                self._unjudged = []
                self._tell(incidents)
        finally:
            self._holders -= 1

    def _tell(self, incidents: list[Incident]) -> None:
        for writer in {writer for each in incidents for writer in each.writers}:
            own = [each for each in incidents if writer in each.writers]
            if writer not in self.writers:
                self.notices = [*self.notices[-4:], notice_of(own)]
                continue
            firsts = {each.part: each for each in reversed(own)}
            denials = [self._denial(each) for _, each in sorted(firsts.items())[:MAX_DENIALS]]
            writer.tell(denials, notice_of(own))
        self.notices += self.survey.ledger.take_word()
        if len(self.tree.unwatched) > 1000 and not self._has_warned:
            self._has_warned = True
            self.notices.append(
                f"{len(self.tree.unwatched):,} folders of {self.tree.root} cannot be watched, so "
                "each command takes longer. On a local disk, raise fs.inotify.max_user_watches."
            )

    def _denial(self, incident: Incident) -> Denial:
        what = f"was set aside in {incident.place}" if incident.place else "could not be set aside"
        evidence = f"programs outside the sandbox would run it, so it {what}"
        return Denial("write", incident.path, evidence, {"files": {"write": [incident.to_grant]}})

    async def aclose(self) -> None:
        async with self._lock:
            self._stop_listening()
            with contextlib.suppress(RuntimeError):  # No thread to be had.
                await trio.to_thread.run_sync(self.survey.close)
            self.close()

    def close(self) -> None:
        self._stop_listening()
        self._keep_janitor(is_needed=False)
        self.survey.close()

    # In a thread

    def _look(self, reporting: Writer | None, ending: Writer | None) -> list[Incident]:
        # Otherwise each start would cost as much as there are live commands.
        began, is_quiet = time.monotonic(), not (self.tree.dirty or self.tree.has_events())
        live = (each for each in list(self.writers) if each is not ending)
        due = (each for each in live if each is reporting or each.sample_at < began or not is_quiet)
        before = {each: each.activity() for each in due}
        for writer in self._unjudged:
            writer.has_exited = True

        def has_run(writer: Writer) -> bool:
            if writer is ending or not writer.seen:
                return True
            now: Activity | None = writer.activity()
            return now is None or now.ran_since(writer.seen)

        def find_writers() -> list[Writer]:
            return [*self._unjudged, *filter(has_run, list(self.writers))]

        def is_due(suspect: Suspect) -> bool:
            if reporting in suspect.writers or any(each.has_exited for each in suspect.writers):
                return True
            is_top = suspect.part.rpartition("/")[0] == self.tree.root
            return time.monotonic() - suspect.since > (_TOP_GRACE if is_top else _GRACE)

        self._has_run |= any(
            not (now and each.seen) or now.ran_since(each.seen) for each, now in before.items()
        )
        if self._reread_at < began and not reporting:
            self._reread_at = began + _REREAD_SECONDS
            if self._has_run:
                self._has_run = False
                self.survey.mappers = [each for each in list(self.writers) if each.find_keeper]
        incidents = self.survey.look(find_writers, ending, is_due, self._renew_claim)
        for writer, activity in before.items():
            writer.seen = activity or writer.seen
            writer.sample_at = began + min((time.time() - writer.began) / 4, _IDLE_PAUSE / 2)
        self._keep_janitor(is_needed=bool(self.survey.inspector.suspects and self.writers))
        return incidents

    def _renew_claim(self) -> None:
        if self.survey.ledger.is_claimed and time.time() > self._claimed_at + _BUSY_PAUSE:
            self._claim()

    def _keep_janitor(self, *, is_needed: bool) -> None:
        if is_needed and not self._janitor:
            argv = ["/bin/sh", "-c", _JANITOR, sys.executable, self._state, self.tree.root]
            with contextlib.suppress(OSError):  # Then it falls to the next daemon.
                self._janitor = subprocess.Popen(
                    argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
                )
        elif self._janitor and not is_needed:
            janitor, self._janitor = self._janitor, None
            janitor.communicate(b"\n")

    # Live commands

    def _claim(self) -> None:
        self._claimed_at = time.time()
        rights = list({writer.rights for writer in (*self._unjudged, *list(self.writers))})
        with contextlib.suppress(UnicodeError):
            claim = Claim(self._claimed_at + _CLAIM_SECONDS, rights)
            self.survey.ledger.claim(msgspec.msgpack.encode(claim) if rights else b"")

    def follow(self) -> None:
        self._pause = _FIRST_PAUSE
        if self._is_following:
            self._stirred.set()
        else:
            self._is_following = True
            self._nursery.start_soon(self._follow)

    async def _follow(self) -> None:
        is_sampled = False
        self._reread_at = time.monotonic() + _REREAD_SECONDS
        await trio.sleep(_FIRST_PAUSE)
        while any(writer.find_keeper for writer in self.writers):
            self._stirred = trio.Event()
            is_busy = self._may_have_events()
            if is_busy or self.survey.inspector.suspects or self.tree.unwatched:
                self._claim()
            if self.is_due() or not (is_busy and is_sampled) or self._reread_at < time.monotonic():
                with contextlib.suppress(Refusal):  # The command's end tries again, and tells.
                    await self.look()
                is_sampled = True
            if is_busy or self.survey.inspector.suspects or self._may_have_events():
                self._pause = _BUSY_PAUSE
                await trio.sleep(_BUSY_PAUSE)
                continue
            if not (self.tree.unwatched or self._unjudged):
                self.survey.ledger.claim(b"")
            self._listen()
            self._pause = min(2 * self._pause, _IDLE_PAUSE)
            with trio.move_on_after(self._pause):
                await self._stirred.wait()
        self._is_following = False

    def _may_have_events(self) -> bool:
        """While a thread has the tree, the loop must not even poll it."""
        return bool(self._holders) or self.tree.has_events()

    def _listen(self) -> None:
        if self.tree.fd is not None:
            self._is_listening = True
            self._poller.watch(self.tree.fd, self._hear_event)

    def _stop_listening(self) -> None:
        if self._is_listening and self.tree.fd is not None:
            self._is_listening = False
            self._poller.forget(self.tree.fd)

    def _hear_event(self) -> None:
        """Only the first is heard, so that the user's own work does not keep waking the daemon."""
        self._stop_listening()
        if self.writers:
            self._claim()
            self._stirred.set()
