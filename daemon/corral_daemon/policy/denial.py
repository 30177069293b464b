"""What a sandbox refused to a command."""

from typing import Any, NamedTuple


class Denial(NamedTuple):
    operation: str
    target: str
    evidence: str
    grant: dict[str, Any] | None  # None where nothing can allow it.
