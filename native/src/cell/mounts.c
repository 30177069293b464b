/* Bind mounts. The daemon sends resolved paths, and no link is followed here: a command may have
 * put one in the way since. */
#include <fcntl.h>
#include <limits.h>
#include <linux/mount.h>
#include <linux/openat2.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell.h"

int open_exactly(int folder, const char *path, int flags) {
    struct open_how how = {
        .flags = (uint64_t)(flags | O_NOFOLLOW | O_CLOEXEC),
        .resolve = RESOLVE_NO_SYMLINKS,
    };
    return (int)syscall(SYS_openat2, folder, path, &how, sizeof how);
}

static void set_flags(int mount, unsigned flags) {
    struct mount_attr change = {
        .attr_set = MOUNT_ATTR_NOSUID | (flags & MOUNT_READ_ONLY ? MOUNT_ATTR_RDONLY : 0) |
                    (flags & MOUNT_DEVICES ? 0 : MOUNT_ATTR_NODEV),
    };
    int scope = AT_EMPTY_PATH | (flags & MOUNT_RECURSIVE ? AT_RECURSIVE : 0);
    MUST(syscall(SYS_mount_setattr, mount, "", scope, &change, sizeof change));
}

void restrict_mount(const char *path, unsigned flags) {
    int mount = MUST(open_exactly(AT_FDCWD, path, O_PATH));
    set_flags(mount, flags);
    MUST(close(mount));
}

void make_mount_writable(const char *path) {
    struct mount_attr change = {.attr_clr = MOUNT_ATTR_RDONLY};
    MUST(syscall(SYS_mount_setattr, AT_FDCWD, path, 0, &change, sizeof change));
}

/* A detached copy of the mounts at and beneath `path`. */
int take_source(const char *path, unsigned flags) {
    int place = MUST(open_exactly(AT_FDCWD, path, O_PATH));
    int source = (int)MUST(syscall(SYS_open_tree, place, "",
                                   OPEN_TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE));
    MUST(close(place));
    set_flags(source, flags | MOUNT_RECURSIVE);
    return source;
}

int create_target(const char *path, bool is_folder) {
    char copy[PATH_MAX], *rest;
    REQUIRE(strlen(path) < sizeof copy);
    strcpy(copy, path);
    int at = MUST(open_exactly(AT_FDCWD, "/", O_PATH));
    for (char *name = strtok_r(copy, "/", &rest); name; name = strtok_r(NULL, "/", &rest)) {
        int next = open_exactly(at, name, O_PATH);
        if (next < 0 && errno == ENOENT) {
            int made = *rest || is_folder ? mkdirat(at, name, 0755) : mknodat(at, name, S_IFREG, 0);
            if (made < 0 && errno != EEXIST)
                die();
            next = open_exactly(at, name, O_PATH);
        }
        MUST(next);
        MUST(close(at));
        at = next;
    }
    return at;
}

/* Closes `source`. */
void bind_source(int source, const char *target, unsigned flags) {
    int place = open_exactly(AT_FDCWD, target, O_PATH);
    if (place < 0 && errno == ENOENT && flags & MOUNT_CREATE) {
        struct stat status;
        MUST(fstat(source, &status));
        place = create_target(target, S_ISDIR(status.st_mode));
    }
    MUST(place);
    MUST(syscall(SYS_move_mount, source, "", place, "",
                 MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH));
    MUST(close(place));
    MUST(close(source));
}
