"""Inotify, which `os` lacks, and memory files and pidfds, which it lacks in conda's Python."""

import os

from corral_native._core import lib


def memfd_create(name: str) -> int:
    return _checked(lib.open_memory_file(name.encode()))


def pidfd_open(pid: int) -> int:
    return _checked(lib.open_pidfd(pid))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(lib.signal_pidfd(pidfd, number))


def inotify_init() -> int:
    """The descriptor does not block."""
    return _checked(lib.open_inotify())


def inotify_add_watch(fd: int, path: bytes, mask: int) -> int:
    return _checked(lib.add_inotify_watch(fd, path, mask))


def inotify_rm_watch(fd: int, watch: int) -> None:
    _checked(lib.remove_inotify_watch(fd, watch))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
