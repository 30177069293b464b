"""What each approval policy does in each situation."""

from collections.abc import Sequence
from enum import Enum, StrEnum

from corral_daemon.base import config
from corral_daemon.base.settings import Approval, Settings
from corral_daemon.policy import rules
from corral_daemon.policy.requirements import Requirements, approval_name


class Situation(StrEnum):
    COMMAND = "command"  # That no rule allows.
    PATCH = "patch"  # Within the writable paths.
    DANGEROUS = "dangerous"
    RULE = "rule"  # A `prompt` rule matches.
    ESCALATION = "escalation"  # To run with no sandbox.
    GRANT = "grant"  # To run, or patch, with more than the profile allows.
    RETRY = "retry"  # The sandbox denied something. Refusing returns the output.
    NETWORK = "network"  # A connection to an unlisted host is waiting.
    INPUT = "input"  # To a process that runs with no sandbox by approval.
    TOOL = "tool"  # An MCP tool whose approval mode asks.


class Action(Enum):
    RUN = "run"
    ASK = "ask"
    REFUSE = "refuse"


RUN, ASK, REFUSE = Action

_POLICIES = ("never", "on-request", "on-failure", "untrusted", "granular")
# In the last column, a name is the switch that chooses between asking and refusing.
# fmt: off
_TABLE: dict[Situation, tuple[Action | str, ...]] = {
    #                      never   on-request on-failure untrusted granular
    Situation.COMMAND:    (RUN,    RUN,       RUN,       ASK,      RUN),
    Situation.PATCH:      (RUN,    RUN,       RUN,       ASK,      RUN),
    Situation.DANGEROUS:  (REFUSE, ASK,       ASK,       ASK,      ASK),
    Situation.RULE:       (REFUSE, ASK,       ASK,       ASK,      "rules"),
    Situation.ESCALATION: (REFUSE, ASK,       ASK,       ASK,      "sandbox_approval"),
    Situation.GRANT:      (REFUSE, ASK,       ASK,       ASK,      "sandbox_approval"),
    Situation.RETRY:      (REFUSE, REFUSE,    ASK,       ASK,      "sandbox_approval"),
    Situation.NETWORK:    (REFUSE, ASK,       ASK,       ASK,      "sandbox_approval"),
    Situation.INPUT:      (REFUSE, ASK,       ASK,       ASK,      "sandbox_approval"),
    Situation.TOOL:       (REFUSE, ASK,       ASK,       ASK,      "mcp_elicitations"),
}
# fmt: on


def actions(approval: Approval) -> dict[Situation, Action]:
    column = _POLICIES.index(approval_name(approval))

    def decide(cell: Action | str) -> Action:
        if isinstance(cell, Action):
            return cell
        assert not isinstance(approval, str)
        return ASK if getattr(approval.granular, cell) else REFUSE

    return {situation: decide(row[column]) for situation, row in _TABLE.items()}


class SessionPolicy:
    """All that decides a session's calls, besides its profiles."""

    def __init__(
        self,
        settings: Settings,
        requirements: Requirements,
        ruleset: rules.RuleSet,
        unread: Sequence[str] = (),
    ) -> None:
        chosen = "never" if settings.restricted else settings.approval
        self.approval = approval_name(chosen)
        self.actions = actions(chosen)
        self.restricted = settings.restricted
        self.requirements = requirements
        self.rules = ruleset
        self.unread = unread  # Warnings about the rules folder.

    def asks_about(self, situation: Situation) -> bool:
        return self.actions[situation] is Action.ASK

    async def reload_rules(self) -> None:
        self.rules = await config.in_thread(rules.load, self.requirements.rules)
