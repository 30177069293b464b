"""Entries of a network allow list."""

import ipaddress
import re
from typing import NamedTuple

_ENTRY = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# The C library reads names such as 0x7f.1 as addresses.
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*")


def normal_host(text: str) -> str:
    """The one spelling of a name or an address. Raises ValueError."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        name = text.removesuffix(".").encode("idna").decode().lower()
        if len(name) > 253 or not _NAME.fullmatch(name) or _NUMBER.fullmatch(name.split(".")[-1]):
            raise ValueError(f"{text!r} is not a host name or an address") from None
        return name
    if "%" in text:
        raise ValueError(f"{text!r} has a zone, which means nothing outside one machine")
    return str(getattr(address, "ipv4_mapped", None) or address)


def address_text(host: str, port: int | None) -> str:
    shown = f"[{host}]" if ":" in host else host
    return shown if port is None else f"{shown}:{port}"


class HostRule(NamedTuple):
    host: str  # A name, an address, `*.` and a name, or `*`.
    port: int | None  # None is any.
    origin: str

    @classmethod
    def parse(cls, text: str, origin: str) -> "HostRule":
        """Raises ValueError."""
        if text.startswith("@"):
            raise ValueError(f"{text!r}: a set cannot be used here; name its hosts")
        if "/" in text:
            raise ValueError(f"{text!r}: give only a host, or host:port")
        entry = _ENTRY.fullmatch(text)
        if not entry:
            return cls(normal_host(text), None, origin)
        host = entry["v6"] or entry["name"]
        port = int(entry["port"]) if entry["port"] else None
        if port is not None and not 0 < port < 65_536:
            raise ValueError(f"{text!r}: a port is 1 to 65535")
        if host != "*":
            host = f"*.{normal_host(host[2:])}" if host.startswith("*.") else normal_host(host)
        return cls(host, port, origin)

    def __str__(self) -> str:
        return address_text(self.host, self.port)

    def spans(self, host: str, port: int | None) -> bool:
        """As an entry of a deny list. `*.example.org` does not span example.org itself.

        `host` is in its normal spelling.
        """
        if self.port not in (None, port):
            return False
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host

    def matches(self, host: str, port: int | None) -> bool:
        """As an entry of an allow list: a wildcard is for names, as an address may be private."""
        return self.spans(host, port) and not (self.host.startswith("*") and is_literal(host))

    def covers(self, other: "HostRule") -> bool:
        return self.matches(other.host, other.port)


def is_literal(host: str) -> bool:
    """Whether it names an address outright, and so may be a loopback or private one."""
    return host == "localhost" or ":" in host or host.rpartition(".")[2].isdigit()


def aliases(host: str) -> tuple[str, ...]:
    """The host, and whatever else a client may call it."""
    loopback = ("localhost", "127.0.0.1", "::1")
    return loopback if host in loopback else (host,)
