"""Limits on what a command may use, as people write them and as they are enforced."""

import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from corral_daemon.base.limits import MIB
from corral_daemon.base.settings import Table

MOST_TASKS = 1 << 22  # The kernel's own.

_UNITS = {
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("kMGT", 1)},
}
_SIZE = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_UNITS)})")
_SMALLEST = {"memory": 16 * MIB, "tmp": MIB}
_LARGEST = 1 << 60


class Limit(NamedTuple):
    name: str
    value: int
    origin: str
    is_cap: bool = False  # An administrator's: it lowers the value, and never raises it.


class LimitsTable(Table, frozen=True):
    memory: int | str | None = None
    processes: Annotated[int, Meta(ge=1, lt=MOST_TASKS)] | None = None
    cpu_seconds: Annotated[int, Meta(ge=1, le=_LARGEST)] | None = None
    tmp: int | str | None = None

    def __post_init__(self) -> None:
        list(self.entries(""))

    def entries(self, origin: str, *, caps: bool = False) -> Iterator[Limit]:
        for name in self.__struct_fields__:
            written = getattr(self, name)
            if written is not None:
                value = _size(name, written) if name in _SMALLEST else written
                yield Limit(name, value, f"{origin}: limits.{name}", caps)


def _size(name: str, written: int | str) -> int:
    found = _SIZE.fullmatch(written) if isinstance(written, str) else None
    if isinstance(written, int):
        size = written
    elif found:
        size = int(float(found[1]) * _UNITS[found[2]])
    else:
        raise ValueError(f"{name} must be bytes, or a size such as 512MiB or 4GB: {written!r:.60}")
    if not _SMALLEST[name] <= size <= _LARGEST:
        least = spelled(name, _SMALLEST[name])
        raise ValueError(f"{name} must be between {least} and 2^60 bytes: {written!r}")
    return size


def spelled(name: str, value: int) -> str:
    """The shortest exact way to write it in a profile."""
    if name not in _SMALLEST:
        return str(value)
    exact = [f"{value // size}{unit}" for unit, size in _UNITS.items() if value % size == 0]
    return min(exact, key=len, default=str(value))


class Limits(NamedTuple):
    memory: int
    processes: int
    cpu_seconds: int
    tmp: int

    def are_within(self, other: "Limits") -> bool:
        return all(ours <= theirs for ours, theirs in zip(self, other, strict=True))
