"""The audit log, which only grows by lines of JSON. docs/reference/audit-log.md has the format.

Every command waits for one write, so the way to it is short. Records wait as dicts, and those that
one session made in a row are encoded by one call. Only if the result is long, or holds a secret, is
each record looked at.
"""

import logging
from collections.abc import Callable
from datetime import UTC, datetime

from corral_daemon.audit.content import ENCODER, Record, Secrets, line
from corral_daemon.audit.file import LogFile
from corral_daemon.audit.rights import rights_of
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.profile import Profile

log = logging.getLogger(__name__)

VERSION = 2
SPENT = (
    f"nothing ran, as this session has written its share of the audit log, "
    f"{limits.AUDIT_SESSION_BYTES // limits.MIB} MiB. Open a new session"
)
_NO_MORE: Record = {}
_now = datetime.now
_encode_lines = ENCODER.encode_lines


class AuditLog:
    """Ordinary records wait for a flush, so that those of one call are one write."""

    def __init__(self, path: str) -> None:
        self.on_waiting: Callable[[], None] = lambda: None  # Asks for a flush.
        self.latest: Audit | None = None  # Who made the last of the records that wait.
        self._waiting: list[tuple[Audit, list[Record]]] = []
        self._file = LogFile(path)
        self._own = Audit(self, "")
        self._lost = 0

    def add(self, record: Record, more: Record = _NO_MORE) -> None:
        """A record of no session."""
        self.begin(self._own).append(_stamped(record | more))

    def commit(self, record: Record, more: Record = _NO_MORE) -> None:
        """For what must not happen unrecorded."""
        self.add(record, more)
        error = self.flush()
        if error:
            raise Refusal("audit_failed", error)

    def begin(self, audit: "Audit") -> list[Record]:
        """The list for a session's records, until another's come or all are written."""
        if not self._waiting:
            self.on_waiting()
        records: list[Record] = []
        self._waiting.append((audit, records))
        self.latest = audit
        return records

    def flush(self) -> str | None:
        """If it fails, why nothing can run."""
        waiting, file = self._waiting, self._file
        if not waiting:
            return None
        self._waiting, self.latest = [], None
        try:
            parts = [] if file.is_as_left() else self._catch_up()
            for audit, records in waiting:
                if audit.generation != file.generation:
                    records = audit.introduced(records, file.generation)
                share = audit.share
                try:
                    data = _encode_lines(records)
                except UnicodeEncodeError:
                    data = b""
                secrets = share.secrets.encoded
                if not 0 < len(data) <= share.room or any(map(data.__contains__, secrets)):
                    data = share.lines(records)
                parts.append(data)
                share.used += len(data)
                if share.used > share.next_step:
                    share.step()
            file.append(b"".join(parts))
        except BaseException as error:
            file.close()
            if not self._lost:
                log.error("cannot write %s: %r", file.path, error)
            self._lost += sum(len(records) for _, records in waiting)
            if not isinstance(error, OSError):
                raise
            return (
                f"nothing ran, as the audit log {file.path} cannot be written: {error.strerror}. "
                "Outside the sandbox, make room there or make it writable. Or run `corral stop`, "
                "and set XDG_STATE_HOME to a folder that can be written"
            )
        self._lost = 0
        return None

    def _catch_up(self) -> list[bytes]:
        """The lines that must come first."""
        records: list[Record] = []
        if self._file.catch_up(after_failure=self._lost > 0):
            records.append({"type": "rotation", "kept": limits.AUDIT_FILES})
        if self._lost:
            records.append({"type": "lost", "records": self._lost})
        return [_encode_lines(list(map(_stamped, records)))]


def _stamped(record: Record) -> Record:
    return {"v": VERSION, "time": _now(UTC), **record}


class Share:
    """What a session and its child agents may write, so that they cannot flush out history."""

    def __init__(self) -> None:
        self.secrets = Secrets()
        self.used = 0
        self.room = limits.AUDIT_RECORD_BYTES  # For one record.
        self.next_step: float = limits.AUDIT_LONG_RECORDS_BYTES
        self.is_spent = False
        self.members: dict[Audit, Callable[[], None]] = {}  # Each with what stops its session.

    def lines(self, records: list[Record]) -> bytes:
        def room(record: Record) -> int:
            return limits.AUDIT_RECORD_BYTES if record.get("type") == "rights" else self.room

        return b"".join(line(record, self.secrets, room(record)) for record in records)

    def step(self) -> None:
        """First its records get shorter. In the end it stops, as nothing may run unrecorded."""
        self.room = limits.AUDIT_SHORT_RECORD_BYTES
        self.next_step = limits.AUDIT_SESSION_BYTES
        if self.used > limits.AUDIT_SESSION_BYTES:
            self.is_spent, self.next_step = True, float("inf")
            for audit, stop in self.members.items():
                audit.add("spent", None, {"bytes": self.used})
                stop()


class Audit:
    """One session's part of the log. A record's values are read later, and must not change."""

    def __init__(self, log: AuditLog, session_id: str, parent: "Audit | None" = None) -> None:
        self.share: Share = parent.share if parent else Share()
        self.generation = 0  # Of the file that has its `session` and `rights` records.
        self._log = log
        self._session_id = session_id
        self._records: list[Record] = []
        self._session: Record | None = None
        self._rights: dict[Profile, Record] = {}
        self._rights_count = 0
        self._profile: Profile | None = None  # The last that was asked about, and its number.
        self._profile_id = 0

    def add(self, type: str, call_id: str | None, fields: Record) -> None:
        if self._log.latest is not self:
            self._records = self._log.begin(self)
        self._records.append(
            {
                "v": VERSION,
                "time": _now(UTC),
                "type": type,
                "session": self._session_id,
                "call_id": call_id,
                **fields,
            }
        )

    def commit(self, type: str, call_id: str | None, fields: Record) -> None:
        """For what must not happen unrecorded."""
        if self.share.is_spent:
            raise Refusal("audit_failed", SPENT)
        self.add(type, call_id, fields)
        error = self._log.flush() or (self.share.is_spent and SPENT)
        if error:
            raise Refusal("audit_failed", error)

    def rights(self, profile: Profile) -> int:
        """The number by which records refer to what `profile` allows. That is recorded once."""
        if profile is self._profile:
            return self._profile_id
        record = self._rights.pop(profile, None)
        if record is None:
            self._rights_count += 1
            self.add("rights", None, {"rights": self._rights_count, **rights_of(profile)})
            record = self._records[-1]
            if len(self._rights) >= 2 * limits.VIEWS:
                del self._rights[next(iter(self._rights))]
        self._rights[profile] = record
        self._profile, self._profile_id = profile, int(record["rights"])
        return self._profile_id

    def describe_session(self, fields: Record) -> None:
        self.add("session", None, fields)
        self._session = self._records[-1]

    def introduced(self, records: list[Record], generation: int) -> list[Record]:
        """`records`, after those that a reader of a new file needs to understand them."""
        self.generation = generation
        needed = [*([self._session] if self._session else []), *self._rights.values()]
        waiting = set(map(id, records))
        again = {"time": _now(UTC), "repeated": True}
        return [record | again for record in needed if id(record) not in waiting] + records
