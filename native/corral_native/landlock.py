"""Landlock's rights, and which of them this kernel knows."""

from corral_native._core import lib

READ_FOLDER: int = lib.RIGHT_READ_DIR
READ: int = lib.RIGHT_EXECUTE | lib.RIGHT_READ_FILE | READ_FOLDER
WRITE_FILE: int = lib.RIGHT_WRITE_FILE | lib.RIGHT_TRUNCATE
USE_DEVICE: int = lib.RIGHT_READ_FILE | WRITE_FILE | lib.RIGHT_IOCTL_DEV
CONNECT: int = lib.RIGHT_RESOLVE_UNIX
WRITE: int = (
    WRITE_FILE
    | CONNECT
    | lib.RIGHT_REMOVE_DIR
    | lib.RIGHT_REMOVE_FILE
    | lib.RIGHT_MAKE_DIR
    | lib.RIGHT_MAKE_REG
    | lib.RIGHT_MAKE_SOCK
    | lib.RIGHT_MAKE_FIFO
    | lib.RIGHT_MAKE_SYM
    | lib.RIGHT_REFER
)

_NEWEST_RIGHT = {
    2: lib.RIGHT_REFER,
    3: lib.RIGHT_TRUNCATE,
    5: lib.RIGHT_IOCTL_DEV,
    9: lib.RIGHT_RESOLVE_UNIX,
}
_SCOPES: int = lib.SCOPE_ABSTRACT_SOCKET | lib.SCOPE_SIGNAL


def rights(abi: int) -> int:
    """Every right on files that `abi` has."""
    return int(max(right for since, right in _NEWEST_RIGHT.items() if since <= abi) * 2 - 1)


def scopes(abi: int) -> int:
    return _SCOPES if abi >= 6 else 0


def working_abi(at_most: int | None = None) -> int:
    """The newest ABI whose ruleset the kernel accepts, as backports claim more than they have.

    0 without Landlock.
    """
    abi = max(int(lib.landlock_abi()), 0)
    if at_most is not None:
        abi = min(abi, at_most)
    while abi >= 2 and lib.landlock_try(rights(abi), scopes(abi)) != 0:
        abi -= 1
    return abi
