"""Deals with the patches that a killed daemon left, before anything runs where they were.

Looking once, when the daemon starts, is not enough: daemons share a state folder, and one can die
while another serves the same workspace. So each command looks, which costs one `stat` while the
folder of journals stays as it is.

What was done is written beside the journals as a notice, and stays there until a result has shown
it. The session that happens to recover a patch may never run anything.
"""

import contextlib
import fcntl
import functools
import glob
import json
import logging
import os
import time
from collections.abc import AsyncIterator

import msgspec
import trio

from corral import paths
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.text import visible, within
from corral_daemon.local.workspace.journal import record, rollback
from corral_daemon.local.workspace.journal.record import DamagedJournal, Journal, KeptFolder
from corral_daemon.local.workspace.journal.rollback import LeftAlone
from corral_daemon.policy.profile import Profile

log = logging.getLogger(__name__)

_NOTICE = ".notice"
_FILES_IN_A_NOTICE = 8
_LOCK_POLL_SECONDS = 0.01
# Two changes this close together can leave a folder with the same time of modification.
_CLOCK_TICK_NS = 2 * 10**9


class Recovery:
    """One sandbox's watch on the journals."""

    def __init__(self) -> None:
        self._folder = record.folder()
        self._clear: tuple[int, Profile] | None = None  # The folder's time when nothing was to do.
        self._told: set[str] = set()
        self._unshown: list[str] = []
        _announce_older_copies()

    def is_due(self, profile: Profile) -> bool:
        if self._clear is None:  # Most often there is no folder, and `stat` would be slow to fail.
            return os.access(self._folder, os.F_OK)
        try:
            return (os.stat(self._folder).st_mtime_ns, profile) != self._clear
        except OSError:  # It has been removed.
            return False

    async def run(self, profile: Profile, notices: list[str]) -> None:
        """Adds to `notices`. Raises a Refusal if nothing may run under `profile` yet."""
        try:
            await self._look(profile, notices)
        except OSError as error:
            message = f"cannot look for interrupted patches in {self._folder}: {error.strerror}"
            raise shortage(error) or Refusal("launch_failed", message) from None

    async def _look(self, profile: Profile, notices: list[str]) -> None:
        try:
            modified, now = os.stat(self._folder).st_mtime_ns, time.time_ns()
            names = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
        live = False
        # The latest first, as two patches may have changed one file.
        for name in sorted(names, reverse=True):
            if name.endswith((record.WHOLE, record.PARTIAL)):
                try:
                    await self._examine(name, profile, notices)
                except BlockingIOError:
                    live = True
        if names:
            self._collect(profile, notices)
        if not live and now - modified > _CLOCK_TICK_NS:
            self._clear = modified, profile

    def mark_shown(self) -> None:
        while self._unshown:
            with contextlib.suppress(OSError):
                os.unlink(self._unshown.pop())

    async def _examine(self, filename: str, profile: Profile, notices: list[str]) -> None:
        """Raises BlockingIOError if its daemon is alive."""
        name, kind = os.path.splitext(filename)
        path = os.path.join(self._folder, filename)
        try:
            with open(path, "rb") as file:
                # Shared, so that only a live patch is ever in the way.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if kind == record.PARTIAL or not file.peek(1):
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                    return
                heading = record.read_heading(file)
        except FileNotFoundError:
            return
        except (PermissionError, IsADirectoryError) as error:
            self._tell(name, _cannot_read(path, error.strerror), notices)
            return
        if not _concerns(heading.scope, profile):
            return
        if heading.is_other_version:
            self._tell(name, _cannot_read(path, "another version of Corral wrote it"), notices)
            return
        try:
            async with self._taking_turns():
                notice = await trio.to_thread.run_sync(_recover, name, heading.scope)
        except OSError as error:
            message = (
                f"a patch in {visible(heading.scope[0])} was interrupted, and cannot be rolled "
                f"back yet: {error.strerror}. Nothing runs there until it is, so mend that and try "
                f"again. Its journal, with the original files, is {visible(path)}"
            )
            log.warning("%s", message)
            raise Refusal("exhausted" if shortage(error) else "launch_failed", message) from None
        if notice:
            self._tell(name, notice, notices)

    @contextlib.asynccontextmanager
    async def _taking_turns(self) -> AsyncIterator[None]:
        """With the sessions of all daemons. Polling, unlike a blocked thread, can be cancelled."""
        fd = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await trio.sleep(_LOCK_POLL_SECONDS)
            yield
        finally:
            os.close(fd)

    def _collect(self, profile: Profile, notices: list[str]) -> None:
        for filename in sorted(glob.glob(f"*{_NOTICE}", root_dir=self._folder)):
            path = os.path.join(self._folder, filename)
            try:
                with open(path, "rb") as file:
                    scope, text = msgspec.convert(json.load(file), tuple[list[str], str])
            except (OSError, ValueError, msgspec.ValidationError):
                continue
            if _concerns(scope, profile) and path not in self._unshown:
                self._unshown.append(path)
                self._tell(filename.removesuffix(_NOTICE), text, notices)

    def _tell(self, name: str, text: str, notices: list[str]) -> None:
        if name not in self._told:
            self._told.add(name)
            notices.append(text)


def _concerns(scope: list[str], profile: Profile) -> bool:
    places = [profile.workspace, *(rule.path for rule in profile.write)]
    return any(within(path, place) or within(place, path) for path in scope for place in places)


def _recover(name: str, scope: list[str]) -> str | None:
    """The notice, unless someone else has been quicker."""
    path = os.path.join(record.folder(), name + record.WHOLE)
    kept = KeptFolder(name)
    if not os.path.exists(path):
        return None
    where = "" if scope == ["/"] else f" in {visible(scope[0])}"
    opening = f"A patch{where} was interrupted"
    with open(path, "r+b") as file:
        try:
            journal = Journal.load(name, file)
        except DamagedJournal:
            notice = (
                f"{opening}, and its journal is damaged, so nothing was rolled back. Files "
                "may be half changed, and a deleted one may be in its folder as .corral-*. What "
                f"remains of the originals is in {visible(kept.path)}/journal."
            )
            kept.make()
            _announce(name, scope, notice)
            os.rename(path, f"{kept.path}/journal")
            return notice
        left = rollback.finish(journal) if journal.committed else rollback.roll_back(journal)
    opening += f" ({_files_of(journal, scope[0])}). "
    opening += "Corral has finished it" if journal.committed else "Corral has rolled it back"
    notice = _describe(opening, left[:_FILES_IN_A_NOTICE])
    if len(left) > _FILES_IN_A_NOTICE:
        readme = f"{kept.path}/{record.README}"
        kept.write(readme, _describe(opening, left, "\n").encode() + b"\n")
        notice += f" {visible(readme)} lists all {len(left)}."
    _announce(name, scope, notice)
    os.unlink(path)
    return notice


def _files_of(journal: Journal, workspace: str) -> str:
    named = (path for entry in journal.entries for path in (entry.source, entry.target) if path)
    names = [visible(path.removeprefix(f"{workspace}/")) for path in dict.fromkeys(named)]
    listed = ", ".join(names[:_FILES_IN_A_NOTICE]) or "temporary files"
    more = len(names) - _FILES_IN_A_NOTICE
    return f"{listed} and {more} more" if more > 0 else listed


def _describe(opening: str, left: list[LeftAlone], separator: str = " ") -> str:
    if not left:
        return f"{opening}."
    sentences = [f"{opening}, except for what has changed since or is out of reach."]
    for path, original in left:
        kept = f"; its original is kept as {visible(original)}" if original else ""
        sentences.append(f"{visible(path)} was left alone{kept}.")
    return separator.join(sentences)


def _cannot_read(path: str, why: str | None) -> str:
    return (
        f"A patch was interrupted, and its files may be half changed. This daemon cannot roll it "
        f"back, as it cannot read the journal {visible(path)}: {why}."
    )


def _announce(name: str, scope: list[str], notice: str) -> None:
    log.warning("%s", notice)
    path = os.path.join(record.folder(), name + _NOTICE)
    try:
        with open(path, "w") as file:
            json.dump([scope, notice], file)
    except OSError:  # With a full disk, only the session that recovered the patch hears of it.
        with contextlib.suppress(OSError):
            os.unlink(path)


@functools.cache
def _announce_older_copies() -> None:
    """Corral 0.1 saved originals, but not what it was doing, so only the user can restore them."""
    for name in glob.glob("patch-" + "?" * 8, root_dir=paths.state_folder()):
        folder = os.path.join(paths.state_folder(), name)
        with contextlib.suppress(OSError):
            copies = os.listdir(folder)
            if not copies or record.README in copies:
                continue
            # A long path was cut short, and a `%` may stand for itself.
            guesses = [copy.lstrip("0123456789").replace("%", "/") for copy in copies]
            scope = [path for path in guesses if os.path.isabs(path) and os.path.lexists(path)]
            notice = (
                "An earlier version of Corral did not finish a patch, which cannot be rolled back. "
                f"Its files may be half changed. Their originals are in {visible(folder)}, each "
                "named after its path. Delete that folder once you have checked them."
            )
            os.makedirs(record.folder(), 0o700, exist_ok=True)
            _announce(name, scope or ["/"], notice)
            with open(os.path.join(folder, record.README), "w", encoding="utf-8") as file:
                file.write(f"{notice}\n")
