"""The one way from "run this" to a process: rules, approval, an attempt, and at most one retry."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from corral_daemon.audit.log import Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.base.visible import visible
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import Environment
from corral_daemon.local.process.process import Process
from corral_daemon.local.process.table import ProcessTable
from corral_daemon.local.proxy import Network
from corral_daemon.local.sandbox.files import Files, open_files
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.orchestrator.approvals import Approvals, Question, rejected
from corral_daemon.orchestrator.attempt import Attempt
from corral_daemon.policy import rules
from corral_daemon.policy.approval import Action, Situation
from corral_daemon.policy.built_in import unconfined
from corral_daemon.policy.grants import Grant, Grants
from corral_daemon.policy.hosts import address_text
from corral_daemon.policy.profile import Profile, merge_grants
from corral_daemon.policy.terms import Caller, Terms

_REASONS = {
    Situation.ESCALATION: "The command would run with no sandbox.",
    Situation.GRANT: "The command would run in the sandbox, with this grant added.",
    Situation.COMMAND: "No rule allows this command.",
}


@dataclass(slots=True)
class Request:
    command: Command  # The orchestrator fills in its profile and variables.
    environment: Environment
    variables: Callable[[Profile], bytes]
    script: str | None = None  # What a model wrote. A program gives only argv.
    escalate: bool = False
    grant: Any = None
    justification: str | None = None
    prefix_rule: list[str] | None = None


class Orchestrator:
    def __init__(
        self,
        processes: ProcessTable,
        sandbox: Sandbox,
        network: Network,
        approvals: Approvals,
        grants: Grants,
        audit: Audit,
    ) -> None:
        self._processes = processes
        self._sandbox = sandbox
        self._network = network
        self.approvals = approvals
        self.grants = grants
        self.audit = audit

    def files(
        self, caller: Caller, environment: Environment, grant: Grant | None = None
    ) -> AbstractAsyncContextManager[Files]:
        """The file tools' way into the cell. `grant` has been approved."""
        return open_files(
            self._sandbox, self._profile(caller, environment, grant), environment.umask
        )

    async def start(self, caller: Caller, request: Request) -> Process:
        terms, environment = caller.terms, request.environment
        profile = self.grants.profile(terms, environment)
        request.escalate &= profile.confined
        try:
            if request.escalate:
                request.grant, profile = None, _escalated(terms, environment)
                # The person must see the folder that it will really run in.
                request.command.cwd = os.path.realpath(request.command.cwd)
            elif request.grant is not None:
                grant = self.grants.check(terms, environment, request.grant)
                wider = self.grants.widened(terms, environment, grant)
                request.grant, profile = (None, profile) if wider == profile else (grant, wider)
        except Refusal as refusal:
            raise rejected(refusal.message) if refusal.code == "forbidden" else refusal from None
        if question := self._question(caller, request):
            await self.approvals.obtain(caller, question)
            if not request.escalate:  # Other grants may have been remembered meanwhile.
                profile = self._profile(caller, environment, request.grant)
        return await self._attempt(caller, request, profile, 1)

    async def may_retry(self, caller: Caller, request: Request, failed: Process) -> bool:
        """Ask whether a command that the sandbox stopped may run again, with what it lacked.

        False if there is nothing to ask. If the answer is no, this raises.
        """
        terms, environment = caller.terms, request.environment
        # The user has had the question about any host, while its connection waited.
        denials = [d for d in failed.command.denials if d.grant and d.target.startswith("/")]
        if not (failed.exit_code and denials) or terms.actions[Situation.RETRY] is not Action.ASK:
            return False
        grant = self.grants.check(terms, environment, merge_grants(d.grant for d in denials))
        what = ", ".join(f"{denial.operation} {visible(denial.target)}" for denial in denials)
        question = Question(
            [Situation.RETRY],
            f"The sandbox denied: {what}. The command has run once, and will run a second "
            "time from its start, in the sandbox, with this grant added.",
            environment,
            request.command.cwd,
            request.command.argv,
            grant,
            details={"denials": [denial._asdict() for denial in denials]},
        )
        await self.approvals.obtain(caller, question)
        request.grant = merge_grants([request.grant, grant])
        return True

    async def retry(self, caller: Caller, request: Request) -> Process:
        profile = self._profile(caller, request.environment, request.grant)
        request.command = replace(request.command, denials=[])
        return await self._attempt(caller, request, profile, 2)

    async def approve_input(self, caller: Caller, process: Process, text: str) -> None:
        """One approval must not turn into an unsandboxed shell for whatever comes next."""
        command = process.command
        if process.gone.is_set() or process.stdin is None:
            return  # It would go nowhere.
        if (environment := command.escalated_from) and not self.approvals.is_remembered(
            key := ("input", process.id, command.call_id)
        ):
            reason = "This input would go to a command that runs with no sandbox."
            question = Question([Situation.INPUT], reason, environment, command.cwd, command.argv)
            question.key, question.details = key, {"input": text}
            await self.approvals.obtain(caller, question)

    def _profile(self, caller: Caller, environment: Environment, grant: Grant | None) -> Profile:
        if grant:
            return self.grants.widened(caller.terms, environment, grant)
        return self.grants.profile(caller.terms, environment)

    def _question(self, caller: Caller, request: Request) -> Question | None:
        """What must be approved first, if anything."""
        terms, command, script = caller.terms, request.command, request.script
        if script is None:
            judged = terms.rules.judge_argv(command.argv)
        else:
            judged = terms.rules.judge_script(script)
        if judged.matches:
            fields = {"decision": judged.decision, "matches": judged.matches}
            self.audit.add("rule", caller.call_id, fields)
        if judged.decision == "forbidden":
            raise rejected(judged.reason)

        environment = request.environment
        situations = _situations(terms, judged, request)
        if not situations and not request.grant:
            return None
        if terms.policy == "never" and situations == [Situation.DANGEROUS]:
            raise rejected(
                f"command rejected: {judged.reason}, which needs an approval that this session "
                "cannot ask for. Leave out the force flag."
            )

        place = (environment.name, environment.profile.name, command.cwd)
        key = (tuple(command.argv), place, command.tty, tuple(situations))
        # An old yes answers a question. It does not overrule a policy that has stopped asking.
        if self.approvals.is_remembered(key) and all(
            terms.actions[situation] is Action.ASK for situation in situations
        ):
            situations = []
        question = Question(situations, "", environment, command.cwd, command.argv)
        if situations:
            question.key = key
            if Situation.RULE not in situations:  # The rule would outrank what is saved.
                words = command.argv if script is None else script
                question.prefix = rules.propose_prefix(words, request.prefix_rule)
        if request.grant:
            situations.insert(0, Situation.GRANT)
        question.reason = " ".join(
            dict.fromkeys(_REASONS.get(s) or f"{judged.reason.rstrip('.')}." for s in situations)
        )
        question.grant, question.justification = request.grant, request.justification
        return question if situations else None

    async def _attempt(
        self, caller: Caller, request: Request, profile: Profile, number: int
    ) -> Process:
        command = request.command
        command.profile, command.variables = profile, request.variables(profile)
        command.escalated_from = request.environment if request.escalate else None
        approve_host = partial(self._approve_host, caller, request)
        fields = {"attempt": number, "grant": request.grant}
        attempt = Attempt(command, self.audit)
        return await attempt.start(self._processes, self._network, approve_host, fields)

    async def _approve_host(self, caller: Caller, request: Request, host: str, port: int) -> bool:
        terms, environment, target = caller.terms, request.environment, address_text(host, port)
        # A running command also gets what has been granted since it began.
        if any(rule.matches(host, port) for rule in self.grants.profile(terms, environment).hosts):
            return True
        if terms.actions[Situation.NETWORK] is not Action.ASK:
            return False
        try:
            grant = self.grants.check(terms, environment, {"network": {"allow": [target]}})
            reason = f"The command is waiting to connect to {target}."
            command = request.command
            question = Question(
                [Situation.NETWORK], reason, environment, command.cwd, command.argv, grant
            )
            await self.approvals.obtain(caller, question, in_call=False)
        except Refusal as refusal:
            if refusal.code == "aborted":
                self._processes.kill_soon(request.command)
            return False
        return True


def _escalated(terms: Terms, environment: Environment) -> Profile:
    """No sandbox, but still the profile's limits, and the variables that it sets and drops."""
    profile = replace(
        unconfined(environment.cwd),
        dropped_variables=environment.profile.dropped_variables,
        set_variables=environment.profile.set_variables,
        limits=environment.profile.limits,
    )
    return terms.requirements.cap_profile(profile, environment.place)


def _situations(terms: Terms, judged: rules.Judgement, request: Request) -> list[Situation]:
    """Those that no rule has answered, the weightiest first."""
    situations = []
    if request.escalate and not (
        judged.unsandboxed and terms.actions[Situation.ESCALATION] is Action.ASK
    ):
        situations.append(Situation.ESCALATION)
    if judged.decision == "prompt":
        situations.append(Situation.RULE)
    if judged.dangerous and request.script is not None:
        situations.append(Situation.DANGEROUS)
    # An `allow` rule counts on the sandbox, for redirects and all that it cannot see.
    allowed = judged.decision == "allow" and request.environment.profile.confined
    unruled = not (situations or allowed or judged.unsandboxed)
    if unruled and terms.actions[Situation.COMMAND] is not Action.RUN:
        situations.append(Situation.COMMAND)
    return situations
