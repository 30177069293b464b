"""What a profile lets a command connect to. Hosts are in their normal spelling.

One machine has many spellings: `localhost`, its two addresses, and IPv4 addresses inside IPv6 ones.
A deny rule holds for all of them. And an allowed name may resolve to a private address, which then
needs an entry of its own, unless a person has approved that very name.
"""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import HostRule, address_text, is_literal
from corral_daemon.policy.profile import Profile

LOCALHOST = ("127.0.0.1", "::1")

_LOOPBACK, _PRIVATE, _OWN = "a loopback address", "a private address", "this machine's own address"
_LINK_LOCAL, _CLOUD = "a link-local address", "a cloud platform's own address"
# These hand out the machine's credentials, and are opened only by whoever names the address.
METADATA = {_LINK_LOCAL, _CLOUD}

# Spelled out, as `ipaddress.is_global` differs between Python's patch releases, and counts
# multicast and site-local addresses as global.
_SPECIAL = [
    (ip_network(network), kind)
    for kind, networks in {
        # Azure's, Alibaba's and Amazon's, which lie in public and in private space.
        _CLOUD: "168.63.129.16/32 100.100.100.200/32 fd00:ec2::/32",
        _LOOPBACK: "127.0.0.0/8 ::1/128 0.0.0.0/8 ::/128",
        _PRIVATE: "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
        _LINK_LOCAL: "169.254.0.0/16 fe80::/10",
        "a reserved address": """192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15
            198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20""",
    }.items()
    for network in networks.split()
]
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ISATAP = (b"\0\0\x5e\xfe", b"\2\0\x5e\xfe")


def _embedded(address: IPv4Address | IPv6Address) -> IPv4Address | None:
    """The IPv4 address at which packets for an IPv6 one end up."""
    if isinstance(address, IPv4Address):
        return None
    if address in _NAT64:
        return IPv4Address(address.packed[12:])
    inner = address.ipv4_mapped or address.sixtofour
    if inner:
        return inner
    return IPv4Address(address.packed[12:]) if address.packed[8:12] in _ISATAP else None


def spellings(text: str) -> list[str]:
    """An address, and whatever else a deny list may know it as."""
    inner = _embedded(ip_address(text))
    return [text, *([str(inner)] if inner else ()), *(["localhost"] if text in LOCALHOST else ())]


def is_loopback(text: str) -> bool:
    return ip_address(text).is_loopback


def special_kind(text: str, own: frozenset[str] = frozenset()) -> str | None:
    """What kind of address it is, or None for a public one. `own` are this machine's."""
    address = ip_address(text)
    inner = _embedded(address)
    for each in (address, inner) if inner else (address,):
        for network, kind in _SPECIAL:
            if each in network:
                return kind
        if str(each) in own:
            return _OWN
    if address.version == 6 and address not in _GLOBAL_UNICAST and address not in _NAT64:
        return "a reserved address"
    return None


def literal_addresses(host: str) -> tuple[str, ...]:
    """What a host stands for with no lookup. Empty for a name."""
    if host == "localhost":
        return LOCALHOST
    return (host,) if is_literal(host) else ()


def _is_address(host: str) -> bool:
    return is_literal(host) and host != "localhost"


def denying_rule(profile: Profile, host: str, port: int | None) -> HostRule | None:
    names = spellings(host) if _is_address(host) else [host]
    for rule in profile.denied_hosts:
        if any(rule.spans(name, port) for name in names):
            return rule
    return None


def allowing_rule(
    profile: Profile, host: str, port: int | None, own: frozenset[str] = frozenset()
) -> HostRule | None:
    """`localhost` and its two addresses stand for each other. `*` takes in public addresses."""
    names = [host, *literal_addresses(host), *(["localhost"] if host in LOCALHOST else ())]
    public = _is_address(host) and not special_kind(host, own)
    for rule in profile.hosts:
        if any(rule.matches(name, port) for name in names) or (public and rule.spans(host, port)):
            return rule
    return None


def forbidding_rule(profile: Profile, host: str, port: int | None) -> HostRule | None:
    rule = denying_rule(profile, host, port)
    if not rule and host == "localhost":
        rules = [denying_rule(profile, address, port) for address in LOCALHOST]
        # A deny of one address is not got round by asking for the name.
        if all(rules) or not allowing_rule(profile, host, port):
            rule = rules[0] or rules[1]
    return rule


def forbidden(profile: Profile, host: str, port: int | None) -> Denial | None:
    """What is refused before any lookup, and never asked about."""
    rule = forbidding_rule(profile, host, port)
    return _denied(host, port, "is", rule) if rule else None


def _denied(host: str, port: int | None, what: str, rule: HostRule) -> Denial:
    target = address_text(host, port)
    return Denial("connect", target, f"{target} {what} denied by {rule} ({rule.origin})", None)


def unlisted(host: str, port: int | None, in_set: str | None = None, more: str = "") -> Denial:
    """The port of a host that was only looked up is not known."""
    target = address_text(host, port)
    evidence = f"{target} is not in network.allow{more}"
    return Denial("connect", target, evidence, {"network": {"allow": [in_set or target]}})


def _is_approved(profile: Profile, host: str, port: int, listed: HostRule | None) -> bool:
    """Whether a person said yes to this name. One that is not listed has just had that yes."""
    granted = (r for r in profile.hosts if r.origin.startswith("grant:") and r.host == host)
    return not profile.has_ceiling and (not listed or any(r.matches(host, port) for r in granted))


def usable_addresses(
    profile: Profile,
    host: str,
    port: int,
    addresses: Sequence[str],
    own: frozenset[str],
    *,
    pinned: bool = False,
) -> list[str] | Denial:
    """Which addresses may be dialled, of a host that is listed or was approved."""
    listed = allowing_rule(profile, host, port, own)
    # Approving an address is as good as a literal entry.
    outright = is_literal(host) and not listed
    kinds: set[str | None] = {None}
    if _is_approved(profile, host, port, listed):
        # Anyone can point a name at loopback, where services trust all. But a pin is the user's.
        kinds |= {_PRIVATE, _OWN, _LOOPBACK} if pinned else {_PRIVATE, _OWN}
    permitted = [a for a in addresses if not denying_rule(profile, a, port)]
    usable = [
        address
        for address in permitted
        if outright
        or special_kind(address, own) in kinds
        or allowing_rule(profile, address, port, own)
    ]
    if usable:
        return usable
    for address in addresses:
        rule = denying_rule(profile, address, port)
        if rule and (is_literal(host) or not permitted):
            return _denied(host, port, f"resolves to {address}, which is", rule)
    target, address = address_text(host, port), permitted[0]
    evidence = (
        f"{target} resolves to {address}, {special_kind(address, own)}, "
        "which needs its own entry in network.allow"
    )
    entries = [*(() if listed else [target]), address_text(address, port)]
    return Denial("connect", target, evidence, {"network": {"allow": entries}})
