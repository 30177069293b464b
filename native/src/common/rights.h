/* Landlock's rights on files, and its scopes. */
#pragma once

enum landlock_right {
    RIGHT_EXECUTE = 0x1,
    RIGHT_WRITE_FILE = 0x2,
    RIGHT_READ_FILE = 0x4,
    RIGHT_READ_DIR = 0x8,
    RIGHT_REMOVE_DIR = 0x10,
    RIGHT_REMOVE_FILE = 0x20,
    RIGHT_MAKE_CHAR = 0x40,
    RIGHT_MAKE_DIR = 0x80,
    RIGHT_MAKE_REG = 0x100,
    RIGHT_MAKE_SOCK = 0x200,
    RIGHT_MAKE_FIFO = 0x400,
    RIGHT_MAKE_BLOCK = 0x800,
    RIGHT_MAKE_SYM = 0x1000,
    RIGHT_REFER = 0x2000,         /* ABI 2 */
    RIGHT_TRUNCATE = 0x4000,      /* ABI 3 */
    RIGHT_IOCTL_DEV = 0x8000,     /* ABI 5 */
    RIGHT_RESOLVE_UNIX = 0x10000, /* ABI 9 */
};

enum landlock_scope { SCOPE_ABSTRACT_SOCKET = 1, SCOPE_SIGNAL = 2 }; /* ABI 6 */
