"""An approval request as an elicitation form, and the form's answer as a decision."""

from typing import Any

from mcp import types

from ..results import ApprovalRequest, Decision

Answer = tuple[Decision, str]

CANNOT_ASK: Answer = (
    "denied",
    "this MCP client cannot show a question. The user can allow it with the flags of `corral mcp`",
)
NOBODY_TO_ASK: Answer = "denied", "no tool call was open to ask the user through"
DISMISSED: Answer = "denied", "the question was dismissed, or nobody was there to answer it"
UNREADABLE: Answer = "denied", "the MCP client gave no valid answer"

# Not `abort`, which ends a response's other calls: those are the client's to end.
_TITLES: dict[Decision, str] = {
    "approved": "Allow once",
    "approved_for_session": "Allow for this session",
    "approved_always": "Always allow",
    "denied": "Deny",
}


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    """A client that names no mode has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def schema_of(request: ApprovalRequest) -> dict[str, Any]:
    """It has no default, so a client that accepts forms unseen approves nothing."""
    offered = _offered(request)
    choice = {"title": "Decision", "enum": offered, "enumNames": [_TITLES[d] for d in offered]}
    return {
        "type": "object",
        "properties": {"decision": {"type": "string", **choice}},
        "required": ["decision"],
    }


def answer_of(request: ApprovalRequest, result: object) -> Answer:
    if not isinstance(result, types.ElicitResult):
        return UNREADABLE
    if result.action == "cancel":
        return DISMISSED
    if result.action != "accept":
        return "denied", ""
    chosen = (result.content or {}).get("decision")
    return next(((d, "") for d in _offered(request) if d == chosen), UNREADABLE)


def _offered(request: ApprovalRequest) -> list[Decision]:
    return [decision for decision in request.decisions if decision in _TITLES]
