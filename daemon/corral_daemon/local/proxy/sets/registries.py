"""Asks a registry where it keeps its files, which is often another host than its index.

No registry's protocol has a question for that. So each is asked about one package that every copy
of the public registry has, and the link or the redirect in its answer is followed.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from html import unescape
from urllib.parse import unquote, urljoin, urlsplit

from corral_daemon.local.proxy import roots, upstream
from corral_daemon.local.proxy.dial import Pins, look_up, own_addresses
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.policy import network as policy
from corral_daemon.policy.hosts import address_text, normal_host

_SECONDS = 4
_PAGE_BYTES = 1 << 20
_REDIRECTS = 5

Place = tuple[str, int]


def place_of(url: str) -> Place:
    """Raises ValueError, which never quotes the URL: that may hold a password."""
    try:
        parts = urlsplit(url)
        return normal_host(parts.hostname or ""), parts.port or {"http": 80, "https": 443}[
            parts.scheme
        ]
    except (ValueError, KeyError):
        raise ValueError("a registry's URL has no valid host and port") from None


class Registry:
    """`places` gathers the hosts that downloads need, each with any address that is not public."""

    def __init__(self, url: str, pins: Pins, bundles: list[str]) -> None:
        self.url = url.rstrip("/")
        self.places: dict[Place, list[str]] = {}
        self.answered = False
        self._pins = pins
        self._context = roots.verifying_context(bundles)
        self._own = place_of(url)
        self._addresses: dict[Place, list[str]] = {}
        self._admit(self._own)

    def _admit(self, place: Place) -> bool:
        """A registry's word opens no address of a kind that the registry itself does not have."""
        if place not in self._addresses:
            host = place[0]
            try:
                found = (
                    list(policy.literal_addresses(host)) or self._pins.get(host) or look_up(host)
                )
            except OSError:
                found = []  # An upstream proxy may know it.
            self._addresses[place] = found
            kind = partial(policy.special_kind, own=own_addresses())
            usual = {None, *map(kind, self._addresses[self._own])} - policy.METADATA
            if set(map(kind, found)) <= usual:
                self.places[place] = list(filter(kind, found))
        return place in self.places

    def get(self, url: str, most: int = _PAGE_BYTES) -> tuple[str, str]:
        """The URL after any redirects, and the start of its text. That is empty on any failure."""
        import httpx2  # It is slow to load, and a denial only needs to know the registries.

        try:
            for _ in range(_REDIRECTS):
                if not self._admit(place_of(url)):
                    break
                moved, text = self._request(url, most)
                if not moved:
                    return url, text
                url = urljoin(url, moved)
        except (ValueError, Rejection, httpx2.HTTPError, httpx2.InvalidURL):
            pass
        return url, ""

    def _request(self, url: str, most: int) -> tuple[str | None, str]:
        import httpx2

        host, port = place = place_of(url)
        target, own, addresses = httpx2.URL(url), urlsplit(self.url), self._addresses[place]
        local = bool(addresses) and all(map(policy.is_loopback, addresses))
        tunnel = target.scheme == "https"
        via = None if local else upstream.choose(os.environ, host, port, tunnel=tunnel)
        proxy = None
        if via:
            login = (os.fsdecode(via.user), os.fsdecode(via.password)) if via.user else None
            proxy = httpx2.Proxy(f"{via.scheme}://{address_text(via.host, via.port)}", auth=login)
        elif not addresses:
            return None, ""
        auth = None
        if own.username and place == self._own:
            auth = unquote(own.username), unquote(own.password or "")
        # The address that was checked, and IPv4 for choice, as more networks route it.
        dialled = target if via else target.copy_with(host=min(addresses, key=lambda a: ":" in a))
        with (
            httpx2.Client(
                verify=self._context, proxy=proxy, trust_env=False, timeout=_SECONDS
            ) as client,
            client.stream(
                "GET",
                dialled,
                auth=auth,
                headers={"Host": target.netloc.decode()},
                extensions={} if via else {"sni_hostname": host},
            ) as response,
        ):
            self.answered = True
            body = next(response.iter_bytes(most), b"") if response.is_success else b""
            moved = response.headers.get("Location") if response.is_redirect else None
            return moved, body.decode(errors="replace")


def _links(registry: Registry, url: str) -> Iterator[str]:
    url, page = registry.get(url)
    return (
        urljoin(url, unescape(link)) for link in re.findall(r"<a\s[^>]*?href=[\"']([^\"']+)", page)
    )


def pypi(registry: Registry) -> str | None:
    file = next(_links(registry, f"{registry.url}/pip/"), None)
    if file:
        return file
    first = next(_links(registry, f"{registry.url}/"), None)  # A private index lists its own.
    return first and next(_links(registry, first), None)


def npm(registry: Registry) -> str | None:
    for path in ("npm/latest", "npm"):
        found = re.search(r'"tarball"\s*:\s*("[^"]+")', registry.get(f"{registry.url}/{path}")[1])
        if found:
            return str(json.loads(found[1]))
    return None


def cargo(registry: Registry) -> str | None:
    found = re.search(r'"dl"\s*:\s*("[^"]+")', registry.get(f"{registry.url}/config.json")[1])
    if not found:
        return None
    template = str(json.loads(found[1]))
    if "{" not in template:
        template += "/{crate}/{version}/download"
    sample = {"crate": "libc", "version": "0.2.100", "prefix": "li/bc", "lowerprefix": "li/bc"}
    return re.sub(r"\{([\w-]+)\}", lambda marker: sample.get(marker[1], "0"), template)


def at(path: str) -> Callable[[Registry], str]:
    """For a protocol in which a file's URL follows from its name."""
    return lambda registry: f"{registry.url}/{path}"
