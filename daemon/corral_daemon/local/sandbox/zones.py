"""A profile as the broker is given it (native/src/cell/broker/zones.c)."""

import os
from collections.abc import Iterable, Mapping, Sequence

from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.local.workspace.git import names
from corral_daemon.local.workspace.git.names import commit_patterns, patterns_in
from corral_native.cell import Do, Step, Zone

# The higher rank wins. What is refused in any git folder has 0.6.
_IN_A_GUARDED_FOLDER = (
    (0.4, Zone.COMMIT, names.IN_PLACE),
    (0.4, Zone.DRAFT, names.DRAFTS),
    (0.7, Zone.SHADOWED, names.SHADOWED),
    (0.8, Zone.COMMIT, names.AUTOSTASHES),
)


def zone_steps(
    found: Survey,
    fixed: Mapping[str, Zone],
    listable: Iterable[str],
    ports: Iterable[int] = (),
    guarded: Sequence[str] = (),
) -> list[Step]:
    """`fixed` is what the tier itself puts in every view. `guarded` are git folders."""
    zones = dict(fixed)
    for root in found.read:
        if not within_any(root, found.write) and fixed.get(root) is not Zone.OWN:
            zones[root] = Zone.READABLE
    zones |= {root: Zone.WRITABLE for root in found.write if fixed.get(root) is not Zone.OWN}
    zones |= {path: Zone.PROTECTED for path in found.read_only if within_any(path, found.write)}
    zones |= dict.fromkeys(found.devices, Zone.DEVICE)

    denied = closed(found)
    for path in denied:
        for other in [other for other in zones if _closes(found, path, other)]:
            del zones[other]
        zones[path] = Zone.CLOSED
    for path in found.exceptions:
        zones.setdefault(path, Zone.READABLE)

    ranked = [(float(len(path)), zone, path) for path, zone in zones.items()]
    for folder in found.committable:
        allowed, refused = commit_patterns(folder)
        refused += patterns_in(folder, ["*/.[0-9a-f]*.lock"])  # The daemon's own drafts.
        ranked += [(len(folder) + 0.6, Zone.NOT_COMMIT, pattern) for pattern in refused]
        for git in (git for git in guarded if within(git, folder)):
            for rank, zone, patterns in _IN_A_GUARDED_FOLDER:
                ranked += [(len(folder) + rank, zone, p) for p in patterns_in(git, patterns)]
        rest = Zone.GUARDED if guarded else Zone.COMMIT
        ranked += [(len(folder) + 0.2, rest, pattern) for pattern in allowed]
    roots = [path for path, zone in zones.items() if zone in (Zone.WRITABLE, Zone.OWN)]
    held = [*roots, *found.read_only, *found.masks, *found.links]
    sockets = [s for s in found.unix_sockets if not any(_closes(found, d, s) for d in denied)]
    marks = {
        Zone.PINNED: [
            *(path for path in with_parents(held) if within_any(path, roots)),
            *(f"{git}/refs" for git in guarded),
        ],
        Zone.LISTABLE: listable,
        Zone.SOCKET: [*sockets, *(f":{port}" for port in ports)],
    }
    return [
        *(Step(Do.ZONE, zone, path) for _, zone, path in sorted(ranked, reverse=True)),
        *(Step(Do.ZONE, mark, path) for mark, paths in marks.items() for path in paths),
    ]


def closed(found: Survey) -> list[str]:
    """The denied paths, less those that are absent from a writable folder: they can be made."""
    return [
        path
        for path in found.deny
        if path in found.masks or path in found.read_only or not within_any(path, found.write)
    ]


def _closes(found: Survey, denied: str, path: str) -> bool:
    """An exception lifts only the denials that lie above it."""
    return within(path, denied) and not any(
        within(path, lifted) and within(lifted, denied) for lifted in found.exceptions
    )


def with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found
