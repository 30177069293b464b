"""Memory files and pidfds. `os` lacks them in a Python built for old systems, such as conda's."""

import os

from corral_native._core import lib


def memfd_create(name: str) -> int:
    return _checked(lib.open_memory_file(name.encode()))


def pidfd_open(pid: int) -> int:
    return _checked(lib.open_pidfd(pid))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(lib.signal_pidfd(pidfd, number))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
