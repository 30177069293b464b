"""Notices that the host has replaced, created or removed a path."""

import os

from corral_native._core import ffi, lib


class Watch:
    """Holds descriptors for some of the paths, until it is closed."""

    def __init__(self) -> None:
        handle = lib.watch_new()
        if not handle:
            raise MemoryError
        self._handle = ffi.gc(handle, lib.watch_free)

    def add(self, path: str, *, entries: bool = False) -> None:
        """With `entries`, a change to what the folder holds counts too."""
        if self._handle is None:
            raise ValueError("the watch is closed")
        if error := lib.watch_add(self._handle, os.fsencode(path), entries):
            raise OSError(error, os.strerror(error), path)

    def changed(self) -> bool:
        return self._handle is None or bool(lib.watch_changed(self._handle))

    def close(self) -> None:
        if self._handle is not None:
            ffi.release(self._handle)
            self._handle = None
