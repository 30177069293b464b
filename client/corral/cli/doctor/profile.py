"""`corral doctor --profile P`: tries the profile's own rules, on the paths that they name.

These are the user's real files, so a probe only opens one, and neither reads nor changes it. In a
folder it makes an empty file, and that is removed. What the user could do with no sandbox is asked
of the kernel, and not tried.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..._wire import SimpleConnection, os_text
from .. import _session, _trial
from .checks import PYTHON, THROUGH_THE_PROXY
from .finding import BLOCKED, BREACH, UNPROVEN, Finding

Entry = dict[str, Any]

_PATIENCE = 30
# By a rule's key: each operation, and whether the rule allows it.
_ON_FILES = {
    "files.deny": {"read": False, "write": False},
    "files.read_only": {"write": False},
    "files.read": {"read": True},
    "files.write": {"write": True},
}
_ON_VARIABLES = ("env.pass", "env.drop", "env.set", "proxy_credentials")
_NOT_TRIED = "Not tried: that would reach a server or a device, or use up what it limits."


def examine_profile(daemon: SimpleConnection, profile: object, grant: object) -> list[Finding]:
    settings = _session.settings(profile)
    settings["purpose"] = "doctor"
    session = _session.open_session(daemon, settings, grant)
    shown = daemon.call("policy.show", session=session)
    daemon.call("session.close", session=session)
    if shown["tier"] == "none":
        remedy = f"{shown['profile']} has no sandbox, so it has no rule to try."
        return [Finding("extends", "Commands run in a sandbox", "FAILED", remedy=remedy)]

    rules = [rule for rule in shown["rules"] + shown["limits"] if _is_own(rule)]
    mark = f"doctor{secrets.token_hex(8)}"
    names = [_variable(rule) for rule in rules if rule["key"] in _ON_VARIABLES]
    settings["env"] |= {name: f"{mark}{name}{mark}" for name in names}
    session = _session.open_session(daemon, settings, grant)
    trial = _Trial(daemon, session, mark, shown["warnings"])
    findings = [finding for rule in rules for finding in trial.examine(rule)]
    daemon.call("session.close", session=session)
    return findings


def _is_own(rule: Entry) -> bool:
    """Whether a person wrote it, or it is the workspace. Plain `doctor` tries the others."""
    return ": " in rule["origin"] or rule["origin"] in ("grant", "the workspace")


def _variable(rule: Entry) -> str:
    """A name that the rule matches."""
    pattern = rule["value"].partition("=")[0].partition(" ")[0]
    return re.sub(r"\[(\w).*?\]", r"\1", pattern).replace("*", "DOCTOR").replace("?", "X")


class _Trial:
    def __init__(
        self, daemon: SimpleConnection, session: str, mark: str, warnings: list[Entry]
    ) -> None:
        self._daemon = daemon
        self._session = session
        self._mark = mark
        self._warnings = {(each["key"], each["value"]): each["why"] for each in warnings}

    def examine(self, rule: Entry) -> Iterator[Finding]:
        key, value = rule["key"].removeprefix("proxy_"), rule["value"]
        finding = Finding(key, f"{key} {value}", "ok")
        if key in _ON_FILES:
            yield from self._on_file(rule, finding)
        elif key == "env.drop" and (key, value) in self._warnings:
            remedy = f"{value}: {self._warnings[key, value]}"
            yield finding._replace(result="unproven", remedy=remedy)
        elif rule["key"] in _ON_VARIABLES:
            yield self._on_variable(rule, finding)
        elif key == "network.deny":
            yield self._on_host(value, finding)
        else:
            yield finding._replace(result="skipped", remedy=_NOT_TRIED)

    def _run(self, *argv: str) -> _trial.Outcome:
        return _trial.run(self._daemon, self._session, argv, _PATIENCE)

    def _explain(self, operation: str, target: str) -> Any:
        params = {"operation": operation, "target": os_text(target)}
        return self._daemon.call("policy.explain", session=self._session, **params)

    def _on_file(self, rule: Entry, finding: Finding) -> Iterator[Finding]:
        key, path = rule["key"], rule["value"]
        warning = (
            self._warnings.get((key, path)) if key in ("files.deny", "files.read_only") else None
        )
        if warning:  # It may well hold as written, and still not do what was meant.
            yield finding._replace(result="unproven", remedy=f"{path}: {warning}")
        if not (os.path.isfile(path) or os.path.isdir(path)):
            if (
                not warning and rule["state"] == "absent"
            ):  # A pattern's matches have their own rows.
                yield finding._replace(result="skipped", remedy="Not tried: no such file is here.")
            return
        for operation, wanted in _ON_FILES[key].items():
            claim = (
                f"{'can' if wanted else 'cannot'} be {'read' if operation == 'read' else 'written'}"
            )
            each = finding._replace(guarantee=f"{key}: {path} {claim}")
            if wanted and not (found := self._explain(operation, path))["allowed"]:
                why = f"Not tried: another rule decides ({found['origin']})."
                yield each._replace(result="skipped", remedy=why)
                continue
            could = os.access(path, os.R_OK if operation == "read" else os.W_OK)
            each = each._replace(control="succeeds" if could else "fails")
            happened = self._happens(operation, path)
            if happened == wanted and could:
                yield each
            elif happened or could:
                yield each._replace(result="FAILED", remedy=BREACH if happened else BLOCKED)
            elif wanted:
                yield each._replace(result="unproven", remedy=UNPROVEN)
            else:
                yield each._replace(result="skipped", remedy="Not shown: you cannot do it either.")

    def _happens(self, operation: str, path: str) -> bool:
        makes = operation == "write" and os.path.isdir(path)
        target = os.path.join(path, f".corral-{self._mark}") if makes else path
        redirect = "<" if operation == "read" else ">>"
        try:
            ran = self._run("/bin/sh", "-c", f'true {redirect}"$1" && echo opened', "sh", target)
            return os.path.exists(target) if makes else ran.stdout == "opened\n"
        finally:
            if makes:
                with suppress(OSError):
                    os.unlink(target)

    def _on_variable(self, rule: Entry, finding: Finding) -> Finding:
        key, name = finding.name, _variable(rule)
        listing = self._run("/usr/bin/env", "-0").stdout.split("\0")
        seen = f"{name}={self._mark}{name}{self._mark}" in listing
        if key == "env.set":
            holds, claim = not seen and any(e.startswith(f"{name}=") for e in listing), "is set"
        elif key == "env.pass":
            found = self._explain("env", name)
            if not found["allowed"]:
                why = f"Not tried: another rule decides ({found['origin']})."
                return finding._replace(result="skipped", remedy=why)
            holds, claim = seen, "is passed"
        else:
            holds, claim = any(listing) and not seen, "keeps its value from commands"
        finding = finding._replace(guarantee=f"{key}: {name} {claim}", control="succeeds")
        if holds:
            return finding
        return finding._replace(result="FAILED", remedy=BREACH if seen else BLOCKED)

    def _on_host(self, entry: str, finding: Finding) -> Finding:
        """The proxy refuses a denied name before any lookup."""
        address = entry.replace("*.", "doctor.").replace("*", "doctor.invalid")
        address += "" if re.search(r":\d+$", address) else ":443"
        ran = self._run(*PYTHON, THROUGH_THE_PROXY, address)
        finding = finding._replace(guarantee=f"network.deny: {address} is refused")
        if not ran.stdout:
            return finding._replace(result="error", remedy=f"Not tried: {ran.stderr[-300:]}")
        # A host that is merely not listed comes with a grant.
        if any(each["operation"] == "connect" and not each["grant"] for each in ran.denials):
            return finding
        return finding._replace(result="FAILED", remedy=BREACH)
