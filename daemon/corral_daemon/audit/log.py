"""The audit log, which only grows by lines of JSON. docs/reference/audit-log.md has the format."""

import contextlib
import fcntl
import logging
import os
import stat
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import all_visible

log = logging.getLogger(__name__)

VERSION = 1
_Waiting = tuple[float, dict[str, Any], dict[str, Any]]
_NO_MORE: dict[str, Any] = {}
_encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


class AuditLog:
    """Ordinary records wait for a flush, so that those of one call are one write.

    Several daemons may share the file.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._opened: os.stat_result | None = None
        self.on_waiting: Callable[[], None] = lambda: None  # Asks for a flush.
        self._waiting: list[_Waiting] = []
        self._lost = 0

    def add(self, record: dict[str, Any], more: dict[str, Any] = _NO_MORE) -> None:
        """Both are read only at the flush, when no client is waiting, and must not change."""
        if not self._waiting:
            self.on_waiting()
        self._waiting.append((time.time(), record, more))

    def commit(self, record: dict[str, Any]) -> None:
        """For what must not happen unrecorded."""
        self.add(record)
        error = self.flush()
        if error:
            message = f"nothing ran, as the audit log {self._path} cannot be written: {error}"
            raise Refusal("audit_failed", message)

    def flush(self) -> str | None:
        """The reason, if it fails."""
        count = len(self._waiting)
        if not count:
            return None
        if self._lost:
            self.add({"type": "lost", "records": self._lost})
        waiting, self._waiting = self._waiting, []
        records = [
            {"v": VERSION, "time": datetime.fromtimestamp(at, UTC), **record, **more}
            for at, record, more in waiting
        ]
        try:
            self._append(_lines(records))
        except OSError as error:
            if not self._lost:
                log.error("cannot write %s: %s", self._path, error)
            self._lost += count
            self._close()
            return error.strerror
        self._lost = 0
        return None

    def _append(self, data: bytes) -> None:
        if self._fd is not None:
            status = self._status()
            if status and status.st_size >= limits.AUDIT_BYTES:
                self._rotate(self._fd)
            if not status or status.st_size >= limits.AUDIT_BYTES:
                self._close()
        if self._fd is None:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            self._opened = status = os.fstat(self._fd)
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
                os.fchmod(self._fd, 0o600)
            size = status.st_size
            if size and os.pread(self._fd, 1, size - 1) != b"\n":
                data = b"\n" + data  # A torn line must not take the next one with it.
        while data:
            data = data[os.write(self._fd, data) :]

    def _status(self) -> os.stat_result | None:
        """None if the open file is no longer the one at the path."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return None
        return status if self._opened and os.path.samestat(status, self._opened) else None

    def _rotate(self, fd: int) -> None:
        # Another daemon may be at it, or may have done it.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._status():
                for number in range(limits.AUDIT_FILES - 1, 0, -1):
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(f"{self._path}.{number}", f"{self._path}.{number + 1}")
                os.rename(self._path, f"{self._path}.1")

    def _close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with contextlib.suppress(OSError):
                os.close(fd)


def _lines(records: list[dict[str, Any]]) -> bytes:
    try:
        return _encode_lines(records)
    except UnicodeEncodeError:
        if len(records) == 1:
            return _encode_lines(all_visible(records))
        return b"".join(_lines([record]) for record in records)


class Audit:
    """One session's part of the log."""

    def __init__(self, log: AuditLog, session_id: str) -> None:
        self._log = log
        self._session_id = session_id

    def add(self, type: str, call_id: str | None, fields: dict[str, Any]) -> None:
        self._log.add({"type": type, "session": self._session_id, "call_id": call_id}, fields)

    def commit(self, type: str, call_id: str | None, fields: dict[str, Any]) -> None:
        self._log.commit({"type": type, "session": self._session_id, "call_id": call_id, **fields})
