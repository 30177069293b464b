"""The far host's own requirements.

The near side applies its own, and knows nothing of these. Telling it would not be enough, as a
profile outlasts the link on which it was resolved. So each one is capped here before it is used.
"""

from dataclasses import replace
from typing import Any

import trio

from corral_daemon.base import config, limits
from corral_daemon.base.settings import Approval, Settings
from corral_daemon.base.text import OsText
from corral_daemon.executor.interface import Executor
from corral_daemon.executor.process import ExecPlan
from corral_daemon.policy.profile import Profile, Rule
from corral_daemon.policy.requirements import Forbidden, Requirements
from corral_daemon.policy.rules import RuleSet
from corral_daemon.policy.rules.declarations import Declarations
from corral_daemon.remote.forms import Form


async def _requirements() -> Requirements:
    """Both hosts have a file of one name, and a refusal must say whose it is."""
    files = (await config.in_thread(Requirements.load)).files
    return Requirements({f"{path} on the far host": file for path, file in files.items()})


async def check_settings(approval: Approval, *, one_shot: bool) -> None:
    requirements = await _requirements()
    capped = requirements.cap_settings(Settings(OsText("/"), approval=approval, one_shot=one_shot))
    if capped.one_shot and not one_shot:
        raise Forbidden("the far host's administrator allows only sessions with one_shot")


class Admission:
    """For one executor. As for a local session, the files are read when it is opened."""

    def __init__(self, executor: Executor, requirements: Requirements) -> None:
        self.executor = executor
        self._requirements = requirements
        rules = requirements.rules
        self._rules = RuleSet([Declarations(prefixes=rules)]) if rules else None
        self._capped: dict[Profile, Profile] = {}

    @classmethod
    async def of(cls, executor: Executor) -> "Admission":
        return cls(executor, await _requirements())

    async def admit(self, form: Form, arguments: dict[str, Any]) -> None:
        """Refuses the call, or narrows its arguments in place."""
        for name, value in arguments.items():
            if isinstance(value, Requirements):
                arguments[name] = Requirements(value.files | self._requirements.files)
            elif isinstance(value, ExecPlan):
                await self._judge(value)
            # A profile that is only made into another is capped when that one is used.
            elif isinstance(value, Profile) and form.result is not Profile:
                arguments[name] = await self.profile(value)

    async def profile(self, asked: Profile) -> Profile:
        capped = self._capped.get(asked)
        if capped is None:
            capped = await self.executor.cap(asked, self._requirements)
            # It may come from an earlier link, whose process had another scratch folder.
            unnamed = set(self.executor.path_context.own) - {rule.path for rule in capped.own}
            if capped.confined and unnamed:
                own = (Rule(path, "Corral's own files") for path in sorted(unnamed))
                capped = replace(capped, own=(*capped.own, *own))
            if len(self._capped) > limits.VIEWS:
                self._capped.clear()
            self._capped[asked] = capped
        return capped

    async def _judge(self, plan: ExecPlan) -> None:
        if self._rules is None:
            return
        judged = await trio.to_thread.run_sync(self._rules.judge_argv, list(plan.argv))
        if judged.decision == "forbidden":
            raise Forbidden(f"on the far host, {judged.reason}")
        if judged.decision == "prompt":
            only = "only a session on that host can ask for that"
            raise Forbidden(f"on the far host, {judged.reason.rstrip('.')}, and {only}")
