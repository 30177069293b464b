"""The steps that build a view on a `brokered` host: Landlock, and a broker for the rest.

Two domains are nested. The outer one is the broker's, and may write wherever the profile does. The
inner one is the commands', and may write only where nothing beneath needs protecting.
"""

from collections.abc import Iterable
from dataclasses import replace

from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.sandbox import filter, rights, zones
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.policy import defaults
from corral_daemon.policy.profile import Profile
from corral_native import landlock
from corral_native.cell import Broker, Do, Step, Zone

_EVERYTHING = landlock.READ | landlock.WRITE
# What is there is the host's too, so only the broker can tell what is the session's.
_MIXED = ("/proc", "/dev", *defaults.PRIVATE_FOLDERS)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def view_steps(
    profile: Profile, found: Survey, abi: int, broker: Broker, private: str
) -> list[Step]:
    """`private` is the cell's folder, which holds its TMPDIR."""
    own = [f"{private}/tmp", *([profile.cache] if profile.cache in found.write else [])]
    found = replace(found, exceptions={*found.exceptions, own[0]})
    closed = zones.closed(found)
    written = [root for root in found.write if root not in own]

    roots = {root: None for root in (*found.read, *written) if root not in _MIXED[:2]}
    mixed = [path for path in _MIXED if path not in roots or path in _MIXED[:2]]
    reading = list(rights.reading(roots, [*closed, *mixed], {*found.exceptions, *_shown(roots)}))
    split = [step.path for step in reading if step.do is Do.ALLOW_CHILDREN]
    sockets = rights.reading(found.unix_sockets, closed, found.exceptions)
    for_commands = [
        *reading,
        *_allow(_EVERYTHING, own),
        *_allow(landlock.USE_DEVICE | landlock.READ, (*defaults.DEVICES, *found.devices)),
        *(step._replace(number=landlock.CONNECT) for step in sockets),
    ]
    for_broker = [
        *for_commands,
        *_allow(_EVERYTHING, (*written, *defaults.PRIVATE_FOLDERS)),
        *_allow(rights.IN_GIT, found.git_folders if found.guarded else ()),
        *_allow(landlock.READ_FOLDER, ["/"]),
        *_allow(landlock.READ | landlock.WRITE_FILE, ["/proc"]),
        *_allow(landlock.USE_DEVICE, ["/dev/ptmx", "/dev/pts"]),
    ]
    fixed = {
        "/proc": Zone.READABLE,
        "/dev": Zone.CLOSED,
        **dict.fromkeys(defaults.DEVICES, Zone.DEVICE),
        **dict.fromkeys(defaults.PRIVATE_FOLDERS, Zone.SHARED),
        **dict.fromkeys(own, Zone.OWN),
        **({"/sys": Zone.READABLE} if "/" in written else {}),
    }
    ports = [rule.port for rule in profile.hosts if rule.host in _LOOPBACK and rule.port]
    unruled = ["/tmp", *(root for root in written if root in split)]
    return [
        Step(Do.DROP),
        *rights.ruleset(for_broker, abi),
        Step(Do.ENFORCE),
        *rights.ruleset(for_commands, abi),
        *(Step(Do.STAND_INS, 0, folder) for folder in unruled),
        *zones.zone_steps(found, fixed, [*split, "/dev", "/dev/pts"], ports),
        Step(Do.BROKER, broker, private),
        Step(Do.ENFORCE),
        *(Step(Do.FILTER, program) for program in filter.loaded_by_view(broker)),
    ]


def _shown(roots: Iterable[str]) -> list[str]:
    """What a profile names in the host's /tmp is readable, though /tmp is not."""
    return [root for root in roots if within_any(root, defaults.PRIVATE_FOLDERS)]


def _allow(allowed: int, paths: Iterable[str]) -> list[Step]:
    return [Step(Do.ALLOW, allowed, path) for path in paths]


def folders_to_watch(found: Survey) -> list[str]:
    """Writable folders whose entries have rules one by one, and so go stale as entries come."""
    denied = [path for path in zones.closed(found) if within_any(path, found.write)]
    return [
        folder
        for folder in zones.with_parents(denied).difference(denied)
        if any(within(folder, root) for root in found.write)
    ]
