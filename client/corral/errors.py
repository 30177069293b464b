"""The exceptions that Corral raises."""

TYPE_CHECKING = False  # Every start of the `corral` command imports this, and `typing` is slow.
if TYPE_CHECKING:
    from typing import Any

    from .results import Denial


class CorralError(Exception):
    """`code` is for programs to test, and `message` for people to read."""

    def __init__(self, code: str, message: str, details: "dict[str, Any] | None" = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details = details or {}  # The error's other fields.

    def __str__(self) -> str:
        return self.message


class FileDenied(PermissionError):
    """The sandbox, or whoever was asked, refused a file call."""

    denials: "list[Denial]"
