"""The methods that widen a session's authority, and those that explain it."""

import os
from functools import partial
from typing import Annotated, Any

import trio
from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import OsText
from corral_daemon.base.settings import Table
from corral_daemon.local.process.environment import Environment
from corral_daemon.local.sandbox import describe
from corral_daemon.local.sandbox.explain import Explanation, explain_host, explain_path
from corral_daemon.local.sandbox.survey import Survey, survey
from corral_daemon.local.sandbox.verdict import Operation, Verdict
from corral_daemon.policy import learn, rules
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.grants import widen
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.place import absolute
from corral_daemon.policy.profile import Profile, ProfileTable
from corral_daemon.policy.profile_files import layers
from corral_daemon.policy.requirements import Requirements
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import InSession, Params
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.context import Context
from corral_daemon.tools.spec import Json
from corral_native.watch import Watch

_PATH_MAX = 4096


class InEnvironment(InSession, kw_only=True):
    environment_id: str | None = None


class AddGrant(InEnvironment):
    grant: dict[str, Any]


class Explain(InEnvironment):
    operation: Operation
    target: OsText


class Traced(Table, frozen=True):
    operation: str
    target: OsText
    evidence: OsText = OsText()
    grant: dict[str, Any] | None = None


class Learn(InEnvironment):
    denials: Annotated[list[Traced], Meta(max_length=2 * limits.TRACED_DENIALS)]


class CheckRules(Params):
    argv: Annotated[list[OsText], Meta(min_length=1)] | None = None
    script: OsText | None = None
    files: list[OsText] | None = None

    def __post_init__(self) -> None:
        if (self.argv is None) == (self.script is None):
            raise ValueError("give either `argv` or `script`")
        if not all(map(os.path.isabs, self.files or ())):
            raise ValueError("`files` must be absolute paths")


class PolicyMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "session.grant": Method(AddGrant, self._grant),
            "policy.show": Method(InEnvironment, self._show),
            "policy.explain": Method(Explain, self._explain),
            "policy.learn": Method(Learn, self._learn),
            "rules.check": Method(CheckRules, self._check_rules),
        }

    async def _grant(self, connection: Connection, params: AddGrant) -> Json:
        session = self._sessions.held_by(connection, params.session)
        if session.agent.parent:
            raise Refusal("inherited", "a child session cannot be granted more than its parent has")
        context, orchestrator = session.steps.context, session.orchestrator
        environment = context.environment(params.environment_id)
        grant = orchestrator.grants.check(context.terms, environment, params.grant)
        orchestrator.audit.commit("grant", None, {"grant": grant, "cwd": environment.cwd})
        orchestrator.grants.remember(environment, grant)
        return {}

    async def _show(self, connection: Connection, params: InEnvironment) -> Json:
        session, host = self._sessions.find(params.session), self._sessions.shared.host
        context = session.steps.context
        environment = context.environment(params.environment_id)
        profile = session.orchestrator.grants.profile(context.terms, environment)
        return {
            **host.describe(profile),
            "base": profile.base,
            "workspace": profile.workspace,
            "cache": profile.cache,
            "requirements": list(filter(os.path.exists, context.terms.requirements.files)),
            "rules": describe.rules(profile, _survey(profile), _tables(context, environment)),
            "limits": describe.limits(profile, host),
            "cgroup": host.cgroups and host.cgroups.describe(),
            "syscalls": describe.system_calls(host, profile) if profile.confined else None,
        }

    async def _explain(self, connection: Connection, params: Explain) -> Json:
        session = self._sessions.find(params.session)
        context, grants = session.steps.context, session.orchestrator.grants
        environment = context.environment(params.environment_id)
        found = self._ask(grants.profile(context.terms, environment), environment, params)
        grant, refusal = found.grant, None
        if grant:
            # Offer only what the session could be given, and what would really help.
            try:
                wider = grants.widened(
                    context.terms, environment, grants.check(context.terms, environment, grant)
                )
                if not (then := self._ask(wider, environment, params).verdict).allowed:
                    refusal = f"it would still be denied: {then.rule}"
            except Refusal as error:
                refusal = error.message
        return {
            "operation": params.operation,
            "target": found.target,
            "allowed": found.verdict.allowed,
            "private": found.private,
            "rule": found.verdict.path,
            "origin": found.verdict.rule,
            "grant": None if refusal else grant,
            "grant_refused": refusal,
        }

    def _ask(self, profile: Profile, environment: Environment, params: Explain) -> Explanation:
        target = params.target
        if not 0 < len(target) < _PATH_MAX:
            raise Refusal("invalid_params", f"the target must have 1 to {_PATH_MAX - 1} characters")
        unconfined = Verdict(True, f"{profile.base} has no sandbox")
        if params.operation == "connect" and not target.startswith(("/", "./", "../", "~/")):
            wanted = _host_and_port(target)
            if not profile.confined:
                return Explanation(str(wanted), unconfined)
            return explain_host(profile, wanted)
        path = absolute(target, environment.cwd, environment.place.home)
        if not profile.confined:
            return Explanation(os.path.realpath(path), unconfined)
        return explain_path(_survey(profile), self._sessions.shared.host, params.operation, path)

    async def _learn(self, connection: Connection, params: Learn) -> Json:
        session = self._sessions.find(params.session)
        context = session.steps.context
        environment = context.environment(params.environment_id)
        profile = session.orchestrator.grants.profile(context.terms, environment)
        denials = (
            Denial(d.operation, d.target, d.evidence, d.grant)
            for d in params.denials
            if d.operation not in ("git", "more")
        )
        check = partial(widen, profile, terms=context.terms, environment=environment)
        propose = partial(learn.propose, denials, profile, environment.place, check)
        proposal = await trio.to_thread.run_sync(propose)

        def named(denials: list[Denial]) -> list[Json]:
            return [{"operation": each.operation, "target": each.target} for each in denials]

        return {
            "entries": [{**e._asdict(), "denials": named(d)} for e, d in proposal.entries.items()],
            "left_out": [{"reason": r, "denials": named(d)} for r, d in proposal.left_out.items()],
            "reads_everything": any(rule.path == "/" for rule in profile.read),
        }

    async def _check_rules(self, connection: Connection, params: CheckRules) -> Json:
        if params.files is None:
            ruleset = rules.load(Requirements.load().rules)
        else:
            ruleset = rules.load_files(params.files)
        if params.argv:
            return ruleset.judge_argv(list(map(str, params.argv)))._asdict()
        return ruleset.judge_script(str(params.script))._asdict()


def _host_and_port(target: str) -> HostRule:
    try:
        wanted = HostRule.parse(target, "")
        if wanted.port is None or "*" in wanted.host:
            raise ValueError(f"{target!r}: give one host:port, or a socket's path such as ./name")
    except ValueError as error:
        raise Refusal("invalid_params", str(error)) from None
    return wanted


def _survey(profile: Profile) -> Survey:
    if not profile.confined:
        return Survey()
    watch = Watch()
    try:
        return survey(profile, None, watch)
    finally:
        watch.close()


def _tables(context: Context, environment: Environment) -> dict[str, ProfileTable]:
    own = (e.profile for e in context.settings.environments or () if e.id == environment.name)
    try:
        return layers(next(own, None) or context.settings.profile)[1]
    except Refusal:
        return {}  # A file has changed since the session read it.
