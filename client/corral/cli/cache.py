"""`corral cache`: the workspaces' caches. It needs no daemon."""

from argparse import Namespace
from datetime import datetime

from .. import _caches
from .._display import print_json, print_table, printable
from ..errors import CorralError


def _spelled(size: float) -> str:
    for unit in ("KiB", "MiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.0f} {unit}"
    return f"{size / 1024:.1f} GiB"


def _limit() -> int:
    try:
        return _caches.limit()
    except ValueError as error:
        raise CorralError("invalid_params", str(error)) from None


def _described(cache: _caches.Cache, size: int) -> dict[str, object]:
    return {**cache._asdict(), "bytes": size}


def _state(cache: _caches.Cache) -> str:
    if _caches.is_in_use(cache):
        return "in use"
    return "deleted" if cache.is_orphaned else "idle"


def show(options: Namespace) -> int:
    sizes, most = {cache: _caches.size_of(cache) for cache in _caches.find()}, _limit()
    if options.json:
        found = [
            _described(cache, size) | {"state": _state(cache)} for cache, size in sizes.items()
        ]
        print_json({"caches": found, "bytes": sum(sizes.values()), "limit": most})
        return 0
    if sizes:
        print_table(
            ["SIZE", "LAST USED", "STATE", "WORKSPACE"],
            (
                [
                    _spelled(size),
                    f"{datetime.fromtimestamp(cache.last_used):%Y-%m-%d %H:%M}",
                    _state(cache),
                    cache.workspace or f"unknown; the cache is {cache.path}",
                ]
                for cache, size in sizes.items()
            ),
        )
    print(f"The caches hold {_spelled(sum(sizes.values()))}, of at most {_spelled(most)}.")
    return 0


def prune(options: Namespace) -> int:
    most = 0 if options.all else _limit()
    sizes = {cache: _caches.size_of(cache) for cache in _caches.find()}
    removed = _caches.remove_orphans()
    removed += _caches.remove_beyond(most, {c: s for c, s in sizes.items() if c not in removed})
    freed = sum(sizes.get(cache, 0) for cache in removed)
    if options.json:
        print_json({"removed": [_described(c, sizes.get(c, 0)) for c in removed], "bytes": freed})
        return 0
    for cache in removed:
        print(f"removed the cache of {printable(cache.workspace or cache.path)}")
    print(f"{_spelled(freed)} were freed." if removed else "There is nothing to remove.")
    return 0
