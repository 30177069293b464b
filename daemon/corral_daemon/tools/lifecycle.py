"""Tells everyone who listens that a call has started, and how it finished."""

import logging
from typing import Protocol

from corral_daemon.base.peer import Peer
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Outcome

log = logging.getLogger(__name__)


class Listener(Protocol):
    """Each is called exactly once for a call, and must not block."""

    def started(self, invocation: Invocation) -> None: ...

    def finished(self, invocation: Invocation, outcome: Outcome) -> None: ...


class Lifecycle:
    def __init__(self, peer: Peer, listeners: list[Listener]) -> None:
        self._peer = peer
        self._listeners = listeners

    def started(self, invocation: Invocation) -> None:
        if not self._peer.quiet:
            call = invocation.call
            fields = {"name": call.key.name, "namespace": call.key.namespace}
            self._peer.emit(call.call_id, "call.start", fields)
        for listener in self._listeners:
            try:
                listener.started(invocation)
            except Exception:
                log.exception("a listener failed")

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        for listener in self._listeners:
            try:
                listener.finished(invocation, outcome)
            except Exception:
                log.exception("a listener failed")
        if not self._peer.quiet:
            self._peer.emit(invocation.call.call_id, "call.finish", {"status": outcome.status})
