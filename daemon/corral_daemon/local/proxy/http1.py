"""What the proxy makes of HTTP/1 messages, which h11 parses.

The proxy judges a request by its URL, but the server acts on the bytes that it gets. So a request
that the two could read differently is refused, and the one that goes on is built anew.
"""

import base64
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy.errors import Rejection, malformed
from corral_daemon.local.proxy.relay import CHUNK_BYTES, Meter
from corral_daemon.policy.hosts import address_text, aliases, normal_host

Headers = list[tuple[bytes, bytes]]

_AUTHORITY = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:\[\]]+))(?::([0-9]{0,5}))?")
_URL = re.compile(r"(?i)http://(?:[^/?#\\@]*@)?([^/?#]*)([^#]*)(?:#.*)?")
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"upgrade"),
    *(b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"),
}
_FRAMING = {b"content-length", b"transfer-encoding"}


class Target(NamedTuple):
    host: str
    port: int
    path: str | None  # None for a tunnel. Empty for OPTIONS about the server as a whole.


def _authority(text: str, default_port: int) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise malformed(f"{text!r:.300} is not a host and a port")
    port = int(match[3] or default_port)
    if not 0 < port < 65_536:
        raise malformed(f"{text!r:.300} needs a port from 1 to 65535")
    try:
        return normal_host(match[1] or match[2]), port
    except ValueError:
        raise malformed(f"{text!r:.300} is not a host name or an address") from None


def _check_framing(request: h11.Request) -> None:
    headers = dict(request.headers)
    # Servers disagree on where such a body ends, so it could hide a second request.
    if headers.keys() >= _FRAMING:
        raise malformed("a request cannot have both Content-Length and Transfer-Encoding")
    if b"transfer-encoding" in headers and request.http_version < b"1.1":
        raise malformed("HTTP/1.0 has no Transfer-Encoding")


def target_of(request: h11.Request) -> Target:
    _check_framing(request)
    headers, text = dict(request.headers), request.target.decode("latin-1")
    if request.method == b"CONNECT":
        if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)):
            raise malformed("CONNECT cannot have a body")
        return Target(*_authority(text, 0), None)
    url = _URL.fullmatch(text)
    if not url:
        raise malformed("the proxy takes a whole http:// URL, and CONNECT for anything else")
    host, port = _authority(url[1], 80)
    # One address may serve many sites, and it is this header that picks among them.
    if b"host" in headers and _authority(headers[b"host"].decode("latin-1"), port) != (host, port):
        raise malformed(f"the Host header does not name {address_text(host, port)}")
    as_it_is = url[2].startswith("/") or (request.method == b"OPTIONS" and not url[2])
    return Target(host, port, url[2] if as_it_is else f"/{url[2]}")


def host_in_tunnel(request: h11.Request, host: str, port: int) -> str:
    """What a request inside a tunnel to `host` calls it. One for any other site is refused."""
    _check_framing(request)
    if request.method.upper() == b"CONNECT" or not request.target.startswith((b"/", b"*")):
        raise malformed("a request inside a tunnel must name a path, and no other server")
    named, named_port = _authority(dict(request.headers).get(b"host", b"").decode("latin-1"), port)
    if named not in aliases(host) or named_port != port:
        raise malformed(f"the Host header does not name {address_text(host, port)}")
    return named


def token_of(request: h11.Request) -> bytes:
    scheme, _, value = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except ValueError:
        return b""


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    named = {
        word.strip().lower()
        for name, value in message.headers
        if name == b"connection"
        for word in value.split(b",")
    }
    dropped = _HOP_BY_HOP | (named - _FRAMING) | {b"host"}
    return [(n, value) for n, value in message.headers.raw_items() if n.lower() not in dropped]


def _upgrade(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """Only to a WebSocket: after an upgrade to HTTP/2, requests could name other sites."""
    wanted = dict(message.headers).get(b"upgrade", b"").lower() == b"websocket"
    return [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")] if wanted else []


def _one_hop_less(headers: Headers) -> Headers:
    def lowered(name: bytes, value: bytes) -> bytes:
        if name.lower() != b"max-forwards" or not re.fullmatch(rb"[0-9]{1,9}", value):
            return value
        if not int(value):
            raise Rejection(HTTPStatus.NOT_IMPLEMENTED, "Max-Forwards ends it at the proxy")
        return b"%d" % (int(value) - 1)

    return [(name, lowered(name, value)) for name, value in headers]


def onward_request(request: h11.Request, target: Target, upstream: Headers | None) -> h11.Request:
    """`upstream` has the headers for the next proxy, if it goes to one."""
    if upstream and request.method.upper() == b"TRACE":
        raise Rejection(HTTPStatus.NOT_IMPLEMENTED, "TRACE is not sent to the upstream proxy")
    authority = address_text(target.host, None if target.port == 80 else target.port)
    headers = [(b"Host", authority.encode()), *_end_to_end(request)]
    headers += _upgrade(request) or [(b"Connection", b"close")]
    if request.method in (b"OPTIONS", b"TRACE"):
        headers = _one_hop_less(headers)
    url = target.path or "*"
    if upstream is not None:  # A proxy takes the whole URL.
        url = f"http://{authority}{target.path}"
    return h11.Request(
        method=request.method, target=url.encode("latin-1"), headers=headers + (upstream or [])
    )


def tunnelled_request(request: h11.Request) -> h11.Request:
    headers = [(b"Host", dict(request.headers)[b"host"]), *_end_to_end(request), *_upgrade(request)]
    return h11.Request(method=request.method, target=request.target, headers=headers)


def onward_response(
    response: h11.Response | h11.InformationalResponse,
    hide: Callable[[bytes], bytes],
    *,
    same_length: bool = True,
    last: bool = False,
) -> h11.Response | h11.InformationalResponse:
    """`hide` takes credentials out of a text."""
    headers = [
        (hide(name), hide(value))
        for name, value in _end_to_end(response)
        if same_length or name.lower() != b"content-length"
    ]
    if response.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
        headers += _upgrade(response)
    elif last:
        headers.append((b"Connection", b"close"))
    reason = hide(response.reason)
    return type(response)(status_code=response.status_code, reason=reason, headers=headers)


def refusal(rejection: Rejection, *, body: bool = True) -> bytes:
    """The cause is in the status line too, as clients show no more of a refused CONNECT."""
    text = f"Corral: {rejection.message}".encode("unicode_escape")
    lines = [
        b"HTTP/1.1 %d %b" % (rejection.status, text),
        b"Content-Type: text/plain",
        b"Content-Length: %d" % (len(text) + 1),
        b"Connection: close",
    ]
    if rejection.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        lines.append(b'Proxy-Authenticate: Basic realm="Corral"')
    return b"\r\n".join([*lines, b"", text + b"\n" if body else b""])


class Http:
    """One end of an HTTP/1 connection."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        role: type[h11.CLIENT | h11.SERVER],
        received: Meter | None = None,
    ) -> None:
        self.stream = stream
        self._received = received or Meter()
        self.state = h11.Connection(role, max_incomplete_event_size=limits.PROXY_HEADER_BYTES)

    async def _fill(self, most: int) -> int:
        data = bytes(await self.stream.receive_some(most))
        self._received.bytes += len(data)
        self.state.receive_data(data)
        return len(data)

    async def receive(self, most: int = CHUNK_BYTES) -> object:
        """`most` bytes are read at a time."""
        await trio.lowlevel.checkpoint()  # One read can hold thousands of tiny chunks.
        while (event := self.state.next_event()) is h11.NEED_DATA:
            await self._fill(most)
        return event

    async def receive_request(self) -> h11.Request | None:
        """None if the client has no more."""
        room = limits.PROXY_HEADER_BYTES - len(self.state.trailing_data[0])
        while (event := self.state.next_event()) is h11.NEED_DATA:
            if room <= 0:
                message = f"the headers exceed {limits.PROXY_HEADER_BYTES >> 10} KiB"
                raise Rejection(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            room -= await self._fill(room)
        return event if isinstance(event, h11.Request) else None

    async def has_more(self) -> bool:
        """Waits until the peer sends something more, or closes."""
        if not any(self.state.trailing_data):
            await self._fill(1)
        return bool(self.state.trailing_data[0])

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await self.stream.send_all(data)


class Https(Http):
    """One whose server has shown a valid certificate for the name that was dialled."""
