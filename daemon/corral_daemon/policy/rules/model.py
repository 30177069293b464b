"""What rules say, and what they make of a command."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from corral_daemon.base.settings import Table
from corral_daemon.policy.hosts import HostRule

Decision = Literal["allow", "prompt", "forbidden"]
Pattern = tuple[str | tuple[str, ...], ...]


class PrefixRule(Table, frozen=True):
    """Matches a command that begins with `pattern`: tokens, or lists of alternatives."""

    pattern: Pattern
    decision: Decision = "allow"
    justification: str = ""
    origin: str = ""

    def __post_init__(self) -> None:
        if not self.pattern:
            raise ValueError("`pattern` is empty")
        if not all(self.choices()):
            raise ValueError("`pattern` has an empty list of alternatives")

    def choices(self) -> list[Sequence[str]]:
        """The words that fit at each position."""
        return [(item,) if isinstance(item, str) else item for item in self.pattern]


class GrantRule(Table, frozen=True):
    workspace: str
    profile: str
    grant: dict[str, Any]


@dataclass
class Declarations:
    """All that one file says."""

    prefixes: list[PrefixRule] = field(default_factory=list)
    unsandboxed: list[PrefixRule] = field(default_factory=list)
    executables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    hosts: list[tuple[HostRule, Decision]] = field(default_factory=list)
    grants: list[GrantRule] = field(default_factory=list)


class Judgement(NamedTuple):
    decision: Decision | None = None
    # Strictest first: {command, prefix, decision, justification, origin}.
    matches: Sequence[dict[str, Any]] = ()
    reason: str = ""
    dangerous: bool = False
    unsandboxed: bool = False
