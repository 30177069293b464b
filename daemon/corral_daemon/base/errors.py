"""Errors that are the caller's to read. Any other exception is a fault in Corral."""

import errno
import os
from typing import Any

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)


class Refusal(Exception):
    """Becomes an RPC error, or a result for the model when a tool raises it."""

    def __init__(self, code: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details or {}  # More fields of the RPC error.


def shortage(error: BaseException) -> Refusal | None:
    """The refusal that `error` amounts to, if it only says that the host is out of something.

    That can be met anywhere, even in an import, which gives the cause only as text.
    """
    if isinstance(error, BaseExceptionGroup):
        refusals = [shortage(each) for each in error.exceptions]
        return refusals[0] if all(refusals) else None
    for number in _SHORTAGES:
        cause = os.strerror(number)
        if (isinstance(error, OSError) and error.errno == number) or (
            isinstance(error, ImportError) and cause in str(error)
        ):
            return Refusal("exhausted", f"the daemon is out of resources: {cause}")
    return None
