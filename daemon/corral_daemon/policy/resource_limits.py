"""The limits in force on this machine: its defaults, under a profile's and the administrator's."""

from corral_daemon.base.limits import MIB
from corral_daemon.local.resources import machine
from corral_daemon.policy.limits import Limit
from corral_daemon.policy.limits import Limits as Limits
from corral_daemon.policy.limits import spelled as spelled

DEFAULT = "the default for this machine"


def deciding(given: tuple[Limit, ...], *, brokered: bool) -> dict[str, Limit]:
    """For each limit, the entry that counts. `given` is lowest layer first, and caps last."""
    usual = Limits(
        memory=machine.memory() * 4 // 5 // MIB * MIB,
        processes=machine.usual_tasks(),
        cpu_seconds=86_400 * machine.cores(),
        tmp=max(machine.memory() // 2, machine.tmp_space() * 3 // 4 * brokered) // MIB * MIB,
    )
    found = {name: Limit(name, value, DEFAULT) for name, value in usual._asdict().items()}
    for limit in given:
        if not limit.is_cap or limit.value < found[limit.name].value:
            found[limit.name] = limit
    return found


def in_force(given: tuple[Limit, ...], *, brokered: bool) -> Limits:
    return Limits(*(limit.value for limit in deciding(given, brokered=brokered).values()))
