"""Errors that are the caller's to read. Any other exception is a fault in Corral."""


class Refusal(Exception):
    """Becomes an RPC error, or a result for the model when a tool raises it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
