#include "extension/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct watched {
    struct watched *next;
    /* Held open so that the inode's number cannot pass to a replacement. -1 if absent. */
    int pin;
    bool entries;
    /* Its folder is watched, and any change to the name would show in that folder's time. */
    bool name_is_covered;
    bool settled;
    const struct watched *folder; /* The one that holds it, if that is watched too. */
    struct stat status;
    char path[];
};

struct watch {
    struct watched *first;
};

struct watch *watch_new(void) { return calloc(1, sizeof(struct watch)); }

static struct watched *find(const struct watch *watch, const char *path, size_t length) {
    struct watched *item = watch->first;
    while (item && (strncmp(item->path, path, length) || item->path[length]))
        item = item->next;
    return item;
}

int watch_add(struct watch *watch, const char *path, bool entries) {
    struct watched *item = find(watch, path, strlen(path));
    if (item) {
        item->entries |= entries;
        return 0;
    }
    if (*path != '/')
        return EINVAL;
    if (!(item = calloc(1, sizeof *item + strlen(path) + 1)))
        return ENOMEM;
    strcpy(item->path, path);
    item->entries = entries;
    const struct watched *folder = find(watch, path, (size_t)(strrchr(path, '/') - path) ?: 1);
    item->name_is_covered = !path[1] || (folder && folder->entries && folder->settled);
    item->folder = folder && S_ISDIR(folder->status.st_mode) ? folder : NULL;
    item->next = watch->first;
    watch->first = item;
    item->pin = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (item->pin < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : 0;
    struct timespec now;
    if (clock_gettime(CLOCK_REALTIME, &now) < 0 || fstat(item->pin, &item->status) < 0)
        return errno;
    /* A change soon after the last one may leave the same time: within a tick of the clock, or
     * within two seconds on a file system that keeps no fractions. */
    const struct timespec *then = &item->status.st_ctim;
    double age = (double)(now.tv_sec - then->tv_sec) + (double)(now.tv_nsec - then->tv_nsec) / 1e9;
    item->settled = age > (then->tv_nsec ? 0.05 : 2.05);
    return 0;
}

/* By the shortest way, as this is on every command's path. A change to the folder shows there. */
static long look(const struct watched *item, bool covered, struct stat *now) {
    if (covered)
        return syscall(SYS_fstat, item->pin, now); /* The C library's would look up a name. */
    if (item->folder)
        return fstatat(item->folder->pin, strrchr(item->path, '/') + 1, now, AT_SYMLINK_NOFOLLOW);
    return lstat(item->path, now);
}

static bool changed(const struct watched *item) {
    struct stat now;
    bool covered = item->name_is_covered && item->pin >= 0;
    if (covered && !item->entries && S_ISDIR(item->status.st_mode))
        return false;
    if (look(item, covered, &now) < 0)
        return item->pin >= 0;
    const struct stat *then = &item->status;
    /* A file keeps its inode when it is rewritten (a .git pointer), or unlinked and linked again,
     * which drops its mount. */
    bool by_time = item->entries || !S_ISDIR(now.st_mode);
    return item->pin < 0 || now.st_dev != then->st_dev || now.st_ino != then->st_ino ||
           (by_time && (now.st_ctim.tv_sec != then->st_ctim.tv_sec ||
                        now.st_ctim.tv_nsec != then->st_ctim.tv_nsec));
}

bool watch_changed(const struct watch *watch) {
    for (const struct watched *item = watch->first; item; item = item->next)
        if (changed(item))
            return true;
    return false;
}

void watch_free(struct watch *watch) {
    for (struct watched *item = watch->first, *next; item; item = next) {
        next = item->next;
        if (item->pin >= 0)
            close(item->pin); /* Closing an O_PATH descriptor cannot fail. */
        free(item);
    }
    free(watch);
}
