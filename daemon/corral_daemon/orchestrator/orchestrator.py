"""Takes a command through rules, approval, an attempt, its denials and at most one retry."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible
from corral_daemon.executor.files import Files
from corral_daemon.executor.interface import Environment
from corral_daemon.executor.process import ExecPlan, Finished
from corral_daemon.orchestrator.approvals import Aborted, Approvals, Caller, Question, Rejected
from corral_daemon.orchestrator.grants import Grants
from corral_daemon.orchestrator.jobs import Job, JobTable
from corral_daemon.policy import rules
from corral_daemon.policy.approval import Action, SessionPolicy, Situation
from corral_daemon.policy.hosts import address_text
from corral_daemon.policy.profile import Grant, Profile, merge_grants, unconfined
from corral_daemon.policy.requirements import Forbidden
from corral_daemon.policy.secrets.values import secrets_in

_JUDGED_ON_THE_LOOP = 2048  # Characters. Reading a longer script would hold up other clients.
_REASONS = {
    Situation.ESCALATION: "The command would run with no sandbox.",
    Situation.GRANT: "The command would run in the sandbox, with this grant added.",
    Situation.COMMAND: "No rule allows this command.",
}


class Request(NamedTuple):
    plan: ExecPlan
    environment: Environment
    script: str | None = None  # What a model wrote. A program gives only argv.
    escalate: bool = False
    grant: Any = None
    justification: str | None = None
    prefix_rule: list[str] | None = None
    live: bool = False  # The caller needs a `Running`, however soon the command ends.


class RunResult(NamedTuple):
    job: Job  # The last attempt.
    note: str | None = None  # For the model: that this was a retry, or why there was none.
    retry_refused: bool = False


class Orchestrator:
    def __init__(self, jobs: JobTable, approvals: Approvals, grants: Grants, audit: Audit) -> None:
        self.jobs = jobs
        self.approvals = approvals
        self.grants = grants
        self.audit = audit

    @asynccontextmanager
    async def files(
        self, caller: Caller, environment: Environment, grant: Grant | None = None
    ) -> AsyncIterator[Files]:
        """The file tools' way into the sandbox. `grant` has been approved."""
        profile = await self.grants.profile(caller.policy, environment, grant)
        async with environment.executor.files(profile) as files:
            yield files

    async def start(self, caller: Caller, request: Request) -> Job:
        """One attempt, for a program that will see to the rest itself."""
        for variables in filter(None, (request.plan.env, request.plan.session_env)):
            self.audit.share.secrets.add(secrets_in(variables))
        request, profile = await self._authorize(caller, request)
        return await self._attempt(caller, request, profile, 1)

    async def run(
        self, caller: Caller, request: Request, wait: Callable[[Job], Awaitable[None]]
    ) -> RunResult:
        """`wait` gives a live attempt its time. If this raises, the caller ends its `job`."""
        request, profile = await self._authorize(caller, request)
        first = await self._attempt(caller, request, profile, 1)
        if not isinstance(first.process, Finished):
            await wait(first)
        if not first.denials:
            return RunResult(first)
        try:
            lacking = await self._ask_for_retry(caller, first)
        except Aborted:
            raise
        except Refusal as refusal:
            note = f"Not run again with more permissions: {visible(refusal.message)}"
            return RunResult(first, note, retry_refused=True)
        if lacking is None:
            return RunResult(first)

        await self.jobs.remove(first)  # With whatever it left in the background.
        grant = merge_grants([request.grant, lacking])
        profile = await self.grants.profile(caller.policy, request.environment, grant)
        second = await self._attempt(caller, request._replace(grant=grant), profile, 2)
        if not isinstance(second.process, Finished):
            await wait(second)
        note = f"The sandbox stopped a first run. This is a second, with {json.dumps(grant)}"
        return RunResult(second, note)

    async def approve_input(self, caller: Caller, job: Job, text: str) -> None:
        """One approval must not turn into an unsandboxed shell for whatever comes next."""
        key = ("input", job.id, job.plan.call_id)
        if not job.escalated or self.approvals.is_remembered(key):
            return
        if job.is_gone or job.running.stdin is None:
            return  # It would go nowhere.
        reason = "This input would go to a command that runs with no sandbox."
        question = _about(job, Situation.INPUT, reason)
        question.key, question.details = key, {"input": text}
        await self.approvals.obtain(caller, question)

    async def _authorize(self, caller: Caller, request: Request) -> tuple[Request, Profile]:
        """The request as it was approved, and the profile to run it under."""
        policy, environment = caller.policy, request.environment
        profile = await self.grants.profile(policy, environment)
        if request.escalate or request.grant is not None:
            try:
                request, profile = await self._widen(policy, request, profile)
            except Forbidden as forbidden:
                raise Rejected(forbidden.message) from None
        is_long = sum(map(len, request.plan.argv)) > _JUDGED_ON_THE_LOOP
        if is_long:
            judged = await trio.to_thread.run_sync(_judge, policy.rules, request)
        else:
            judged = _judge(policy.rules, request)
        if judged.dangerous and await environment.executor.checkpoints.covers(profile):
            judged = judged._replace(dangerous=False)
        question = self._question(caller, request, judged)
        if question:
            # A rule that asks would outrank what is saved.
            if question.key is not None and Situation.RULE not in question.situations:
                question.prefix = (
                    await trio.to_thread.run_sync(_prefix, request) if is_long else _prefix(request)
                )
            await self.approvals.obtain(caller, question)
            if not request.escalate:  # Other grants may have been remembered meanwhile.
                profile = await self.grants.profile(policy, environment, request.grant)
        return request, profile

    async def _widen(
        self, policy: SessionPolicy, request: Request, profile: Profile
    ) -> tuple[Request, Profile]:
        """The request comes back pinned, and without a wish that `profile` meets already."""
        environment = request.environment
        if request.escalate and profile.confined:
            # The person must see the folder that it will really run in.
            plan = request.plan._replace(cwd=await environment.executor.real_path(request.plan.cwd))
            return request._replace(plan=plan, grant=None), await _escalated(policy, environment)
        if request.grant is None:
            return request._replace(escalate=False), profile
        grant = await self.grants.pin(policy, environment, request.grant)
        wider = await self.grants.profile(policy, environment, grant)
        return request._replace(escalate=False, grant=None if wider == profile else grant), wider

    def _question(
        self, caller: Caller, request: Request, judged: rules.Judgement
    ) -> Question | None:
        """What must be approved first, if anything."""
        policy, plan, environment = caller.policy, request.plan, request.environment
        if judged.matches:
            fields = {"decision": judged.decision, "matches": judged.matches}
            self.audit.add("rule", caller.call_id, fields)
        if judged.decision == "forbidden":
            raise Rejected(judged.reason)

        situations = _situations(policy, judged, request)
        if not situations and not request.grant:
            return None
        if policy.approval == "never" and situations == [Situation.DANGEROUS]:
            raise Rejected(
                f"command rejected: {judged.reason}, which needs an approval that this session "
                "cannot ask for. Leave out the force flag."
            )

        where = (environment.name, environment.via, environment.profile.name, plan.cwd)
        key = (tuple(plan.argv), where, plan.tty, tuple(situations))
        # An old yes answers a question. It does not overrule a policy that has stopped asking.
        if self.approvals.is_remembered(key) and all(map(policy.asks_about, situations)):
            situations = []
        question = Question(situations, "", environment, plan.cwd, list(plan.argv))
        if situations:
            question.key = key
        if request.grant:
            situations.insert(0, Situation.GRANT)
        by_rule = f"{judged.reason.rstrip('.')}."
        question.reason = " ".join(dict.fromkeys(_REASONS.get(s, by_rule) for s in situations))
        question.grant, question.justification = request.grant, request.justification
        return question if situations else None

    async def _attempt(
        self, caller: Caller, request: Request, profile: Profile, number: int
    ) -> Job:
        plan = request.plan
        fields = {
            "attempt": number,
            "grant": request.grant,
            "command": plan.argv,
            "cwd": plan.cwd,
            "profile": profile.name,
            "rights": self.audit.rights(profile),
            "sandboxed": profile.confined,
        }
        if request.environment.via:
            fields["via"] = request.environment.via
        self.audit.commit("attempt", plan.call_id, fields)  # Nothing runs until it is on record.
        caller.job = job = await self.jobs.start(
            plan,
            request.environment,
            profile,
            partial(self._approve_host, caller),
            escalated=request.escalate,
            live=request.live,
        )
        return job

    async def _ask_for_retry(self, caller: Caller, failed: Job) -> Grant | None:
        """The approved grant that the command lacked. None if there is nothing to ask about."""
        policy = caller.policy
        # The user has had the question about any host, while its connection waited.
        denials = [d for d in failed.denials if d.grant and d.target.startswith("/")]
        if not (denials and failed.process.status.exit_code and policy.asks_about(Situation.RETRY)):
            return None
        wanted = merge_grants(denial.grant for denial in denials)
        grant = await self.grants.pin(policy, failed.environment, wanted)
        what = ", ".join(f"{denial.operation} {visible(denial.target)}" for denial in denials)
        reason = (
            f"The sandbox denied: {what}. The command has run once, and will run a second "
            "time from its start, in the sandbox, with this grant added."
        )
        question = _about(failed, Situation.RETRY, reason, grant)
        question.details = {"denials": [denial._asdict() for denial in denials]}
        await self.approvals.obtain(caller, question)
        return grant

    async def _approve_host(
        self, caller: Caller, job: Job, host: str, port: int, entry: str
    ) -> bool:
        policy, target = caller.policy, address_text(host, port)
        # A running command also gets what has been granted since it began.
        profile = await self.grants.profile(policy, job.environment)
        if any(rule.matches(host, port) for rule in profile.hosts):
            return True
        if not policy.asks_about(Situation.NETWORK):
            return False
        try:
            grant = await self.grants.pin(policy, job.environment, {"network": {"allow": [entry]}})
            reason = f"The command is waiting to connect to {target}."
            if entry != target:
                reason += f" The grant has all the hosts of {entry}."
            question = _about(job, Situation.NETWORK, reason, grant)
            await self.approvals.obtain(caller, question, in_call=False)
        except Aborted:
            self.jobs.kill_soon(job)
            return False
        except Refusal:
            return False
        return True


def _prefix(request: Request) -> list[str] | None:
    words = list(request.plan.argv) if request.script is None else request.script
    return rules.propose_prefix(words, request.prefix_rule)


def _judge(ruleset: rules.RuleSet, request: Request) -> rules.Judgement:
    if request.script is None:
        return ruleset.judge_argv(list(request.plan.argv))
    return ruleset.judge_script(request.script)


def _about(job: Job, situation: Situation, reason: str, grant: Grant | None = None) -> Question:
    return Question([situation], reason, job.environment, job.plan.cwd, list(job.plan.argv), grant)


async def _escalated(policy: SessionPolicy, environment: Environment) -> Profile:
    """No sandbox, but still the profile's limits, and the variables that it sets and drops."""
    profile = replace(
        unconfined(environment.cwd),
        dropped_variables=environment.profile.dropped_variables,
        set_variables=environment.profile.set_variables,
        limits=environment.profile.limits,
        checkpoints=environment.profile.checkpoints,
    )
    return await environment.executor.cap(profile, policy.requirements)


def _situations(
    policy: SessionPolicy, judged: rules.Judgement, request: Request
) -> list[Situation]:
    """Those that need a decision and that no rule has answered, the weightiest first."""
    situations = []
    if request.escalate and not (judged.unsandboxed and policy.asks_about(Situation.ESCALATION)):
        situations.append(Situation.ESCALATION)
    if judged.decision == "prompt":
        situations.append(Situation.RULE)
    if judged.dangerous and request.script is not None:
        situations.append(Situation.DANGEROUS)
    # An `allow` rule counts on the sandbox, for redirects and all that it cannot see.
    allowed = judged.decision == "allow" and request.environment.profile.confined
    unruled = not (situations or allowed or judged.unsandboxed)
    if unruled and policy.actions[Situation.COMMAND] is not Action.RUN:
        situations.append(Situation.COMMAND)
    return situations
