"""The Landlock rules of a view.

Landlock only adds rights, to a folder and all beneath it. So a denied path is closed by giving the
right to each of its siblings, and to those of each folder above it.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.copies import secret_originals
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_home
from corral_daemon.policy import defaults
from corral_native import landlock
from corral_native.cell import Broker, Do, Step

IN_GIT = landlock.READ | landlock.WRITE & ~landlock.CONNECT


def behind_mounts(paths: ResolvedPaths, private: Mapping[str, int], broker: Broker) -> list[Step]:
    """For a view whose mounts protect what lies in its writable folders."""
    settled = (*paths.write, *defaults.PRIVATE_FOLDERS)
    # What the private home closes is not in the view at all.
    denied = [
        path
        for path in (*paths.deny, *secret_originals(paths))
        if not within_any(path, settled) and not private_home(paths, path)
    ]
    return [
        *(
            Step(Do.ALLOW, _narrowed(p, allowed, paths, broker), p)
            for p, allowed in private.items()
        ),
        *(Step(Do.ALLOW, landlock.READ | landlock.WRITE, root) for root in paths.write),
        # For the broker, which shares the domain. To commands these are read-only mounts.
        *(Step(Do.ALLOW, IN_GIT, git) for git in paths.git_folders if paths.guarded),
        *(Step(Do.ALLOW, landlock.CONNECT, path) for path in paths.unix_sockets),
        *(
            Step(Do.ALLOW, landlock.READ_FOLDER, root)
            for root in paths.read
            if root in paths.exceptions or not within_any(root, denied)
        ),
        *reading(paths.read, denied, paths.exceptions),
        # By now these names lead to the copies, so the real files get no rule.
        *(Step(Do.ALLOW, landlock.READ, path) for path in paths.copies),
    ]


def ruleset(rules: Iterable[Step], abi: int) -> list[Step]:
    known = landlock.rights(abi)
    return [
        Step(Do.RULESET, known, "", "0"),
        *(Step(do, allowed & known, path, argument) for do, allowed, path, argument in rules),
    ]


def _narrowed(private: str, allowed: int, paths: ResolvedPaths, broker: Broker) -> int:
    """The rights on a private folder also reach what is mounted there from the host.

    A read-only mount stops neither `connect` nor a write to a FIFO.
    """
    if private not in defaults.PRIVATE_FOLDERS:
        return allowed
    shown = [
        root
        for root in (*paths.read, *paths.private)
        if within(root, private)
        and root != paths.output_folder
        and not any(within(root, writable) for writable in paths.write)
    ]
    if private in shown:
        return landlock.READ
    if shown and Broker.CONNECTS not in broker:
        return allowed & ~landlock.CONNECT  # The view's own sockets need no right.
    return allowed


def reading(roots: Iterable[str], denied: list[str], exceptions: Container[str]) -> Iterator[Step]:
    """Denied paths are left out, rather than only masked.

    A running command then cannot read a credential that the host replaces or creates later. The
    folders on the way to them get no rule here, so cannot be listed.
    """
    for root in roots:
        if root not in exceptions and within_any(root, denied):
            continue
        beneath = [path for path in denied if path.startswith(root) and within(path, root)]
        if not beneath:
            yield Step(Do.ALLOW, landlock.READ, root)
        for folder, names in _left_out(root, beneath).items():
            yield Step(Do.ALLOW_CHILDREN, landlock.READ, folder, "/".join(sorted(names)))


def reading_around(
    private: list[str], roots: Collection[str], denied: list[str], exceptions: Container[str]
) -> Iterator[Step]:
    """As `reading`, but in a private folder only the roots that lie in it are open."""
    inside = [root for root in roots if within_any(root, private)]
    outside = [root for root in roots if root not in inside]
    yield from reading(outside, [*denied, *private], exceptions)
    yield from reading(inside, denied, exceptions)


def _left_out(root: str, denied: list[str]) -> dict[str, set[str]]:
    """For each folder on the way to a denied path, the entries that lead there."""
    names: dict[str, set[str]] = {}
    for path in denied:
        while path != root:
            path, _, name = path.rpartition("/")
            path = path or "/"
            seen = path in names
            names.setdefault(path, set()).add(name)
            if seen:
                break
    return {f: left for f, left in names.items() if not within_any(f, denied)}
