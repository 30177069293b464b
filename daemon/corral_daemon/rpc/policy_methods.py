"""The methods that widen a session's authority, and those that explain it."""

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Explanation
from corral_daemon.policy import rules
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Grant
from corral_daemon.policy.requirements import Requirements
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import (
    AddGrant,
    CheckRules,
    DiffPolicy,
    ExplainPolicy,
    InEnvironment,
    Learn,
)
from corral_daemon.session.configure import profile_source
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json


class PolicyMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "session.grant": Method(AddGrant, self._grant),
            "policy.show": Method(InEnvironment, self._show),
            "policy.explain": Method(ExplainPolicy, self._explain),
            "policy.diff": Method(DiffPolicy, self._diff),
            "policy.learn": Method(Learn, self._learn),
            "rules.check": Method(CheckRules, self._check_rules),
        }

    async def _grant(self, connection: Connection, params: AddGrant) -> Json:
        session = self._sessions.held_by(connection, params.session)
        if session.agent.parent:
            raise Refusal("inherited", "a child session cannot be granted more than its parent has")
        context, orchestrator = session.steps.context, session.orchestrator
        environment = context.environment(params.environment_id)
        grant = await orchestrator.grants.pin(context.policy, environment, params.grant)
        fields = {"grant": grant, "cwd": environment.cwd, "saved": params.save}
        orchestrator.audit.commit("grant", None, fields | environment.via_field)
        if params.save:
            await orchestrator.approvals.save(context.policy, environment, grant)
        orchestrator.grants.remember(environment, grant)
        return {}

    async def _show(self, connection: Connection, params: InEnvironment) -> Json:
        session = self._sessions.find(params.session)
        context = session.steps.context
        environment = context.environment(params.environment_id)
        profile = await session.orchestrator.grants.profile(context.policy, environment)
        source = profile_source(context.settings, environment.name)
        described = await environment.executor.describe(profile, source)
        warnings = [each._asdict() for each in await environment.executor.risks(profile)]
        for text in session.warnings().get("rule_warnings", ()):
            origin, _, why = text.partition(": ")
            warnings.append({"key": "rules", "value": origin, "why": why})
        return described | {"requirements": context.policy.requirements.paths, "warnings": warnings}

    async def _diff(self, connection: Connection, params: DiffPolicy) -> Json:
        executor = self._sessions.find(params.session).steps.context.outside.executor
        wider, narrower = await executor.compare(params.old, params.new)
        return {
            "wider": [each._asdict() for each in wider],
            "narrower": [each._asdict() for each in narrower],
        }

    async def _explain(self, connection: Connection, params: ExplainPolicy) -> Json:
        session = self._sessions.find(params.session)
        policy, grants = session.steps.context.policy, session.orchestrator.grants
        environment = session.steps.context.environment(params.environment_id)

        async def explain_with(grant: Grant | None) -> Explanation:
            profile = await grants.profile(policy, environment, grant)
            return await environment.executor.explain(profile, params.operation, params.target)

        found, refusal = await explain_with(None), None
        if found.grant:
            # Offer only what the session could be given, and what would really help.
            try:
                granted = await explain_with(await grants.pin(policy, environment, found.grant))
                if not granted.allowed:
                    refusal = f"it would still be denied: {granted.origin}"
            except Refusal as error:
                refusal = error.message
        return {
            "operation": params.operation,
            **found._asdict(),
            "grant": None if refusal else found.grant,
            "grant_refused": refusal,
        }

    async def _learn(self, connection: Connection, params: Learn) -> Json:
        session = self._sessions.find(params.session)
        policy = session.steps.context.policy
        environment = session.steps.context.environment(params.environment_id)
        profile = await session.orchestrator.grants.profile(policy, environment)
        denials = [
            Denial(d.operation, d.target, d.evidence, d.grant)
            for d in params.denials
            if d.operation not in ("git", "more")
        ]
        proposal = await environment.executor.propose(profile, denials, policy.requirements)

        def named(denials: list[Denial]) -> list[Json]:
            return [{"operation": each.operation, "target": each.target} for each in denials]

        return {
            "entries": [{**e._asdict(), "denials": named(d)} for e, d in proposal.entries.items()],
            "left_out": [{"reason": r, "denials": named(d)} for r, d in proposal.left_out.items()],
            "reads_everything": any(rule.path == "/" for rule in profile.read),
        }

    async def _check_rules(self, connection: Connection, params: CheckRules) -> Json:
        judged = await trio.to_thread.run_sync(_judge, params)
        return judged._asdict()


def _judge(params: CheckRules) -> rules.Judgement:
    if params.files is None:
        ruleset = rules.load(Requirements.load().rules)
    else:
        ruleset = rules.load_files(params.files)
    if params.argv:
        return ruleset.judge_argv(list(map(str, params.argv)))
    return ruleset.judge_script(str(params.script))
