"""All that decides a session's calls, besides its profiles."""

from corral_daemon.base.settings import Settings
from corral_daemon.policy import approval, rules
from corral_daemon.policy.requirements import Requirements


class SessionPolicy:
    def __init__(self, settings: Settings, requirements: Requirements) -> None:
        chosen = "never" if settings.restricted else settings.approval
        self.approval = approval.name_of(chosen)
        self.actions = approval.actions(chosen)
        self.restricted = settings.restricted
        self.requirements = requirements
        self.reload_rules()

    def asks_about(self, situation: approval.Situation) -> bool:
        return self.actions[situation] is approval.Action.ASK

    def reload_rules(self) -> None:
        self.rules = rules.load(self.requirements.rules)
