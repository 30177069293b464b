"""Asks the hooks, then the user, and remembers what they said."""

import contextlib
import json
import logging
import shlex
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.portable import is_large
from corral_daemon.base.text import all_visible, visible
from corral_daemon.executor.interface import Environment
from corral_daemon.orchestrator.grants import Grants
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.policy import rules
from corral_daemon.policy.approval import Action, SessionPolicy, Situation
from corral_daemon.policy.profile import Grant

log = logging.getLogger(__name__)

_QUOTED_ON_THE_LOOP = 16_384  # Characters.
_APPROVALS = ("approved", "approved_for_session", "approved_always")


class Rejected(Refusal):
    """A rule, a hook or a person said no."""

    def __init__(self, message: str) -> None:
        super().__init__("rejected", message)


class CannotAsk(Rejected):
    """It needs an approval, and the session's policy does not ask for one."""


class Aborted(Refusal):
    """The user wants the whole call to stop."""

    def __init__(self) -> None:
        super().__init__("aborted", "aborted by user")


class HookDecision(NamedTuple):
    allow: bool
    reason: str = ""


class Caller(Protocol):
    """A call, as the orchestrator sees it."""

    call_id: str
    job: Job | None  # Its latest attempt, which a teardown must end.

    @property
    def policy(self) -> SessionPolicy: ...

    def standing_aside(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Lets other calls run while this one waits for a person."""

    async def consult_hooks(self, question: dict[str, Any]) -> HookDecision | None: ...


@dataclass
class Question:
    """What a person is asked to approve, and how it is shown."""

    situations: list[Situation]  # The first is the weightiest.
    reason: str
    environment: Environment
    cwd: str
    command: list[str] | None = None
    grant: Grant | None = None
    justification: str | None = None
    prefix: list[str] | None = None  # What `approved_always` saves, besides the grant.
    key: Hashable = None  # What `approved_for_session` remembers, besides the grant.
    lasting: bool = True  # If not, any yes counts only for this call.
    details: dict[str, Any] = field(default_factory=dict)  # For the client and not the log.

    @property
    def sandboxed(self) -> bool:
        leaves = Situation.ESCALATION in self.situations or Situation.INPUT in self.situations
        return self.environment.profile.confined and not leaves

    @property
    def is_long(self) -> bool:
        """Whether quoting it would hold up the daemon's loop."""
        texts = [*(self.command or ()), self.details.get("input", "")]
        return is_large(self.details) or sum(map(len, texts)) > _QUOTED_ON_THE_LOOP

    def fields(self) -> dict[str, Any]:
        return {
            "kind": self.situations[0],
            "reason": self.reason,
            "command": self.command,
            "cwd": self.cwd,
            "sandboxed": self.sandboxed,
            "grant": self.grant,
            "justification": self.justification,
            "prefix_rule": self.prefix,
            **self.environment.via_field,
        }

    def request(self) -> dict[str, Any]:
        """The params of `approval.request`."""
        # Those that would remember nothing are not offered.
        decisions = {
            "approved": True,
            "approved_for_session": self.lasting and (self.grant or self.key is not None),
            "approved_always": self.lasting and (self.grant or self.prefix),
            "denied": True,
            "abort": True,
        }
        return {
            **all_visible(self.fields() | self.details),
            "summary": self.summary(),
            "decisions": [decision for decision, offered in decisions.items() if offered],
        }

    def summary(self) -> str:
        """All of it, ready to print."""
        where = "in the sandbox" if self.sandboxed else "with no sandbox"
        lines = {
            "Command": _quoted(self.command or []),
            "Via": _quoted(list(self.environment.via)),
            "Folder": visible(self.cwd),
            "Grant": json.dumps(self.grant) if self.grant else "",
            "Input": visible(self.details.get("input", "")),
            "Files": ", ".join(map(visible, self.details.get("paths", ()))),
            "Always would allow": f"{_quoted(self.prefix)} ..., {where}" if self.prefix else "",
            "The model says": visible(self.justification or ""),
        }
        shown = [f"{name}: {text}" for name, text in lines.items() if text]
        return "\n".join([visible(self.reason), *shown])


def _quoted(words: list[str]) -> str:
    return " ".join(shlex.quote(word) if word.isprintable() else visible(word) for word in words)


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
        policy = caller.policy
        if any(policy.actions[situation] is Action.REFUSE for situation in question.situations):
            self._record(caller, question, "denied", "policy")
            raise CannotAsk(
                f"approval policy is {policy.approval.title()}; reject command — {question.reason} "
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
        if decision in _APPROVALS and not question.lasting:
            decision = "approved"
        self._record(caller, question, decision, by)
        if decision == "abort":
            raise Aborted()
        if decision not in _APPROVALS:
            raise Rejected(message)
        if decision != "approved":
            self._remember(question)
        if decision == "approved_always":
            await self._save(caller, question)

    async def _ask(self, caller: Caller, question: Question) -> tuple[str, str, str]:
        """The decision, who made it, and what to tell the model if it is no."""
        hook = await caller.consult_hooks(question.fields())
        if hook:
            decision = "approved" if hook.allow else "denied"
            return decision, "hook", f"rejected by PermissionRequest hook: {hook.reason}"
        slow = question.is_long
        params = await trio.to_thread.run_sync(question.request) if slow else question.request()
        entry = object()
        self._waiting[entry] = {"call_id": caller.call_id, **params}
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

    async def save(
        self,
        policy: SessionPolicy,
        environment: Environment,
        grant: Grant | None,
        prefix: list[str] | None = None,
        *,
        unsandboxed: bool = False,
    ) -> None:
        """In the saved rules, for later sessions too."""

        def save() -> None:
            if grant:
                workspace = environment.host + environment.cwd
                rules.save_grant(workspace, environment.profile.name, grant)
            if prefix:
                rules.save_prefix(prefix, unsandboxed=unsandboxed)

        await trio.to_thread.run_sync(save)  # It takes a lock, and evaluates the file.
        await policy.reload_rules()

    async def _save(self, caller: Caller, question: Question) -> None:
        what = question.environment, question.grant, question.prefix
        try:
            await self.save(caller.policy, *what, unsandboxed=not question.sandboxed)
        except (Refusal, OSError) as error:
            # The yes stands, and holds for this session.
            log.warning("an approval could not be saved: %s", error)
            self._peer.emit(caller.call_id, "approval.unsaved", {"error": str(error)})
