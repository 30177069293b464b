"""What a sandbox refused to a command."""

from typing import Any, Literal, NamedTuple

Operation = Literal["read", "write", "connect"]

MAX_DENIALS = 8  # That are offered as the cause of one failure.


class Denial(NamedTuple):
    operation: str
    target: str
    evidence: str
    grant: dict[str, Any] | None  # None where nothing can allow it.


# Evidence is mostly the command's own message. What begins like this is Corral's, and is shown.
REASON = "in the sandbox, "


def because(reason: str) -> str:
    """Evidence for a denial whose cause the command's message does not show."""
    return REASON + reason
