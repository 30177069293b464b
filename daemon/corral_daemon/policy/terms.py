"""The authority that a step gives its calls."""

from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from corral_daemon.base.settings import Settings
from corral_daemon.policy import approval as policy
from corral_daemon.policy import rules
from corral_daemon.policy.requirements import Requirements


class Terms:
    def __init__(self, settings: Settings, requirements: Requirements) -> None:
        approval = "never" if settings.restricted else settings.approval
        self.policy = policy.name_of(approval)
        self.actions = policy.actions(approval)
        self.restricted = settings.restricted
        self.requirements = requirements
        self.reload_rules()

    def reload_rules(self) -> None:
        self.rules = rules.load(self.requirements.rules)


class HookDecision(NamedTuple):
    allow: bool
    reason: str = ""


class Caller(Protocol):
    """A call, as the orchestrator sees it."""

    @property
    def call_id(self) -> str: ...

    @property
    def terms(self) -> Terms: ...

    def standing_aside(self) -> AbstractAsyncContextManager[None]:
        """Lets other calls run while this one waits for a person."""

    async def consult_hooks(self, question: dict[str, Any]) -> HookDecision | None: ...
