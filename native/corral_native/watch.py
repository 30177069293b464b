"""Notices that the host has replaced, created or removed a path."""

import errno
import os

from corral_native._core import ffi, lib


class Watch:
    """Holds descriptors for some of the paths, until it is closed."""

    def __init__(self) -> None:
        handle = lib.watch_new()
        if not handle:
            raise MemoryError
        self._handle = ffi.gc(handle, lib.watch_free)

    def add(self, path: str, *, entries: bool = False, trust_time: bool = False) -> bool:
        """False if it has just found the path absent.

        With `entries`, a change to what the folder holds counts too. With `trust_time`, the paths
        in the folder are looked at again only once its time has moved.
        """
        if self._handle is None:
            raise ValueError("the watch is closed")
        options = entries * lib.WATCH_ENTRIES | trust_time * lib.WATCH_TRUSTS_TIME
        error = lib.watch_add(self._handle, os.fsencode(path), options)
        if error not in (0, errno.ENOENT):
            raise OSError(error, os.strerror(error), path)
        return not error

    def changed(self) -> bool:
        return self._handle is None or bool(lib.watch_changed(self._handle))

    def close(self) -> None:
        if self._handle is not None:
            ffi.release(self._handle)
            self._handle = None
