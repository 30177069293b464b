"""The steps that put each private copy in place of its git folder."""

from collections.abc import Iterable, Iterator, Mapping

from corral_daemon.base.ostext import within
from corral_native.cell import Do, Mount, Step

# In the copy: the host's folder, read-only.
HOST_MOUNT = "corral-host"


def mount_copies(copies: Mapping[str, str], writable: Iterable[str]) -> Iterator[Step]:
    for folder, copy in copies.items():
        yield Step(Do.BIND, 0, folder, copy)
        yield Step(Do.BIND, Mount.READ_ONLY, f"{folder}/{HOST_MOUNT}", folder)
        for path in sorted(path for path in writable if within(path, folder)):
            yield Step(Do.BIND, 0, f"{folder}/{HOST_MOUNT}{path[len(folder) :]}", path)
