"""Chooses records. A filter that is mistyped must not read as "nothing happened"."""

import difflib
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime

from .reader import AuditReader, Record

TYPES = (
    *("daemon", "session", "rights", "grant", "call", "rule", "approval", "attempt", "denial"),
    *("connect", "patch", "notice", "changes", "restore", "takeover", "exit", "limit", "outcome"),
    *("external", "rotation", "spent", "lost", "file", "connecting"),
)


def check_types(types: Iterable[str], path: str) -> str | None:
    """What is wrong with them. A later version's log may have types of its own."""
    unknown = [type for type in types if type not in TYPES]
    if unknown:
        with closing(AuditReader(path, lambda _: None)) as reader:
            present = {str(record.get("type")) for record in reader.read(final=True)}
        unknown = [type for type in unknown if type not in present]
    if not unknown:
        return None
    near = difflib.get_close_matches(unknown[0].lower(), TYPES, 1)
    hint = f" Did you mean {near[0]}?" if near else ""
    return f"--type: no record has the type {unknown[0]!r}.{hint} There are {', '.join(TYPES)}"


class Filter:
    """It must see every record, in order: earlier ones say where a session works, and how."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._folder = options.workspace and os.path.realpath(options.workspace).rstrip("/") + "/"
        self._in_folder: set[str] = set()  # Sessions.
        self._purposes: dict[str, object] = {}
        self._unsandboxed: set[tuple[str, str]] = set()  # Calls.
        self._has_session = self._has_call = False

    def matches(self, record: Record) -> bool:
        options, type = self._options, record.get("type")
        session, call = str(record.get("session")), str(record.get("call_id"))
        if type == "session":
            self._purposes[session] = record.get("purpose")
        if self._folder and any(f"{w}/".startswith(self._folder) for w in _workspaces(record)):
            self._in_folder.add(session)
        if type in ("attempt", "patch") and record.get("sandboxed") is False:
            self._unsandboxed.add((session, call))
        elif type in ("attempt", "patch", "call"):  # An id can be used again.
            self._unsandboxed.discard((session, call))
        is_unsandboxed = (session, call) in self._unsandboxed
        if type in ("external", "file"):
            is_unsandboxed = record.get("sandboxed") is False
        self._has_session |= session == options.session
        self._has_call |= call == options.call
        return (
            options.session in (None, record.get("session"))
            and options.call in (None, record.get("call_id"))
            and (not options.type or type in options.type)
            and (not self._folder or session in self._in_folder)
            and (not options.unsandboxed or is_unsandboxed)
            and not (options.since and _is_before(record, options.since))
        )

    def marked(self, record: Record) -> Record:
        """With its session's purpose, so that `doctor`'s unsandboxed runs are known for its own."""
        purpose = self._purposes.get(str(record.get("session")))
        return {**record, "purpose": purpose} if purpose else record

    def never_seen(self) -> Iterator[str]:
        options = self._options
        if options.session is not None and not self._has_session:
            yield f"session {options.session!r}"
        if options.call is not None and not self._has_call:
            yield f"call {options.call!r}"
        if self._folder and not self._in_folder:
            yield f"session that worked in {self._folder}"


def _workspaces(record: Record) -> list[object]:
    environments = record.get("environments")
    if isinstance(environments, dict):
        return [each[0] for each in environments.values() if each and isinstance(each, list)]
    return [record["workspace"]] if "workspace" in record else []


def _is_before(record: Record, since: datetime) -> bool:
    try:
        return datetime.fromisoformat(record["time"]) < since
    except (KeyError, TypeError, ValueError):
        return False  # Better shown than hidden.
