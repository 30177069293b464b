"""What a person is asked to approve, and how it is shown."""

import json
import shlex
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from corral_daemon.base.visible import all_visible, visible
from corral_daemon.local.process.environment import Environment
from corral_daemon.policy.approval import Situation
from corral_daemon.policy.grants import Grant


@dataclass
class Question:
    situations: list[Situation]  # The first is the weightiest.
    reason: str
    environment: Environment
    cwd: str
    command: list[str] | None = None
    grant: Grant | None = None
    justification: str | None = None
    prefix: list[str] | None = None  # What `approved_always` saves, besides the grant.
    key: Hashable = None  # What `approved_for_session` remembers, besides the grant.
    details: dict[str, Any] = field(default_factory=dict)  # For the client and not the log.

    @property
    def sandboxed(self) -> bool:
        leaves = Situation.ESCALATION in self.situations or Situation.INPUT in self.situations
        return self.environment.profile.confined and not leaves

    def fields(self) -> dict[str, Any]:
        return {
            "kind": self.situations[0],
            "reason": self.reason,
            "command": self.command,
            "cwd": self.cwd,
            "sandboxed": self.sandboxed,
            "grant": self.grant,
            "justification": self.justification,
            "prefix_rule": self.prefix,
        }

    def request(self) -> dict[str, Any]:
        """The params of `approval.request`."""
        # Those that would remember nothing are not offered.
        decisions = {
            "approved": True,
            "approved_for_session": self.grant or self.key is not None,
            "approved_always": self.grant or self.prefix,
            "denied": True,
            "abort": True,
        }
        return {
            **all_visible(self.fields() | self.details),
            "summary": self.summary(),
            "decisions": [decision for decision, offered in decisions.items() if offered],
        }

    def summary(self) -> str:
        """All of it, ready to print."""
        where = "in the sandbox" if self.sandboxed else "with no sandbox"
        lines = {
            "Command": _quoted(self.command or []),
            "Folder": visible(self.cwd),
            "Grant": self.grant and json.dumps(self.grant),
            "Input": visible(self.details.get("input", "")),
            "Files": ", ".join(map(visible, self.details.get("paths", ()))),
            "Always would allow": self.prefix and f"{_quoted(self.prefix)} ..., {where}",
            "The model says": visible(self.justification or ""),
        }
        shown = [f"{name}: {text}" for name, text in lines.items() if text]
        return "\n".join([visible(self.reason), *shown])


def _quoted(words: list[str]) -> str:
    return " ".join(shlex.quote(word) if word.isprintable() else visible(word) for word in words)
