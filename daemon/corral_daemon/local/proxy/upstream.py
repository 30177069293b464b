"""The host's own proxy, as the daemon's variables name it."""

import base64
import contextlib
import functools
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import h11
import trio

from corral_daemon.local.proxy import socks
from corral_daemon.local.proxy.errors import Rejection, unreachable
from corral_daemon.local.proxy.http1 import Headers, Http
from corral_daemon.policy.hosts import HostRule, address_text, normal_host

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True)
class Upstream:
    scheme: str
    host: str
    port: int
    user: bytes = field(repr=False)
    password: bytes = field(repr=False)

    @property
    def speaks_http(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def headers(self) -> Headers:
        secret = base64.b64encode(self.user + b":" + self.password)
        return [(b"Proxy-Authorization", b"Basic " + secret)] if self.user or self.password else []


def _variable(variables: Mapping[str, str], name: str) -> str:
    return variables.get(name, variables.get(name.upper(), "")).strip()


def _is_exempt(no_proxy: str, host: str, port: int) -> bool:
    for entry in re.split(r"[\s,]+", no_proxy):
        with contextlib.suppress(ValueError):
            if "/" in entry:
                if ip_address(host) in ip_network(entry, strict=False):
                    return True
                continue
            rule = HostRule.parse(entry.removeprefix("*.").removeprefix("."), "")
            if rule.spans(host, port) or rule._replace(host=f"*.{rule.host}").matches(host, port):
                return True
    return False


def choose(variables: Mapping[str, str], host: str, port: int, *, tunnel: bool) -> Upstream | None:
    names = ("https_proxy" if tunnel else "http_proxy", "all_proxy")
    name = next((name for name in names if _variable(variables, name)), None)
    if not name or _is_exempt(_variable(variables, "no_proxy"), host, port):
        return None
    text = _variable(variables, name)
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        user, password = (unquote_to_bytes(part or "") for part in (url.username, url.password))
        # An unescaped slash in a password would make the user's name pass for the host.
        if url.path.strip("/") or url.query or url.fragment:
            raise ValueError
        default = _PORTS[url.scheme]
        return Upstream(
            url.scheme, normal_host(url.hostname or ""), url.port or default, user, password
        )
    except (ValueError, KeyError):
        # Going round it would break the host's policy, and quoting it could show a password.
        raise unreachable(f"the daemon's {name} is not an http, https or socks5 URL") from None


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


async def secure(upstream: Upstream, stream: trio.SocketStream) -> trio.abc.Stream:
    if upstream.scheme != "https":
        return stream
    context = await trio.to_thread.run_sync(_tls_context)
    tls = trio.SSLStream(stream, context, server_hostname=upstream.host, https_compatible=True)
    await tls.do_handshake()
    return tls


async def open_tunnel(upstream: Upstream, stream: trio.abc.Stream, host: str, port: int) -> None:
    if upstream.speaks_http:
        await _connect(upstream, stream, address_text(host, port))
    else:
        await _socks(upstream, stream, host, port)


def refused(answer: object) -> Rejection:
    return unreachable(f"the host's upstream proxy refused ({answer})")


async def _connect(upstream: Upstream, stream: trio.abc.Stream, target: str) -> None:
    proxy = Http(stream, h11.CLIENT)
    headers = [(b"Host", target.encode()), *upstream.headers]
    await proxy.send(h11.Request(method="CONNECT", target=target, headers=headers))
    await proxy.send(h11.EndOfMessage())
    try:
        # A byte at a time: what follows the headers belongs to the tunnel.
        while not isinstance(response := await proxy.receive(1), h11.Response):
            continue
    except h11.RemoteProtocolError:
        raise refused("its answer is not HTTP") from None
    if not 200 <= response.status_code < 300:
        raise refused(f"status {response.status_code}")


async def _socks(upstream: Upstream, stream: trio.abc.Stream, host: str, port: int) -> None:
    fits = max(len(upstream.user), len(upstream.password)) < 256
    offer = socks.NO_PASSWORD + (socks.PASSWORD if upstream.user and fits else b"")
    await stream.send_all(socks.VERSION + socks.counted(offer))
    method = await socks.read(stream, socks.parse_choice())
    if method not in offer:
        raise refused("no way to authenticate")
    if method == socks.PASSWORD:
        await stream.send_all(
            b"\1" + socks.counted(upstream.user) + socks.counted(upstream.password)
        )
        if await socks.read(stream, socks.parse_choice()) != b"\0":
            raise refused("the user name or password")
    await stream.send_all(socks.message(socks.CONNECT, host, port))
    code = await socks.read(stream, socks.parse_reply())
    if code != socks.SUCCEEDED:
        raise refused(f"SOCKS5 reply {code}")
