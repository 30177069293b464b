"""The parts with no I/O."""

from contextlib import suppress

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_daemon.local.proxy import http1, socks, upstream
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.policy import network as policy
from corral_daemon.policy.hosts import HostRule, normal_host
from corral_daemon.policy.network import special_kind
from corral_daemon.policy.profile import Profile

SPECIAL = {
    "loopback": "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
    "private": "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fd00::254 2600::5efe:10.0.0.1",
    "link-local": "169.254.169.254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe",
    "platform": "168.63.129.16 100.100.100.200 fd00:ec2::254",
    "reserved": "192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 ff02::1 fec0::1 2001::1 "
    "2001:db8::1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b:1::1",
    "own": "11.0.0.1 64:ff9b::b00:1",
}


def profile(allow=(), deny=()):
    allow, deny = (tuple(HostRule.parse(e, "test") for e in each) for each in (allow, deny))
    return Profile("test", True, "/", hosts=allow, denied_hosts=deny)


@pytest.mark.parametrize(
    ("address", "kind"), [(a, kind) for kind, all in SPECIAL.items() for a in all.split()]
)
def test_special_addresses_need_a_literal_entry(address, kind):
    own, address = frozenset(["11.0.0.1"]), normal_host(address)
    assert kind in special_kind(address, own)
    wide = profile(["*"])
    assert not policy.allowing_rule(wide, address, 80, own)
    assert not wide.hosts[0].matches(address, 80)
    grant = policy.usable_addresses(wide, "a.test", 80, [address], own).grant
    granted = profile(["*", *grant["network"]["allow"]])
    assert policy.usable_addresses(granted, "a.test", 80, [address], own) == [address]


@pytest.mark.parametrize("address", ["11.0.0.2", "172.32.0.1", "2600::1", "64:ff9b::b00:2"])
def test_public_addresses(address):
    assert special_kind(address) is None


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("*", "10.0.0.1"),
        ("localhost", "::1"),
        ("127.0.0.1", "localhost"),
        ("11.0.0.2", "64:ff9b::b00:2"),
    ],
)
def test_a_deny_knows_other_spellings(entry, host):
    assert policy.forbidden(profile(deny=[entry]), host, 80).grant is None


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("*", "10.0.0.1", True),
        ("a.test", "b.a.test", True),
        (".A.test", "a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:81", "a.test", False),
        ("<local>, 10.0.0.0/8", "10.0.0.1", True),
        ("10.0.0.0/8", "a.test", False),
        ("fd00::1", "fd00::1", True),
    ],
)
def test_no_proxy(no_proxy, host, exempt):
    variables = {"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}
    assert (upstream.choose(variables, host, 80, tunnel=True) is None) == exempt


def parse(parser, data):
    """The result and what is left, or None if more is needed."""
    try:
        count = next(parser)
        while count <= len(data):
            piece, data = data[:count], data[count:]
            count = parser.send(piece)
    except StopIteration as done:
        return done.value, data
    return None


@given(
    st.ip_addresses().map(str) | st.sampled_from(["a.test", "localhost"]),
    st.integers(1, 65_535),
    st.binary(),
)
def test_a_socks_request_is_read_to_its_end_and_no_further(host, port, rest):
    request = socks.message(socks.CONNECT, host, port)
    assert parse(socks.parse_request(), request + rest) == ((normal_host(host), port), rest)
    assert parse(socks.parse_request(), request[:-1]) is None


def test_an_unknown_kind_of_socks_address_has_its_own_reply():
    with pytest.raises(Rejection) as raised:
        parse(socks.parse_request(), b"\5\1\0\2")
    assert socks.refusal(raised.value)[:2] == b"\5\x08"


@given(st.binary(max_size=255))
def test_any_socks_name_is_normal_or_rejected(name):
    with suppress(Rejection):
        (host, _), _ = parse(socks.parse_request(), b"\5\1\0\3" + socks.counted(name) + b"\0\1")
        assert normal_host(host) == host


@given(st.lists(st.sampled_from([*"@:/?#[]\\.%1", "a.test", "b", "::1", "80"]), max_size=8))
def test_the_onward_request_names_the_host_that_was_judged(pieces):
    url = "http://" + "".join(pieces)
    request = h11.Request(method="GET", target=url, headers=[], http_version="1.0")
    try:
        target = http1.target_of(request)
    except Rejection as rejection:
        assert http1.refusal(rejection).count(b"\r\n") == 5
    else:
        assert http1.target_of(http1.onward_request(request, target, [])) == target
