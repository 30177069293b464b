"""Which addresses are on the public internet.

The tables are spelled out, as `ipaddress.is_global` differs between Python's patch releases and
counts multicast and site-local addresses as global.
"""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

LOCALHOST = ("127.0.0.1", "::1")

_SPECIAL = [
    (ip_network(network), kind)
    for kind, networks in {
        "a loopback address": "127.0.0.0/8 ::1/128 0.0.0.0/8 ::/128",
        "a private address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
        "a link-local address": "169.254.0.0/16 fe80::/10",
        # Azure's, which lies in public space.
        "a cloud platform's own address": "168.63.129.16/32",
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
    if inner := address.ipv4_mapped or address.sixtofour:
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
            return "this machine's own address"
    if address.version == 6 and address not in _GLOBAL_UNICAST and address not in _NAT64:
        return "a reserved address"
    return None
