"""The limits in force on this machine: its defaults, under a profile's and the administrator's."""

from corral_daemon.base.limits import MIB
from corral_daemon.local.resources import machine
from corral_daemon.policy.limits import Limit, Limits

DEFAULT = "the default for this machine"


def deciding(given: tuple[Limit, ...], *, tmp_on_disk: bool) -> dict[str, Limit]:
    """For each limit, the entry that counts. `given` is lowest layer first, and caps last."""
    on_disk = machine.tmp_space() * 3 // 4 if tmp_on_disk else 0
    usual = Limits(
        memory=machine.memory() * 4 // 5 // MIB * MIB,
        processes=machine.usual_tasks(),
        cpu_seconds=86_400 * machine.cores(),
        tmp=max(machine.memory() // 2, on_disk) // MIB * MIB,
    )
    found = {name: Limit(name, value, DEFAULT) for name, value in usual._asdict().items()}
    for limit in given:
        if not limit.is_cap or limit.value < found[limit.name].value:
            found[limit.name] = limit
    return found


def in_force(given: tuple[Limit, ...], *, tmp_on_disk: bool) -> Limits:
    return Limits(*(limit.value for limit in deciding(given, tmp_on_disk=tmp_on_disk).values()))
