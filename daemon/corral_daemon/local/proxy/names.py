"""The session's name server, for programs that know no proxy.

A real lookup would carry the name, and so whatever a command put into it, to the host's resolver.
So none is made here. A name that the command may reach gets an address from a range that leads
nowhere. When the command connects to it, the address gives the name back (direct.py).
"""

import contextlib
import re
import socket
import struct
from ipaddress import IPv4Address
from typing import NamedTuple

from corral_daemon.policy import network as policy
from corral_daemon.policy.hosts import is_literal, normal_host
from corral_daemon.policy.profile import Profile

# RFC 2544 sets this range aside for tests.
_FIRST, _ADDRESSES = IPv4Address("198.18.0.1"), (1 << 17) - 2
# The rest is RFC 1035.
_HEADER = struct.Struct("!6H")
_RESPONSE = 0x8180  # With recursion wanted and offered.
_NO_SUCH_NAME = 3
_A, _AAAA = 1, 28
_RECORD = struct.pack("!HHHIH", 0xC00C, _A, 1, 60, 4)  # For the question's own name.


class Query(NamedTuple):
    id: int
    name: str | None  # None if it cannot be a host's.
    type: int
    question: bytes

    @property
    def wants_address(self) -> bool:
        return self.type in (_A, _AAAA)


def parse(packet: bytes) -> Query | None:
    labels, at = [], _HEADER.size
    while at < len(packet) and 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]])
        at += 1 + packet[at]
    if at + 5 > len(packet) or packet[at]:
        return None
    name = None
    with contextlib.suppress(ValueError):
        name = normal_host(b".".join(labels).decode("ascii"))
    kind = int.from_bytes(packet[at + 1 : at + 3])
    question = packet[_HEADER.size : at + 5]
    if name and name != "localhost" and is_literal(name):
        name = None
    return Query(int.from_bytes(packet[:2]), name, kind, question)


def reply(query: Query, address: IPv4Address | None) -> bytes:
    record = _RECORD + address.packed if address and query.type == _A else b""
    flags = _RESPONSE if address else _RESPONSE | _NO_SUCH_NAME
    return _HEADER.pack(query.id, flags, 1, bool(record), 0, 0) + query.question + record


def _words(path: str) -> list[list[str]]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return [words for line in file if (words := re.split("[#;]", line)[0].lower().split())]
    return []


def server_address() -> IPv4Address | None:
    """The first that commands will ask, of those in IPv4."""
    listed = [
        words[1] for words in _words("/etc/resolv.conf") if words[0] == "nameserver" and words[1:]
    ]
    for text in listed or ["127.0.0.1"]:
        with contextlib.suppress(ValueError):
            return IPv4Address(text)
    return None


def is_incidental(name: str, profile: Profile) -> bool:
    """Whether a program asks for it without meaning to go there."""
    lines = _words("/etc/resolv.conf")
    domains = [
        d.strip(".") for words in lines if words[0] in ("search", "domain") for d in words[1:]
    ]
    stems = {name.removesuffix(f".{domain}") for domain in domains} - {name}
    if any(rule.host != "*" and rule.matches(name, rule.port) for rule in profile.hosts):
        return False
    listed = {rule.host for rule in profile.hosts}
    # Resolvers try a name with each search domain too, and many programs look up this machine.
    return socket.gethostname().lower() in (name, *stems) or any(
        "." in s or s in listed for s in stems
    )


def may_reach(name: str, profile: Profile) -> bool:
    """On some port, or perhaps once the user has been asked."""
    listed = any(rule.matches(name, rule.port) for rule in profile.hosts)
    return (listed or profile.asks_about_hosts) and not policy.denying_rule(profile, name, None)


class Addresses:
    """Those that one session's commands have been given."""

    def __init__(self) -> None:
        self._by_name: dict[str, IPv4Address] = {}
        self._names: dict[str, str] = {}

    def address_for(self, name: str) -> IPv4Address | None:
        """None once they have run out. One that was reused could lead a program astray."""
        if name not in self._by_name and len(self._by_name) < _ADDRESSES:
            self._by_name[name] = address = _FIRST + len(self._by_name)
            self._names[str(address)] = name
        return self._by_name.get(name)

    def host_at(self, address: str, port: int, profile: Profile) -> str:
        """The name that the command looked up to get `address`, or else the address."""
        if address in self._names:
            return self._names[address]
        # Resolvers answer from this file before they ask any server.
        known = {
            name for words in _words("/etc/hosts") if words[0] == address for name in words[1:]
        }
        allowed = (r.host for r in profile.hosts if r.host in known and r.matches(r.host, port))
        return address if policy.allowing_rule(profile, address, port) else next(allowed, address)
