"""Files that commands read as a copy, such as settings with their secrets taken out.

A copy exists only in its view's memory, so nothing is left to clean up. With namespaces it is
mounted over the file. Without them the file is closed, and the broker opens the copy instead.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from corral_daemon.base.errors import shortage
from corral_daemon.local.sandbox.paths import ResolvedPaths, Walker, closed_by
from corral_daemon.policy.secrets.files import secret_values
from corral_native.cell import Do, Step

# Its copy holds nothing back, so the real file needs no closing.
ACCOUNTS = "/etc/passwd"
MAX_BYTES = 512 << 10
# All of a view's copies travel in one message, in hex.
_MAX_TOTAL_BYTES = 2 << 20


def show_copy(
    walker: Walker, path: str, origin: str, rewrite: Callable[[bytes], bytes | None]
) -> None:
    """Makes the file that `path` leads to read-only, and read as `rewrite` gives it.

    Where that gives None, the file stays as it is. So does one that the profile names for reading
    or writing, which is how a grant lifts a copy. A file that is too large to copy is closed.
    """
    paths = walker.paths
    target, mode = walker.follow(path)
    is_named = target in paths.read or target in paths.write
    if not stat.S_ISREG(mode) or is_named or target in paths.copies:
        return
    walker.watch.add(target)
    real = _read(target)
    contents = b"" if real is None else rewrite(real)
    if contents is None:
        return
    total = len(contents) + sum(map(len, paths.copies.values()))
    if real is None or total > _MAX_TOTAL_BYTES:
        paths.deny[target] = f"{origin}, and no copy of it could be made"
        paths.masks[target] = False
        paths.credentials.add(target)
    else:
        paths.copies[target] = contents
        paths.read_only[target] = origin


def secrets_in_files(paths: Iterable[str]) -> dict[str, str]:
    """Each value with the name of its file."""
    found: dict[str, str] = {}
    for path in paths:
        real = os.path.realpath(path)
        data = _read(real) if os.path.isfile(real) else None
        found |= dict.fromkeys(secret_values(data or b""), os.path.basename(path))
    return found


def _read(path: str) -> bytes | None:
    try:
        with open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            contents = file.read(MAX_BYTES + 1) or b""
    except OSError as error:
        if shortage(error):
            raise
        return None
    return contents if len(contents) <= MAX_BYTES else None


def drop_hidden(walker: Walker) -> None:
    """A copy opens nothing that is denied, or that a link leads to in the private home."""
    paths = walker.paths
    for path in list(paths.copies):
        if closed_by(paths, path) or walker.is_hidden(path):
            del paths.copies[path], paths.read_only[path]


def secret_originals(paths: ResolvedPaths) -> list[str]:
    return [path for path in paths.copies if path != ACCOUNTS]


def with_closed(paths: ResolvedPaths, originals: Collection[str]) -> ResolvedPaths:
    """As Landlock and the broker must see them where there are no mounts."""
    return replace(
        paths,
        deny=paths.deny | {path: paths.read_only[path] for path in originals},
        masks=paths.masks | dict.fromkeys(originals, False),
    )


def copy_steps(paths: ResolvedPaths) -> list[Step]:
    return [Step(Do.COPY, 0, path, contents.hex()) for path, contents in paths.copies.items()]
