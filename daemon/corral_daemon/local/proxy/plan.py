"""What a profile needs of the network: ports to listen on, and variables for its commands."""

from typing import NamedTuple

from corral_daemon.local.proxy import policy
from corral_daemon.local.proxy.addresses import LOCALHOST, is_loopback
from corral_daemon.policy.profile import Profile
from corral_native.cell import pack_strings

# Stands for `token@address:port` in a plan's variables.
PLACEHOLDER = b"<proxy>"
# ALL_PROXY is not the SOCKS address: httpx refuses to start with one, unless an extra is installed.
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_LOOPBACK = ("localhost", *LOCALHOST, "127.0.0.0/8")


class Port(NamedTuple):
    address: str
    number: int
    published: bool  # The host's, leading into the session. Otherwise the reverse.


class Plan(NamedTuple):
    ports: dict[Port, tuple[str, ...]]  # With the addresses that each leads to.
    variables: bytes


def make_plan(profile: Profile) -> Plan:
    ports: dict[Port, tuple[str, ...]] = {
        Port(LOCALHOST[0], number, True): LOCALHOST for number in profile.publish
    }
    every_port = False
    for rule in profile.hosts:
        addresses = [a for a in policy.literal_addresses(rule.host) if is_loopback(a)]
        if rule.port is None:
            every_port |= bool(addresses)
        elif rule.port not in profile.publish:
            addresses = [a for a in addresses if not policy.denying_rule(profile, a, rule.port)]
            for address in addresses:
                targets = (address, *(other for other in addresses if other != address))
                ports[Port(address, rule.port, False)] = targets

    # Loopback is the session's own. Only the proxy can offer every port of the host's beside it.
    direct = ("0.0.0.0", *(() if every_port else _LOOPBACK))
    variables = dict.fromkeys(_PROXIES, f"http://corral:{PLACEHOLDER.decode()}")
    variables["no_proxy"] = ",".join(direct)
    variables |= {name.upper(): value for name, value in variables.items()}
    if profile.hosts:  # It slows every start of Node, and has Node 22 print a warning.
        variables["NODE_USE_ENV_PROXY"] = "1"
    for name, _ in profile.set_variables:
        variables.pop(name, None)
    return Plan(ports, pack_strings(f"{name}={value}" for name, value in variables.items()))
