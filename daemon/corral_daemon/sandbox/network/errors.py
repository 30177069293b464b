"""Why a connection is not made."""

from http import HTTPStatus


class Rejection(Exception):
    """The client reads the message, so it never holds a credential."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


def malformed(message: str) -> Rejection:
    return Rejection(HTTPStatus.BAD_REQUEST, message)


def unreachable(message: str) -> Rejection:
    return Rejection(HTTPStatus.BAD_GATEWAY, message)


def unidentified() -> Rejection:
    return Rejection(
        HTTPStatus.PROXY_AUTHENTICATION_REQUIRED,
        "the proxy needs the user name and password in this command's own HTTP_PROXY",
    )
