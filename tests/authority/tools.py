"""Small helpers for the authority tests."""

from sandbox.tools import put

ESCALATED = {"sandbox_permissions": "require_escalated"}


def writing(*paths):
    return {"files": {"write": list(map(str, paths))}}


def adding(grant):
    return {"sandbox_permissions": "with_additional_permissions", "additional_permissions": grant}


def answer(session, decision, **fields):
    """Answers every approval so from now on, and returns the list that collects the requests."""
    asked = []

    def handle(request):
        asked.append(request)
        return {"decision": decision, **fields}

    session.client.handlers["approval.request"] = handle
    return asked


def put_rules(daemon, text):
    return put(daemon.config / "rules/test.rules", text)
