"""The tier for hosts with user namespaces: read-only mounts, with Landlock behind them.

Mounts alone would not do. They stop neither `connect` nor a write to a FIFO, and one over a file
drops off when the host replaces that file.
"""

import os
from collections.abc import Iterator

from corral_daemon.base.text import within_any
from corral_daemon.local.sandbox import copies, landlock_rules, seccomp_filter, zones
from corral_daemon.local.sandbox.paths import ResolvedPaths, with_parents
from corral_daemon.policy import defaults
from corral_native import landlock
from corral_native.cell import OUTLINES, STAGE, Broker, Do, Mount, Step, Zone

# Devices still work on a read-only mount, and root cannot chmod the host's.
_DEVICE = Mount.READ_ONLY | Mount.DEVICES | Mount.CREATE
_PRIVATE_MOUNTS = (
    Step(Do.BIND, 0, "/proc", f"{STAGE}/proc"),
    Step(Do.BIND, 0, "/tmp", f"{STAGE}/scratch/tmp"),
    Step(Do.TMPFS, 0, "/dev", "mode=755"),
    Step(Do.BIND, Mount.CREATE, "/dev/shm", f"{STAGE}/scratch/shm"),
    Step(Do.BIND, Mount.CREATE | Mount.DEVICES, "/dev/pts", f"{STAGE}/pts"),
    *(Step(Do.BIND, _DEVICE, device, device) for device in defaults.DEVICES),
    *(Step(Do.SYMLINK, 0, path, target) for path, target in defaults.DEV_LINKS.items()),
)
_PRIVATE_RIGHTS = {
    "/proc": landlock.READ | landlock.WRITE_FILE,
    "/dev": landlock.READ | landlock.USE_DEVICE,
    **dict.fromkeys(defaults.PRIVATE_FOLDERS, landlock.READ | landlock.WRITE),
}
_PRIVATE_ZONES = {
    **dict.fromkeys(("/proc", "/dev"), Zone.DEVICE),
    **dict.fromkeys(defaults.PRIVATE_FOLDERS, Zone.WRITABLE),
}


def view_steps(paths: ResolvedPaths, abi: int, broker: Broker) -> list[Step]:
    whole = Mount.RECURSIVE if "/" in paths.write else Mount.RECURSIVE | Mount.READ_ONLY
    return [
        Step(Do.UNSHARE),
        Step(Do.RESTRICT_MOUNT, whole, "/"),
        *([Step(Do.BIND, Mount.READ_ONLY, "/sys", "/sys")] if "/" in paths.write else []),
        *_PRIVATE_MOUNTS,
        *(Step(Do.BIND, _DEVICE, d, d) for d in paths.devices if d not in defaults.DEV_ENTRIES),
        Step(Do.RESTRICT_MOUNT, Mount.READ_ONLY, "/dev"),
        *(Step(Do.OUTLINE, 0, folder) for folder in paths.outline),
        *_binds(paths),
        *copies.copy_steps(paths),
        *_masks(paths),
        *(Step(Do.RESTRICT_MOUNT, Mount.READ_ONLY, folder) for folder in _outlined(paths)),
        *_confinement(paths, abi, broker),
        *(Step(Do.FILTER, program) for program in seccomp_filter.loaded_by_view(broker)),
    ]


def _confinement(paths: ResolvedPaths, abi: int, broker: Broker) -> list[Step]:
    rules = landlock_rules.behind_mounts(paths, _PRIVATE_RIGHTS, broker)
    leave = [Step(Do.ENTER), Step(Do.DROP)]
    if not broker:
        return [*leave, *landlock_rules.ruleset(rules, abi), Step(Do.ENFORCE)]
    # The broker shares the domain, or Landlock would keep it from reading a command's memory.
    # It works through the host's /proc, which no path in the view leads to.
    rules.append(Step(Do.ALLOW_PROC, _PRIVATE_RIGHTS["/proc"]))
    return [
        *landlock_rules.ruleset(rules, abi),
        Step(Do.ENFORCE),
        *zones.zone_steps(paths, _PRIVATE_ZONES, ["/", *paths.outline]),
        Step(Do.BROKER, broker),
        *leave,
    ]


def _outlined(paths: ResolvedPaths) -> list[str]:
    return [folder for folder in paths.private if folder in paths.outline]


def _binds(paths: ResolvedPaths) -> Iterator[Step]:
    """Parents first, and a mount only where it changes something."""
    shown = paths.read.keys() | paths.unix_sockets.keys()
    wanted: dict[str, bool | None] = dict.fromkeys(shown)  # None: to be seen, as it is.
    wanted |= dict.fromkeys(paths.write, True) | dict.fromkeys(paths.read_only, False)
    # A mount point cannot be renamed, nor replaced.
    pinned = with_parents([*paths.read_only, *paths.masks, *paths.links]) - paths.masks.keys()

    # Whether each mount is writable. None stands for a private folder, which hides the host's.
    mounts: dict[str, bool | None] = {"/": "/" in paths.write, "/proc": False, "/dev": False}
    mounts |= dict.fromkeys(defaults.PRIVATE_FOLDERS)
    binds: list[Step] = []
    pins: dict[str, list[Step]] = {}  # By the mount that they lie in.
    outlined = _outlined(paths)
    for path in sorted({*wanted, *pinned, *outlined} - {"/", *paths.copies}):
        if path in outlined:
            mounts[path] = None
            binds.append(Step(Do.BIND, Mount.CREATE, path, OUTLINES + path))
            continue
        holder = path
        while holder not in mounts:
            holder = os.path.dirname(holder)
        above, writable = mounts[holder], wanted.get(path)
        if above is None:
            if path not in paths.write and path not in shown:
                continue
            writable = bool(writable)
        elif writable in (None, above):
            if above and path in pinned:
                pins.setdefault(holder, []).append(Step(Do.BIND, 0, path, path))
            continue
        mounts[path] = writable
        flags = (0 if writable else Mount.READ_ONLY) | (Mount.CREATE if above is None else 0)
        binds.append(Step(Do.BIND, flags, path, path))

    # A rename from one mount to another fails. But a mount point holds even when it is covered, so
    # the pins go under a second mount of their folder. The root cannot be covered.
    yield from pins.get("/", ())
    for bind in binds:
        yield bind
        if bind.path in pins:
            yield from (*pins[bind.path], bind)


def _masks(paths: ResolvedPaths) -> Iterator[Step]:
    """Mode 000 on a read-only mount: "permission denied", even to root."""
    covered: list[str] = []
    for path, is_folder in sorted(paths.masks.items()):
        if not defaults.is_replaced(path) and not within_any(path, covered):
            covered.append(path)
            source = f"{STAGE}/closed-folder" if is_folder else f"{STAGE}/closed-file"
            yield Step(Do.BIND, Mount.READ_ONLY, path, source)
