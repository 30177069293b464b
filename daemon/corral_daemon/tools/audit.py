"""Puts each call, and its outcome, in the audit log."""

import time

from corral_daemon.audit.log import Audit
from corral_daemon.local.process.meter import UNUSED
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Outcome


class AuditListener:
    """Arguments and output stay out, as either may hold a secret. An attempt has its command."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    def started(self, invocation: Invocation) -> None:
        fields = {"tool": str(invocation.call.key)[:512], "source": invocation.source}
        self._audit.add("call", invocation.call_id, fields)

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        microseconds = int((time.monotonic() - invocation.began) * 1e6)  # `round` is far slower.
        fields = {"status": outcome.status, "seconds": microseconds / 1e6}
        if ran := outcome.details.get("exec"):
            for name in UNUSED:
                fields[name] = ran[name]
        self._audit.add("outcome", invocation.call_id, fields)
