"""What a profile lets a command connect to. Hosts are in their normal spelling."""

from collections.abc import Sequence

from corral_daemon.local.proxy.addresses import LOCALHOST, special_kind, spellings
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import HostRule, address_text, is_literal
from corral_daemon.policy.profile import Profile


def literal_addresses(host: str) -> tuple[str, ...]:
    """What a host stands for with no lookup. Empty for a name."""
    if host == "localhost":
        return LOCALHOST
    return (host,) if is_literal(host) else ()


def denying_rule(profile: Profile, host: str, port: int | None) -> HostRule | None:
    names = spellings(host) if is_literal(host) and host != "localhost" else [host]
    return next((r for r in profile.denied_hosts if any(r.spans(n, port) for n in names)), None)


def allowing_rule(
    profile: Profile, host: str, port: int | None, own: frozenset[str] = frozenset()
) -> HostRule | None:
    """`localhost` and its two addresses stand for each other. `*` takes in public addresses."""
    names = [host, *literal_addresses(host), *(["localhost"] if host in LOCALHOST else ())]
    public = is_literal(host) and host != "localhost" and not special_kind(host, own)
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


def forbidden(profile: Profile, host: str, port: int) -> Denial | None:
    """What is refused before any lookup, and never asked about."""
    rule = forbidding_rule(profile, host, port)
    return _denied(host, port, "is", rule) if rule else None


def _denied(host: str, port: int, what: str, rule: HostRule) -> Denial:
    target = address_text(host, port)
    return Denial("connect", target, f"{target} {what} denied by {rule} ({rule.origin})", None)


def unlisted(host: str, port: int, more: str = "") -> Denial:
    target = address_text(host, port)
    evidence = f"{target} is not in network.allow{more}"
    return Denial("connect", target, evidence, {"network": {"allow": [target]}})


def usable_addresses(
    profile: Profile, host: str, port: int, addresses: Sequence[str], own: frozenset[str]
) -> list[str] | Denial:
    """Which addresses may be dialled, of a host that is listed or was approved."""
    listed = allowing_rule(profile, host, port, own)
    # Approving an address is as good as a literal entry.
    outright = is_literal(host) and not listed
    permitted = [a for a in addresses if not denying_rule(profile, a, port)]
    if usable := [
        address
        for address in permitted
        if outright or not special_kind(address, own) or allowing_rule(profile, address, port, own)
    ]:
        return usable
    for address in addresses:
        if (rule := denying_rule(profile, address, port)) and (is_literal(host) or not permitted):
            return _denied(host, port, f"resolves to {address}, which is", rule)
    target, address = address_text(host, port), permitted[0]
    evidence = (
        f"{target} resolves to {address}, {special_kind(address, own)}, "
        "which needs its own entry in network.allow"
    )
    entries = [*(() if listed else [target]), address_text(address, port)]
    return Denial("connect", target, evidence, {"network": {"allow": entries}})
