/* What the daemon and the cell program say to each other, over SEQPACKET sockets.
 *
 * A message is a header, then NUL-terminated strings, with descriptors attached. Strings that
 * would not fit in a packet travel in a memory file, attached last. */
#pragma once
#include <stdint.h>

struct header {
    uint16_t type;
    uint16_t strings_in_file;
    int32_t value[5];
};

enum {
    MAX_INLINE_STRINGS = 65536,
    MAX_STRINGS = 8388608,
    MAX_DESCRIPTORS = 8,
};

/* Each line: values; strings; descriptors. */
enum message_type {
    /* From anyone. */
    MSG_DONE = 1, /* as the request says */
    MSG_FAILED,   /* errno, enum launch_stage; what failed */

    /* To the builder. */
    MSG_OPEN,   /* use namespaces, descriptor limit; tmpfs options; reaper's socket, progress */
    MSG_VIEW,   /* ; ; the view's socket. The view answers, not the builder */
    MSG_SOCKET, /* family. Done: ; ; a TCP socket in the cell's network */

    /* To a view. */
    MSG_BUILD,  /* ; four strings for each step; progress, then those that steps use */
    MSG_KEEPER, /* ; ; the keeper's socket. The keeper's Done: its pid; ; its pidfd */

    /* To the reaper. */
    MSG_TERMINATE, /* a keeper's pid; ; its pidfd. Sends SIGTERM to its tree, with no answer */
    MSG_SWEEP,     /* ticket. Done, with the ticket, once no orphan is left */

    /* To a keeper. */
    MSG_SPAWN,  /* enum spawn_mode, argc, umask, rows, columns; cwd, argv, environment;
                   stdout, stderr, stdin if any. Done: ; ; the terminal's master, if any */
    MSG_SIGNAL, /* signal */

    /* From a keeper. */
    MSG_ALTERED, /* Something changed the keeper. Nothing was started, and it exits */
    MSG_EXITED,  /* exit code, whether the tree is empty, CPU ms, peak KiB */
    MSG_EMPTY,   /* The last background process has gone */

    /* To a file server. */
    MSG_FILE_OPEN,   /* flags, mode; path. Done: ; ; the file */
    MSG_FILE_MKDIR,  /* ; path */
    MSG_FILE_REMOVE, /* unlinkat's flags; path */
    MSG_FILE_RENAME, /* renameat2's flags; from, to */
};

enum spawn_mode {
    SPAWN_PIPES,
    SPAWN_TERMINAL,
    SPAWN_FILE_SERVER, /* Its one descriptor is the server's socket */
};

enum launch_stage { STAGE_SETUP, STAGE_CWD, STAGE_EXEC };

/* A step is its type, a number, a path and an argument. Steps run in order. */
enum step_type {
    STEP_UNSHARE = 1,    /* Enter the namespaces, and take the source of every later bind */
    STEP_RESTRICT_MOUNT, /* enum mount_flag, path */
    STEP_BIND,           /* enum mount_flag, target, source */
    STEP_TMPFS,          /* -, target, options */
    STEP_SYMLINK,        /* -, path, contents */
    STEP_ENTER_USER,     /* A child user namespace, which owns none of the mounts */
    STEP_DROP,           /* Give up every capability, for good */
    STEP_RULESET,        /* Landlock rights to handle, -, scopes */
    STEP_ALLOW,          /* rights, path */
    STEP_ALLOW_CHILDREN, /* rights, folder, the names to leave out, joined by slashes */
    STEP_ENFORCE,
    STEP_FILTER,         /* Load the seccomp program in the next descriptor */
};

enum mount_flag {
    MOUNT_READ_ONLY = 1,
    MOUNT_DEVICES = 2,   /* Without this, device files on the mount do not work */
    MOUNT_CREATE = 4,    /* Make the target, which lies in a folder private to the cell */
    MOUNT_RECURSIVE = 8,
};
