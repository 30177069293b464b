"""What each approval policy does in each situation."""

from enum import Enum, StrEnum

from corral_daemon.base.settings import Approval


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
}
# fmt: on


def name_of(approval: Approval) -> str:
    return approval if isinstance(approval, str) else "granular"


def actions(approval: Approval) -> dict[Situation, Action]:
    column = _POLICIES.index(name_of(approval))

    def decide(cell: Action | str) -> Action:
        if isinstance(cell, Action):
            return cell
        assert not isinstance(approval, str)
        return ASK if getattr(approval.granular, cell) else REFUSE

    return {situation: decide(row[column]) for situation, row in _TABLE.items()}
