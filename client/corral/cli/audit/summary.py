"""`corral audit summary`: for each session, what it could do and what it did."""

import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from ..._display import complain, print_json, printable, quoted
from .filters import Filter
from .reader import Record

_LINES = 20  # Of one section, without --all.
_WIDTH = 1000
_FRAME = ("v", "type", "session", "prev", "hash", "repeated")
_BESIDE = {"hooks": "hooks", "mcp_servers": "MCP servers", "extensions": "extensions"}


@dataclass
class Page:
    """The lists hold records, less the fields that every record has."""

    session: str
    first: object
    last: object = None
    purpose: object = None
    settings: list[Record] = field(default_factory=list)
    rights: list[Record] = field(default_factory=list)
    grants: list[Record] = field(default_factory=list)
    tools: dict[str, int] = field(default_factory=dict)
    commands: list[Record] = field(default_factory=list)
    unsandboxed: list[Record] = field(default_factory=list)
    files: dict[str, list[str]] = field(default_factory=dict)  # What happened to each.
    files_unlisted: int = 0
    hosts: dict[str, Record] = field(default_factory=dict)
    denials: list[Record] = field(default_factory=list)
    approvals: list[Record] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _Collector:
    def __init__(self, page: Page) -> None:
        self.page = page
        self._running: dict[object, Record] = {}  # By call.
        self._workspaces: dict[object, str] = {}  # By the number of the rights, and by call.

    def take(self, record: Record) -> None:
        page, type = self.page, record["type"]
        page.last = record.get("time")
        fields = {name: value for name, value in record.items() if name not in _FRAME}
        if type in ("attempt", "patch"):
            self._workspaces[record["call_id"]] = self._workspaces.get(record.get("rights"), "")
            if not record["sandboxed"]:
                page.unsandboxed.append(fields)
        match type:
            case "session":
                page.purpose = record.get("purpose")
                if not (record.get("repeated") and page.settings):
                    page.settings.append(fields)
            case "rights":
                self._workspaces[record["rights"]] = record["workspace"]
                if not record.get("repeated") or all(
                    known["rights"] != record["rights"] for known in page.rights
                ):
                    page.rights.append(fields)
            case "call":
                page.tools[record["tool"]] = page.tools.get(record["tool"], 0) + 1
            case "attempt":
                self._running[record["call_id"]] = fields
                page.commands.append(fields)
            case "exit":
                self._running.pop(record["call_id"], {})["exit_code"] = record["exit_code"]
            case "patch" | "restore":
                self._changed([(path, type) for path in record["paths"] or ()], record)
            case "file" if record["operation"] not in ("read", "stat", "list"):
                self._workspaces[record["call_id"]] = record["cwd"]
                self._changed([(path, record["operation"]) for path in record["paths"]], record)
                if not record["sandboxed"]:
                    page.unsandboxed.append(fields)
            case "changes":
                self._changed([(each["path"], each["kind"]) for each in record["changes"]], record)
            case "external" if record.get("sandboxed") is False:
                page.unsandboxed.append(fields)
            case "connecting":
                total = self._host(record)
                total["connections"] += 1
                total["unclosed"] += 1
            case "connect":
                self._connected(record)
            case "grant":
                page.grants.append(fields)
            case "denial":
                page.denials.append(fields)
            case "approval":
                page.approvals.append(fields)
            case "rule" if record["decision"] == "forbidden":
                forbidden = [m for m in record["matches"] if m["decision"] == "forbidden"]
                for found in forbidden:
                    target, reason = _command(found["command"]), f"forbidden by {found['origin']}"
                    page.denials.append({"operation": "run", "target": target, "reason": reason})
            case "notice":
                page.notices.append(record["text"])
            case "takeover":
                page.notices.append(f"a person took over process {record['process_id']}")
            case "spent":
                page.notices.append("it was stopped, as it had written its share of the log")

    def _changed(self, changes: list[tuple[str, str]], record: Record) -> None:
        folder = (
            record.get("into") or record.get("cwd") or self._workspaces.get(record["call_id"], "")
        )
        for path, kind in changes:
            kinds = self.page.files.setdefault(os.path.join(folder, path), [])
            if kind not in kinds:
                kinds.append(kind)
        self.page.files_unlisted += record.get("count", len(changes)) - len(changes)

    def _host(self, record: Record) -> Record:
        host = f"[{record['host']}]" if ":" in record["host"] else record["host"]
        counts = dict.fromkeys(("connections", "unclosed", "bytes_sent", "bytes_received"), 0)
        return self.page.hosts.setdefault(f"{host}:{record['port']}", {**counts, "credentials": []})

    def _connected(self, record: Record) -> None:
        total = self._host(record)
        if total["unclosed"]:
            total["unclosed"] -= 1
        else:  # The record of its start has been rotated out.
            total["connections"] += 1
        total["bytes_sent"] += record["bytes_sent"]
        total["bytes_received"] += record["bytes_received"]
        total["credentials"] = sorted({*total["credentials"], *record.get("credentials", ())})


def main(options: Namespace, records: Iterable[Record], wanted: Filter) -> None:
    """A session is shown whole if any of its records matches."""
    collectors: dict[str, _Collector] = {}
    chosen, lost = set(), 0
    for record in records:
        session = record.get("session")
        if wanted.matches(record):
            chosen.add(str(session))
        try:
            if record.get("type") == "lost":
                lost += record["records"]
            elif isinstance(session, str):
                if session not in collectors:
                    collectors[session] = _Collector(Page(session, record.get("time")))
                collectors[session].take(record)
        except (KeyError, TypeError):
            complain(f"skipped a {record.get('type')} record of {session}, as it is not whole")
    pages = [collector.page for session, collector in collectors.items() if session in chosen]
    if options.last is not None:
        pages = pages[max(len(pages) - options.last, 0) :]
    if options.json:
        print_json({"sessions": list(map(asdict, pages)), "lost": lost})
        return

    # One run of `doctor` opens dozens.
    doctors = [page for page in pages if page.purpose == "doctor"]
    if options.all or options.session:
        doctors = []
    for page in pages:
        if not doctors or page.purpose != "doctor":
            _print_page(page, whole=options.all)
    if doctors:
        unsandboxed = sum(len(page.unsandboxed) for page in doctors)
        print(
            f"{len(doctors)} sessions are marked as `corral doctor`'s own, with {unsandboxed} "
            "unsandboxed commands. --all shows them."
        )
    if lost:
        print(f"{lost} records are missing, as the log could not be written for a time.")


def _print_page(page: Page, *, whole: bool) -> None:
    purpose = f" ({page.purpose})" if page.purpose else ""
    print(printable(f"session {page.session}{purpose}, from {page.first} to {page.last}"))
    files = [f"{', '.join(kinds)} {quoted(path)}" for path, kinds in page.files.items()]
    if page.files_unlisted:
        files.append(f"{page.files_unlisted} more changes, which the log does not list")
    sections: dict[str, Iterable[str]] = {
        "settings": [*dict.fromkeys(line for each in page.settings for line in _settings(each))],
        "rights": _rights(page),
        "unsandboxed": map(_run, page.unsandboxed),
        "tools": [", ".join(f"{n} {tool}" for tool, n in page.tools.items())] if page.tools else [],
        "commands": map(_run, page.commands),
        "files": files,
        "hosts": (_host(*each) for each in page.hosts.items()),
        "denials": map(_denial, page.denials),
        "approvals": map(_approval, page.approvals),
        "notices": page.notices,
    }
    for heading, found in sections.items():
        lines = [f"{text} ({n} times)" if n > 1 else text for text, n in Counter(found).items()]
        # What it could do, and what it did with no sandbox, is never shortened.
        if not whole and heading not in ("settings", "rights", "unsandboxed"):
            more = [f"and {len(lines) - _LINES} more, which --all shows"] if lines[_LINES:] else []
            lines = [f"{t[:_WIDTH]}…" if t[_WIDTH:] else t for t in lines[:_LINES]] + more
        for number, line in enumerate(lines or ["none"]):
            print(f"  {'' if number else heading:13}{printable(line)}")
    print()


def _settings(record: Record) -> Iterator[str]:
    for workspace, profile in (record.get("environments") or {}).values():
        yield f"workspace {quoted(workspace)}, with the profile {profile}"
    yield f"approval {record.get('approval')}"
    if record.get("parent"):
        yield f"a child of session {record['parent']}"
    for key, name in _BESIDE.items():
        if record.get(key):
            yield f"{name}: {', '.join(record[key])}"


def _rights(page: Page) -> Iterator[str]:
    """The first in full, and of the others what differs from it."""
    first: dict[str, str] = {}
    for record in page.rights:
        found = dict(_flat(record))
        if not record.get("sandboxed"):
            yield f"#{record.get('rights')} no sandbox"
            continue
        keys = [key for key in first | found if found.get(key) != first.get(key)]
        yield from (f"#{record['rights']} {key} = {found.get(key, 'none')}" for key in keys)
        first = first or found
    if not page.rights:
        yield "not recorded"
    yield from (f"granted {_json(record.get('grant'))}" for record in page.grants)


def _flat(table: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value != [] and key not in ("time", "call_id", "rights", "sandboxed", "workspace"):
            yield prefix + key, _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _command(argv: Any) -> str:
    return " ".join(quoted(str(word)) for word in argv or ())


def _run(record: Record) -> str:
    if "kind" in record:
        return f"{record['kind']} {quoted(str(record.get('name')))}"
    if "paths" in record:
        return f"{record.get('operation', 'patch')} {_command(record['paths'])}"
    ending = f"exit {record['exit_code']}" if "exit_code" in record else "no exit"
    rights = f"#{record['rights']} " if "rights" in record else ""
    return f"{rights}{ending}: {_command(record.get('command'))}"


def _host(address: str, total: Record) -> str:
    used = f", with {', '.join(total['credentials'])}" if total["credentials"] else ""
    unclosed = f"; {total['unclosed']} not closed, with bytes unknown" if total["unclosed"] else ""
    return (
        f"{address}: {total['connections']} connections, {total['bytes_sent']} bytes sent, "
        f"{total['bytes_received']} received{used}{unclosed}"
    )


def _denial(record: Record) -> str:
    reason = f": {record['reason']}" if record.get("reason") else ""
    return f"{record.get('operation')} {record.get('target')}{reason}"


def _approval(record: Record) -> str:
    what = _command(record.get("command")) or record.get("reason")
    grant = f" with {_json(record['grant'])}" if record.get("grant") else ""
    return f"{record.get('decision')} by {record.get('by')} ({record.get('kind')}){grant}: {what}"
