"""Asks the hooks, then the user, and remembers what they said."""

import contextlib
import logging
from collections.abc import Hashable
from typing import Any

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.orchestrator.question import Question
from corral_daemon.policy import rules
from corral_daemon.policy.approval import Action
from corral_daemon.policy.grants import Grants
from corral_daemon.policy.terms import Caller

__all__ = ["Approvals", "Question", "rejected"]

log = logging.getLogger(__name__)

_APPROVALS = ("approved", "approved_for_session", "approved_always")


def rejected(message: str) -> Refusal:
    return Refusal("rejected", message)


class Approvals:
    def __init__(self, peer: Peer, audit: Audit, grants: Grants) -> None:
        self._peer = peer
        self._audit = audit
        self._grants = grants
        self._remembered: dict[Hashable, None] = {}
        self._waiting: dict[object, dict[str, Any]] = {}

    def waiting(self) -> list[dict[str, Any]]:
        """The requests that the client has yet to answer."""
        return list(self._waiting.values())

    def is_remembered(self, key: Hashable) -> bool:
        return key in self._remembered

    async def obtain(self, caller: Caller, question: Question, *, in_call: bool = True) -> None:
        """Returns only with a yes that is on record. `in_call`: this is the call's own task."""
        terms = caller.terms
        if any(terms.actions[situation] is Action.REFUSE for situation in question.situations):
            self._record(caller, question, "denied", "policy")
            raise rejected(
                f"approval policy is {terms.policy.title()}; reject command — {question.reason} "
                "That needs an approval, which this session cannot ask for."
            )
        try:
            async with caller.standing_aside() if in_call else contextlib.nullcontext():
                decision, by, message = await self._ask(caller, question)
            # A cancel that came just before the answer outranks it.
            await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._record(caller, question, "cancelled", "client")
            raise
        self._record(caller, question, decision, by)
        if decision == "abort":
            raise Refusal("aborted", "aborted by user")
        if decision not in _APPROVALS:
            raise rejected(message)
        if decision != "approved":
            self._remember(question)
        if decision == "approved_always":
            await self._save(caller, question)

    async def _ask(self, caller: Caller, question: Question) -> tuple[str, str, str]:
        """The decision, who made it, and what to tell the model if it is no."""
        if hook := await caller.consult_hooks(question.fields()):
            decision = "approved" if hook.allow else "denied"
            return decision, "hook", f"rejected by PermissionRequest hook: {hook.reason}"
        params = question.request()
        self._waiting[entry := object()] = {"call_id": caller.call_id, **params}
        try:
            answer = await self._peer.request(caller.call_id, "approval.request", params)
        except Refusal as refusal:
            return "denied", "client", f"rejected, as nobody could approve it: {refusal.message}"
        finally:
            del self._waiting[entry]
        decision = str(answer.get("decision") if isinstance(answer, dict) else answer)
        if decision not in (*_APPROVALS, "denied", "abort") or not isinstance(answer, dict):
            return "denied", "client", f"rejected, as the client's decision was {decision!r:.100}"
        why = answer.get("reason")
        return decision, "user", "rejected by user" + (f": {why}" if why else "")

    def _record(self, caller: Caller, question: Question, decision: str, by: str) -> None:
        write = self._audit.commit if decision in _APPROVALS else self._audit.add
        write("approval", caller.call_id, question.fields() | {"decision": decision, "by": by})

    def _remember(self, question: Question) -> None:
        if question.grant:
            self._grants.remember(question.environment, question.grant)
        if question.key is not None:
            self._remembered[question.key] = None
            if len(self._remembered) > limits.REMEMBERED_APPROVALS:
                del self._remembered[next(iter(self._remembered))]

    async def _save(self, caller: Caller, question: Question) -> None:
        environment = question.environment

        def save() -> None:
            if question.grant:
                rules.save_grant(environment.cwd, environment.profile.name, question.grant)
            if question.prefix:
                rules.save_prefix(question.prefix, unsandboxed=not question.sandboxed)

        try:
            await trio.to_thread.run_sync(save)  # It takes a lock, and evaluates the file.
            caller.terms.reload_rules()
        except (Refusal, OSError) as error:
            # The yes stands, and holds for this session.
            log.warning("an approval could not be saved: %s", error)
            self._peer.emit(caller.call_id, "approval.unsaved", {"error": str(error)})
