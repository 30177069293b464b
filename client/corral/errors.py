"""The one exception that Corral raises."""


class CorralError(Exception):
    """`code` is for programs to test, and `message` for people to read."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
