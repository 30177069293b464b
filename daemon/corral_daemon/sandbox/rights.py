"""The Landlock rules of a view."""

import os
from collections.abc import Iterator, Mapping

from corral_daemon.base.ostext import within
from corral_daemon.sandbox import defaults
from corral_daemon.sandbox.survey import Survey
from corral_native import landlock
from corral_native.cell import Do, Step


def landlock_steps(found: Survey, private: Mapping[str, int], abi: int) -> list[Step]:
    known = landlock.rights(abi)
    rules = [
        *(
            Step(Do.ALLOW, _narrowed(path, allowed, found), path)
            for path, allowed in private.items()
        ),
        *(Step(Do.ALLOW, landlock.READ | landlock.WRITE, root) for root in found.write),
        *(Step(Do.ALLOW, landlock.READ | landlock.WRITE, git) for git in found.git_copies),
        *(Step(Do.ALLOW, landlock.CONNECT, path) for path in found.unix_sockets),
        *_reading(found),
    ]
    return [
        Step(Do.RULESET, known, "", "0"),
        *(Step(do, allowed & known, path, argument) for do, allowed, path, argument in rules),
        Step(Do.ENFORCE),
    ]


def _narrowed(private: str, allowed: int, found: Survey) -> int:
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
    # The view's own sockets need no right.
    return allowed & ~landlock.CONNECT if shown else allowed


def _reading(found: Survey) -> Iterator[Step]:
    """Denied paths are left out, rather than only masked.

    A running command then cannot read a credential that the host replaces or creates later.
    """
    settled = (*found.write, *defaults.PRIVATE_FOLDERS)
    denied = [path for path in found.deny if not any(within(path, root) for root in settled)]
    for root in found.read:
        if root not in found.exceptions and any(within(root, path) for path in denied):
            continue
        beneath = [path for path in denied if within(path, root)]
        if not beneath:
            yield Step(Do.ALLOW, landlock.READ, root)
            continue
        yield Step(Do.ALLOW, landlock.READ_FOLDER, root)
        for folder, names in _left_out(root, beneath).items():
            yield Step(Do.ALLOW_CHILDREN, landlock.READ, folder, "/".join(sorted(names)))


def _left_out(root: str, denied: list[str]) -> dict[str, set[str]]:
    """For each folder on the way to a denied path, the entries that lead there."""
    names: dict[str, set[str]] = {}
    for path in denied:
        while path != root:
            path, name = os.path.split(path)
            seen = path in names
            names.setdefault(path, set()).add(name)
            if seen:
                break
    return {f: left for f, left in names.items() if not any(within(f, path) for path in denied)}
