"""Tells the audit log, the client and any listeners that a call has started, and how it ended."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from corral_daemon.audit import known
from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.peer import Peer
from corral_daemon.executor.process import NO_USAGE
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.secrets.values import secrets_in
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json, Key, Outcome, Source

log = logging.getLogger(__name__)


def record_session(
    audit: Audit, context: Context, profiles: list[Profile], parent: str | None
) -> None:
    """`profiles` are those of its environments, with their grants."""
    environments = context.environments
    outside = context.outside.path_context.variables
    of_servers = known.of_servers(context.config.mcp_servers, outside)
    audit.share.secrets.add(known.of_daemon() | of_servers | secrets_in(outside))
    for environment, profile in zip(environments.values(), profiles, strict=True):
        variables = environment.path_context.variables
        # A credential is a secret whatever its name looks like.
        found = {variables.get(c.env, "").strip(): c.env for c in profile.proxy_credentials}
        found |= secrets_in(dict(profile.set_variables))
        if variables != outside:
            found |= secrets_in(variables)
        audit.share.secrets.add(found)
    servers = {
        name: _profile_name(entry.get("profile"))
        for name, entry in context.config.mcp_servers.items()
        if isinstance(entry, dict) and entry.get("enabled") is not False
    }
    fields: Json = {
        "approval": context.policy.approval,
        "environments": {id: [each.cwd, each.profile.name] for id, each in environments.items()},
        "rights": dict(zip(environments, map(audit.rights, profiles), strict=True)),
        "parent": parent,
        "purpose": context.settings.purpose,
        # What the user has set up to run beside the commands, mostly outside any sandbox.
        "hooks": sorted(event for event, hooks in context.hooks.items() if hooks),
        "mcp_servers": servers,
        "extensions": list(context.config.extensions),
    }
    if any(each.via for each in environments.values()):
        fields["via"] = {id: each.via for id, each in environments.items() if each.via}
    audit.describe_session(fields)


def _profile_name(source: object) -> object:
    """A table goes by what it extends, as it may hold the values of variables."""
    return source.get("extends", "workspace") if isinstance(source, dict) else source


class Listener(Protocol):
    """Neither may block. One that joins during a call hears only of its end."""

    def started(self, invocation: Invocation) -> None: ...

    def finished(self, invocation: Invocation, outcome: Outcome) -> None: ...


class Lifecycle:
    """Only the audit log hears of a program's call, which is to no tool.

    Arguments and output stay out of the log, as either may hold a secret.
    """

    def __init__(self, peer: Peer, listeners: list[Listener], audit: Audit | None = None) -> None:
        self._peer = peer
        self._listeners = listeners
        self._audit = audit

    def add(self, listener: Listener) -> None:
        if listener not in self._listeners:
            self._listeners.append(listener)

    def started(self, invocation: Invocation) -> None:
        key = invocation.call.key
        if self._audit:
            self._audit.add(
                "call", invocation.call_id, {"tool": str(key)[:512], "source": invocation.source}
            )
        if invocation.source is Source.PROGRAM:
            return
        if not self._peer.quiet:
            fields = {"name": key.name, "namespace": key.namespace}
            self._peer.emit(invocation.call_id, "call.start", fields)
        for listener in self._listeners:
            try:
                listener.started(invocation)
            except Exception:
                log.exception("a listener failed")

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        if self._audit:
            microseconds = int((time.monotonic() - invocation.began) * 1e6)  # `round` is slower.
            fields = {"status": outcome.status, "seconds": microseconds / 1e6}
            if "exec" in outcome.details:
                for name in NO_USAGE:
                    fields[name] = outcome.details["exec"][name]
            self._audit.add("outcome", invocation.call_id, fields)
        if invocation.source is Source.PROGRAM:
            return
        for listener in self._listeners:
            try:
                listener.finished(invocation, outcome)
            except Exception:
                log.exception("a listener failed")
        if not self._peer.quiet:
            self._peer.emit(invocation.call_id, "call.finish", {"status": outcome.status})


@dataclass(slots=True)
class _Tally:
    seconds: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)


class Stats:
    """A listener that counts and times each tool's calls, for `corral status`."""

    _OTHER = Key(None, "(other)")

    def __init__(self) -> None:
        self._tools: dict[Key, _Tally] = {}

    def started(self, invocation: Invocation) -> None:
        pass

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        key = invocation.call.key
        if invocation.tool is None or (key not in self._tools and len(self._tools) >= limits.TOOLS):
            key = self._OTHER
        tally = self._tools.get(key)
        if tally is None:
            tally = self._tools[key] = _Tally()
        tally.seconds += time.monotonic() - invocation.began
        tally.outcomes[outcome.status] += 1

    def report(self) -> Json:
        return {
            str(key): {"calls": t.outcomes.total(), "seconds": t.seconds, "outcomes": t.outcomes}
            for key, t in self._tools.items()
        }
