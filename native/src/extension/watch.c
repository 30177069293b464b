#include "extension/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct watched {
    struct watched *next;
    /* Held open so that the inode's number cannot pass to a replacement. -1 if absent. */
    int pin;
    bool entries;
    struct stat status;
    char path[];
};

struct watch {
    struct watched *first;
};

struct watch *watch_new(void) { return calloc(1, sizeof(struct watch)); }

int watch_add(struct watch *watch, const char *path, bool entries) {
    struct watched *item = calloc(1, sizeof *item + strlen(path) + 1);
    if (!item)
        return ENOMEM;
    strcpy(item->path, path);
    item->entries = entries;
    item->next = watch->first;
    watch->first = item;
    item->pin = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (item->pin < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : 0;
    return fstat(item->pin, &item->status) < 0 ? errno : 0;
}

static bool changed(const struct watched *item) {
    struct stat now;
    if (lstat(item->path, &now) < 0)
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
