"""Why a connection is not made."""

from http import HTTPStatus


class Rejection(Exception):
    """The client reads the message, so it never holds a credential."""

    def __init__(self, status: HTTPStatus, message: str, error: int | None = None) -> None:
        """`error` is an errno, as SOCKS5 tells more causes apart than HTTP does."""
        super().__init__(message)
        self.error = error
        self.status = status
        self.message = message


def malformed(message: str) -> Rejection:
    return Rejection(HTTPStatus.BAD_REQUEST, message)


def unreachable(message: str, error: int | None = None) -> Rejection:
    return Rejection(HTTPStatus.BAD_GATEWAY, message, error)


def unidentified() -> Rejection:
    return Rejection(
        HTTPStatus.PROXY_AUTHENTICATION_REQUIRED,
        "the proxy needs the user name and password in this command's own HTTP_PROXY",
    )


class Withheld(Rejection):
    """A request has a credential's stand-in, and may not have its value."""

    def __init__(self, message: str) -> None:
        super().__init__(HTTPStatus.FORBIDDEN, message)
