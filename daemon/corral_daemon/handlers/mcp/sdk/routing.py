"""HTTP clients that use the daemon's proxy variables as curl does, but never for loopback.

The library would read those variables itself. But it sends loopback through the proxy too, and one
variable that it cannot use fails every client, even one that would never need that proxy.
"""

import functools
import ssl
import urllib.request
from ipaddress import ip_address

import httpx2
import trio

from corral_daemon.base.errors import Refusal


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _proxy_for(url: httpx2.URL) -> str | None:
    proxies = urllib.request.getproxies()
    if _is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy and proxy.replace("socks://", "socks5://", 1)


class Router(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._transports: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = _proxy_for(request.url)
        if proxy not in self._transports:
            context = await trio.to_thread.run_sync(_tls_context)  # Loading certificates is slow.
            try:
                transport = httpx2.AsyncHTTPTransport(verify=context, proxy=proxy)
            except (ValueError, httpx2.InvalidURL):
                # Going round it would break the host's policy. Quoting it could show a password.
                problem = "the daemon's proxy variable is not an http, https or socks5 URL"
                raise Refusal("mcp_failed", problem) from None
            self._transports.setdefault(proxy, transport)
        return await self._transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()
