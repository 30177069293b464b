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
    MSG_OPEN,   /* use namespaces, descriptor limit, Landlock scopes; with namespaces the tmpfs
                   options, else the private folder if any; the reaper's socket, progress */
    MSG_VIEW,   /* ; ; the view's socket. The view answers, not the builder */
    MSG_SOCKET, /* family, type, an IPv4 address. Done: ; ; a socket in the cell's network. By its
                   type: for TCP, a name server's at the address, or one that hears refusals */
    MSG_RESIZE, /* ; the new options of the tmpfs behind /tmp and /dev/shm */

    /* To a view. */
    MSG_BUILD,  /* ; four strings for each step; enum build_descriptor.
                   With outlines, a first Done brings their folder */
    MSG_KEEPER, /* RLIMIT_NPROC; ; the keeper's socket. The keeper's Done: its pid; ; its pidfd */

    /* To the reaper. */
    MSG_TERMINATE, /* a keeper's pid, signal; ; its pidfd. Signals its tree, with no answer */
    MSG_SWEEP,     /* ticket. Done, with the ticket, once no orphan is left */

    /* To a keeper. */
    MSG_SPAWN,  /* enum spawn_mode, argc, umask, rows, columns; cwd, argv, environment;
                   stdout, stderr, stdin if any; or a terminal, if the daemon has opened one.
                   Done: ; ; the terminal's master, if any */
    MSG_SIGNAL, /* signal */

    /* From a keeper. */
    MSG_ALTERED, /* Something changed the keeper. Nothing was started, and it exits */
    MSG_EXITED,  /* exit code, whether the tree is empty, CPU ms, peak KiB, whether /tmp is
                    full (after a failure) */
    MSG_EMPTY,   /* As Exited. The last background process has gone */

    /* From a broker, which sends MSG_ALTERED to ask for a new view. */
    MSG_DENIED, /* enum denied, the keeper's pid, the system call, whether git made it; the target */
    MSG_GIT,    /* enum git_question, the keeper's pid; a path; a file, if the question has one.
                   Done: enum git_answer or a negative errno */
    MSG_HANDOVER, /* the keeper's pid; the address that a command connects to; a new socket. On that,
                     Done: 0 or an errno, and after 0 the broker's Done: ; ; the connection.
                     With no address, the new socket carries the command's lookups */

    /* To a file server. */
    MSG_FILE_OPEN,   /* flags, mode; path. Done: ; ; the file */
    MSG_FILE_MKDIR,  /* ; path */
    MSG_FILE_REMOVE, /* unlinkat's flags; path */
    MSG_FILE_RENAME, /* renameat2's flags; from, to */
};

enum spawn_mode {
    SPAWN_PIPES,
    SPAWN_BRIEFLY, /* Pipes. If the command is soon over, its Exited comes with no Done before it */
    SPAWN_TERMINAL,
    SPAWN_FILE_SERVER, /* Its one descriptor is the server's socket */
};

/* A third argument to prctl(PR_SET_DUMPABLE, 0). Without it a brokered filter ignores that call. */
enum { KEEPER_HIDES = 0x4b454550 };

/* The descriptor numbers that a broker gives to copies (cell/broker/copies.c). */
enum { COPY_DESCRIPTORS = 992, COPY_DESCRIPTOR_COUNT = 16 };

enum launch_stage { STAGE_SETUP, STAGE_CWD, STAGE_EXEC };

enum build_descriptor {
    BUILD_PROGRESS,
    BUILD_CALLS,     /* Seccomp programs: the calls that exist, */
    BUILD_ARGUMENTS, /* the arguments that are refused, */
    BUILD_NOTIFY,    /* and what goes to the broker. */
    BUILD_REPORTS,   /* The broker's socket */
};

/* A step is its type, a number, a path and an argument. Steps run in order. */
enum step_type {
    STEP_UNSHARE = 1,    /* Enter a mount namespace, and take the source of every later bind */
    STEP_RESTRICT_MOUNT, /* enum mount_flag, path */
    STEP_BIND,           /* enum mount_flag, target, source */
    STEP_TMPFS,          /* -, target, options */
    STEP_SYMLINK,        /* -, path, contents */
    STEP_COPY,           /* -, path, in hex what it is to read as. A mount, or else the broker's */
    STEP_OUTLINE,        /* -, folder. Done with the sources, so that a later bind can take it */
    STEP_ENTER,          /* The PID namespace, and a user namespace that owns none of the mounts */
    STEP_DROP,           /* Give up every capability, for good */
    STEP_RULESET,        /* Landlock rights to handle, -, scopes */
    STEP_ALLOW,          /* rights, path */
    STEP_ALLOW_CHILDREN, /* rights, folder, the names to leave out, joined by slashes */
    STEP_ALLOW_PROC,     /* rights, on the host's /proc */
    STEP_STAND_INS,      /* -, folder */
    STEP_ENFORCE,
    STEP_ZONE,           /* enum zone, path */
    STEP_GIT_FOLDER,     /* enum git_flag, path, the path again unless it lies in the last one */
    STEP_GIT_NAME,       /* enum git_kind, a pattern for names in a git folder */
    STEP_BROKER,         /* enum broker_flag, the private folder. The later steps run in a child */
    STEP_FILTER,         /* enum build_descriptor */
};

enum broker_flag {
    BROKER_ENFORCES = 1, /* There are no namespaces */
    BROKER_CONNECTS = 2, /* Landlock alone would not keep the host's sockets closed */
    BROKER_TRACES = 4,
    BROKER_GUARDS_GIT = 8,
    BROKER_ROUTES = 16, /* Programs that know no proxy have hosts to reach */
};

enum zone {
    /* A path and all beneath it. The deepest counts. */
    ZONE_CLOSED,
    ZONE_GIT,       /* A git folder, which only the git guard changes */
    ZONE_READABLE,
    ZONE_PROTECTED, /* Read-only, within a writable one */
    ZONE_WRITABLE,  /* Through the broker */
    ZONE_OWN,       /* Writable, and Landlock allows it too */
    ZONE_DEVICE,
    ZONE_SHARED,    /* The host's /tmp: only the session's own entries */
    /* Marks on one exact path. */
    ZONE_PINNED,   /* It may not be renamed or removed */
    ZONE_LISTABLE, /* Landlock allows its entries one by one, and not the folder */
    ZONE_SOCKET,   /* It, and what it holds, may be connected to. `:80` is a host's port */
    ZONE_GIT_POINTER, /* A submodule's `.git` file, which git may rewrite as it is */
};

/* What a command may do to a name in a guarded git folder. */
enum git_kind {
    GIT_CLOSED,  /* Only read it */
    GIT_FOLDER,  /* Make it a folder, and remove that when it is empty */
    GIT_PLAIN,   /* Anything, as a plain file: no contents could mislead git */
    GIT_LOG,     /* The same, but removing it takes the lock of its ref */
    GIT_DRAFT,   /* Create it, and then use it. So is NAME.lock, for any NAME that is not closed */
    GIT_OBJECT,  /* Add it from a draft */
    GIT_CHECKED, /* Replace it from a draft, if the daemon accepts the contents */
    GIT_REF,     /* The same, but an object's id needs no asking */
    GIT_INDEX,   /* The same, but a sound index with the same gitlinks needs no asking */
    GIT_STATE,   /* As GIT_CHECKED, and also write it in place */
    GIT_TODO,    /* The same, and the daemon says how it reads */
};

enum git_flag {
    GIT_SHA256 = 1,
    GIT_HIDES = 2, /* Its index may list denied files, so the daemon says how it reads */
};

enum git_question {
    GIT_MAY_WRITE,  /* With the new contents */
    GIT_MAY_REMOVE,
    GIT_READ,       /* With an empty file, to fill with what a command is to read */
};

enum git_answer {
    GIT_ACCEPTED,
    GIT_UNCHANGED, /* The real file is already right */
};

enum denied {
    DENIED_READ,
    DENIED_WRITE,
    DENIED_REPLACE, /* Making, removing or renaming it */
    DENIED_EXECUTE,
    DENIED_CONNECT,
    DENIED_SIGNAL,
    DENIED_IPC,
    DENIED_SYSCALL,
};

enum mount_flag {
    MOUNT_READ_ONLY = 1,
    MOUNT_DEVICES = 2,   /* Without this, device files on the mount do not work */
    MOUNT_CREATE = 4,    /* Make the target, which lies in a folder private to the cell */
    MOUNT_RECURSIVE = 8,
};
