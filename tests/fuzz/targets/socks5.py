"""SOCKS5. Each parser is given the input, and is compared with a plain reading of the RFC."""

import ipaddress
import re

from corral_daemon.local.proxy import socks
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.policy.hosts import is_literal, normal_host


def _run(parser, data):
    """The result and how much was read, or None for a message that is refused or cut short."""
    used = 0
    try:
        count = next(parser)
        while used + count <= len(data):
            assert 0 <= count <= 255
            used += count
            count = parser.send(data[used - count : used])
    except StopIteration as done:
        return done.value, used
    except Rejection as rejection:
        code, _ = _run(socks.parse_reply(), socks.refusal(rejection))
        assert 1 <= code <= 8
    return None


def _byte(data, at):
    return data[at] if at < len(data) else 0


def check(data):
    end = 2 + _byte(data, 1)
    greeting = (data[2:end], end) if data[:1] == b"\5" and end <= len(data) else None
    assert _run(socks.parse_greeting(), data) == greeting
    last = end + 1 + _byte(data, end)
    password = (data[end + 1 : last], last) if data[:1] == b"\1" and last <= len(data) else None
    assert _run(socks.parse_password(), data) == password

    end = {1: 10, 3: 7 + _byte(data, 4), 4: 22}.get(_byte(data, 3))
    reply = (data[1], end) if data[:1] == b"\5" and end and end <= len(data) else None
    assert _run(socks.parse_reply(), data) == reply
    if request := _run(socks.parse_request(), data):
        (host, port), used = request
        assert reply == (socks.CONNECT, used) and 0 < port == int.from_bytes(data[end - 2 : end])
        assert normal_host(host) == host and re.fullmatch(r"[a-z0-9_.:-]{1,253}", host)
        if is_literal(host) and host != "localhost":
            ipaddress.ip_address(host)
        onward = socks.message(socks.CONNECT, host, port)
        assert _run(socks.parse_request(), onward) == ((host, port), len(onward))


_HOSTS = ("site.test", "192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1", "Bücher.test.", "0x7f.1")
WORDS = [b"localhost", b"xn--", b"::", b"%", *map(str.encode, "。ß①\u00ad")]
SEEDS = [b"\5\2\0\2", b"\1\1u\2pw", b"\5\2\0\1\0\0\0\0\0\1"]
SEEDS += [socks.message(socks.CONNECT, host, 443) for host in _HOSTS[:-1]]
SEEDS += [b"\5\1\0\3" + socks.counted(host.encode()) + b"\0\x50" for host in _HOSTS]
