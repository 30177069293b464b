"""SOCKS5 (RFC 1928) with a user name and password (RFC 1929).

A parser is a generator, and does no I/O. It yields how many bytes it needs next, and is sent
exactly those, so nothing past the message is ever read.
"""

import errno
from collections.abc import Generator
from http import HTTPStatus
from ipaddress import ip_address
from typing import TypeVar

import trio

from corral_daemon.local.proxy.errors import Rejection, malformed
from corral_daemon.policy.hosts import is_literal, normal_host

T = TypeVar("T")
Parser = Generator[int, bytes, T]

VERSION = b"\5"
NO_PASSWORD, PASSWORD, NO_METHOD = b"\0", b"\2", b"\xff"
ACCEPTED, REJECTED = b"\1\0", b"\1\1"
CONNECT = 1
SUCCEEDED = 0

_IPV4, _NAME, _IPV6 = b"\1", b"\3", b"\4"
_REPLIES = {
    HTTPStatus.FORBIDDEN: 2,
    HTTPStatus.BAD_GATEWAY: 4,
    HTTPStatus.GATEWAY_TIMEOUT: 6,
    HTTPStatus.NOT_IMPLEMENTED: 7,
}
_REPLIES_BY_ERROR = {errno.ENETUNREACH: 3, errno.ECONNREFUSED: 5, errno.EAFNOSUPPORT: 8}


async def _read_exactly(stream: trio.abc.Stream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = await stream.receive_some(count - len(data))
        if not more:
            raise trio.BrokenResourceError("it closed the connection")
        data += more
    return data


async def read(stream: trio.abc.Stream, parser: Parser[T]) -> T:
    """Runs a parser on what arrives."""
    try:
        count = next(parser)
        while True:
            count = parser.send(await _read_exactly(stream, count))
    except StopIteration as done:
        result: T = done.value
        return result


def _expect(wanted: bytes) -> Parser[None]:
    if (yield len(wanted)) != wanted:
        raise malformed("that is not SOCKS5")


def _counted() -> Parser[bytes]:
    (count,) = yield 1
    return (yield count)


def parse_greeting() -> Parser[bytes]:
    """The methods on offer."""
    yield from _expect(VERSION)
    return (yield from _counted())


def parse_password() -> Parser[bytes]:
    yield from _expect(b"\1")
    yield from _counted()
    return (yield from _counted())


def _parse_message() -> Parser[tuple[int, str, int]]:
    yield from _expect(VERSION)
    code, _ = yield 2
    kind = yield 1
    if kind == _NAME:
        host = (yield from _counted()).decode(errors="replace")
    elif kind in (_IPV4, _IPV6):
        host = str(ip_address((yield 4 if kind == _IPV4 else 16)))
    else:
        problem = "an unknown kind of SOCKS5 address"
        raise Rejection(HTTPStatus.BAD_REQUEST, problem, errno.EAFNOSUPPORT)
    return code, host, int.from_bytes((yield 2))


def parse_request() -> Parser[tuple[str, int]]:
    command, host, port = yield from _parse_message()
    if command != CONNECT:
        raise Rejection(HTTPStatus.NOT_IMPLEMENTED, "only CONNECT is supported")
    if not port:
        raise malformed("a port is 1 to 65535")
    try:
        return normal_host(host), port
    except ValueError as error:
        raise malformed(str(error)) from None


def parse_reply() -> Parser[int]:
    return (yield from _parse_message())[0]


def parse_choice() -> Parser[bytes]:
    """A server's answer to a greeting, or to a password."""
    return (yield 2)[1:]


def counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data


def message(code: int, host: str = "0.0.0.0", port: int = 0) -> bytes:
    """A request, or a reply."""
    if is_literal(host) and host != "localhost":
        address = (_IPV6 if ":" in host else _IPV4) + ip_address(host).packed
    else:
        address = _NAME + counted(host.encode())
    return VERSION + bytes([code, 0]) + address + port.to_bytes(2)


def refusal(rejection: Rejection) -> bytes:
    return message(_REPLIES_BY_ERROR.get(rejection.error or 0) or _REPLIES.get(rejection.status, 1))
