"""The Landlock rules of a view."""

from collections.abc import Container, Iterable, Iterator, Mapping

from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.policy import defaults
from corral_native import landlock
from corral_native.cell import Broker, Do, Step

IN_GIT = landlock.READ | landlock.WRITE & ~landlock.CONNECT


def landlock_rules(found: Survey, private: Mapping[str, int], broker: Broker) -> list[Step]:
    """For a view whose mounts protect what lies in its writable folders."""
    settled = (*found.write, *defaults.PRIVATE_FOLDERS)
    denied = [path for path in found.deny if not within_any(path, settled)]
    return [
        *(
            Step(Do.ALLOW, _narrowed(p, allowed, found, broker), p)
            for p, allowed in private.items()
        ),
        *(Step(Do.ALLOW, landlock.READ | landlock.WRITE, root) for root in found.write),
        # For the broker, which shares the domain. To commands these are read-only mounts.
        *(Step(Do.ALLOW, IN_GIT, git) for git in found.git_folders if found.guarded),
        *(Step(Do.ALLOW, landlock.CONNECT, path) for path in found.unix_sockets),
        *(
            Step(Do.ALLOW, landlock.READ_FOLDER, root)
            for root in found.read
            if root in found.exceptions or not within_any(root, denied)
        ),
        *reading(found.read, denied, found.exceptions),
    ]


def ruleset(rules: Iterable[Step], abi: int) -> list[Step]:
    known = landlock.rights(abi)
    return [
        Step(Do.RULESET, known, "", "0"),
        *(Step(do, allowed & known, path, argument) for do, allowed, path, argument in rules),
    ]


def _narrowed(private: str, allowed: int, found: Survey, broker: Broker) -> int:
    """The rights on a private folder also reach what is mounted there from the host.

    A read-only mount stops neither `connect` nor a write to a FIFO.
    """
    if private not in defaults.PRIVATE_FOLDERS:
        return allowed
    shown = [
        root
        for root in found.read
        if within(root, private)
        and root != found.output_folder
        and not any(within(root, writable) for writable in found.write)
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
