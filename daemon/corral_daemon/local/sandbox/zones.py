"""A profile as the broker is given it (native/src/cell/broker/zones.c)."""

import os
from collections.abc import Iterable, Iterator, Mapping

from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_home, with_parents
from corral_daemon.local.workspace.git import names
from corral_daemon.policy.protected import SETTINGS_NAMES
from corral_native.cell import Do, GitFlag, Step, Zone


def zone_steps(
    paths: ResolvedPaths,
    fixed: Mapping[str, Zone],
    listable: Iterable[str],
    ports: Iterable[int] = (),
) -> list[Step]:
    """`fixed` is what the tier itself puts in every view."""
    zones = dict(fixed) | dict.fromkeys(paths.private, Zone.CLOSED)
    for root in paths.read:
        if not within_any(root, paths.write) and fixed.get(root) is not Zone.OWN:
            zones[root] = Zone.READABLE
    zones |= {root: Zone.WRITABLE for root in paths.write if fixed.get(root) is not Zone.OWN}
    for path in paths.read_only:
        if within_any(path, paths.write) or paths.guarded_folder(path):
            zones[path] = Zone.PROTECTED
    zones |= {path: Zone.READABLE for path in paths.copies if private_home(paths, path)}
    zones |= dict.fromkeys(paths.devices, Zone.DEVICE)

    denied = closed(paths)
    for path in denied:
        for other in [other for other in zones if _closes(paths, path, other)]:
            del zones[other]
        zones[path] = Zone.CLOSED
    for path in paths.exceptions:
        zones.setdefault(path, Zone.READABLE)

    roots = [path for path, zone in zones.items() if zone in (Zone.WRITABLE, Zone.OWN)]
    held = [root for root in roots if not _only_lifts(paths, root)]
    held += [*paths.read_only, *paths.masks, *paths.links]
    sockets = [s for s in paths.unix_sockets if not any(_closes(paths, d, s) for d in denied)]
    marks: dict[Zone, Iterable[str]] = {
        Zone.PINNED: [path for path in with_parents(held) if within_any(path, roots)],
        Zone.LISTABLE: listable,
        Zone.SOCKET: [*sockets, *(f":{port}" for port in ports)],
        Zone.GIT_POINTER: _pointers(paths),
    }
    return [
        *(Step(Do.ZONE, zone, path) for path, zone in zones.items()),
        *(Step(Do.ZONE, mark, path) for mark, marked in marks.items() for path in marked),
        *_git_steps(paths),
    ]


def _only_lifts(paths: ResolvedPaths, root: str) -> bool:
    """Whether it is a file or a protected name in a writable folder, which may then be replaced."""
    folder, name = os.path.split(root)
    is_free = within_any(folder, paths.write) and not within_any(folder, paths.read_only)
    return is_free and (name in SETTINGS_NAMES or not os.path.isdir(root))


def _pointers(paths: ResolvedPaths) -> Iterator[str]:
    for git, tree in paths.working_trees.items():
        if paths.committable and git in paths.module_folders and within_any(tree, paths.write):
            yield f"{tree}/.git"


def _git_steps(paths: ResolvedPaths) -> Iterator[Step]:
    # Each folder comes after the one that holds it, with no other outermost one in between.
    for folder in sorted(paths.guarded.values(), key=lambda folder: folder.path.split("/")):
        flags = GitFlag.SHA256 if folder.hash_size == 32 else GitFlag(0)
        if folder.hides:
            flags |= GitFlag.HIDES
        is_outermost = folder.path not in paths.module_folders
        yield Step(Do.GIT_FOLDER, flags, folder.path, folder.path if is_outermost else "")
    if paths.guarded:
        table = names.FOR_COMMITS if paths.committable else names.FOR_LFS
        yield from (Step(Do.GIT_NAME, kind, pattern) for kind, pattern in table)


def closed(paths: ResolvedPaths) -> list[str]:
    """The denied paths, less those that are absent from a writable folder: they can be made."""
    return [
        path
        for path in paths.deny
        if path in paths.masks or path in paths.read_only or not within_any(path, paths.write)
    ]


def _closes(paths: ResolvedPaths, denied: str, path: str) -> bool:
    """An exception lifts only the denials that lie above it."""
    if not path.startswith(denied) or not within(path, denied):
        return False
    return not any(within(path, lifted) and within(lifted, denied) for lifted in paths.exceptions)
