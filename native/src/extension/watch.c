/* An inode's number can pass to the file that replaces it. Holding the file open prevents that, and
 * makes it quick to look at, but a repository with submodules has more paths than the daemon has
 * descriptors to spare. So past the first few, a path is known by its inode and its times. */
#include "extension/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "extension/private/events.h"

enum { MAX_PINS = 48 };
/* Subscribing costs as much as some tens of checks, so a brief session goes without. */
enum { CHECKS_BEFORE_SUBSCRIBING = 16 };

struct watched {
    const char *path; /* The key, which must come first. */
    struct watched *next;
    int pin; /* Or -1. */
    bool exists, entries;
    /* Its folder is watched, and any change to the name would show in that folder's time. */
    bool name_is_covered;
    const struct watched *folder; /* The one that holds it, if that is pinned. */
    bool settled;
    bool is_subscribed;
    struct statx status;
    char text[];
};

struct watch {
    struct watched *first;
    void *by_path;
    size_t pins;
    unsigned checks;            /* Since it last had subscriptions */
    struct event_counts seen;   /* At the last check that found no change, or zeros */
    bool has_subscribed, are_all_subscribed;
};

struct watch *watch_new(void) { return calloc(1, sizeof(struct watch)); }

static int by_path(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

static struct watched *find(const struct watch *watch, const char *path) {
    struct watched **found = tfind(&path, &watch->by_path, by_path);
    return found ? *found : NULL;
}

static int examine(int folder, const char *name, struct statx *status) {
    unsigned wanted = STATX_TYPE | STATX_INO | STATX_CTIME | STATX_BTIME;
    return statx(folder, name, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH | AT_NO_AUTOMOUNT, wanted, status);
}

/* A change soon after the last one may leave the same time: within a tick of the clock, or within
 * two seconds on a file system that keeps no fractions. */
static bool is_settled(struct statx_timestamp then) {
    struct timespec now;
    if (clock_gettime(CLOCK_REALTIME, &now) < 0)
        return false;
    double age = (double)(now.tv_sec - then.tv_sec) + ((double)now.tv_nsec - then.tv_nsec) / 1e9;
    return age > (then.tv_nsec ? 0.05 : 2.05);
}

static bool has_birth_time(const struct statx *status) { return status->stx_mask & STATX_BTIME; }

static int look_first(struct watch *watch, struct watched *item) {
    item->pin = open(item->path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (item->pin < 0)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : 0;
    if (examine(item->pin, "", &item->status) < 0)
        return errno;
    item->exists = true;
    item->settled = is_settled(item->status.stx_ctime);
    bool is_old = item->settled || (has_birth_time(&item->status) && is_settled(item->status.stx_btime));
    if (watch->pins < MAX_PINS || !is_old) {
        watch->pins++;
        return 0;
    }
    close(item->pin); /* Closing an O_PATH descriptor cannot fail. */
    item->pin = -1;
    return 0;
}

int watch_add(struct watch *watch, const char *path, bool entries) {
    watch->seen = (struct event_counts){0};
    struct watched *item = find(watch, path);
    if (item) {
        item->entries |= entries;
        return 0;
    }
    if (*path != '/')
        return EINVAL;
    if (!(item = calloc(1, sizeof *item + strlen(path) + 1)))
        return ENOMEM;
    memcpy(item->text, path, (size_t)(strrchr(path, '/') - path) ?: 1);
    const struct watched *folder = find(watch, item->text);
    item->path = strcpy(item->text, path);
    if (!tsearch(item, &watch->by_path, by_path)) {
        free(item);
        return ENOMEM;
    }
    item->entries = entries;
    item->name_is_covered = !path[1] || (folder && folder->entries && folder->settled);
    item->folder = folder && folder->pin >= 0 && S_ISDIR(folder->status.stx_mode) ? folder : NULL;
    item->next = watch->first;
    watch->first = item;
    return look_first(watch, item);
}

/* By the shortest way, as this is on every command's path. A change to the folder shows there. */
static int look(const struct watched *item, struct statx *now) {
    if (item->name_is_covered && item->pin >= 0)
        return examine(item->pin, "", now);
    if (item->folder)
        return examine(item->folder->pin, strrchr(item->path, '/') + 1, now);
    return examine(AT_FDCWD, item->path, now);
}

static bool differ(struct statx_timestamp one, struct statx_timestamp other) {
    return one.tv_sec != other.tv_sec || one.tv_nsec != other.tv_nsec;
}

static bool changed(const struct watched *item) {
    const struct statx *then = &item->status;
    if (item->name_is_covered && item->exists && !item->entries && S_ISDIR(then->stx_mode))
        return false;
    struct statx now;
    if (look(item, &now) < 0)
        return item->exists;
    if (!item->exists || now.stx_ino != then->stx_ino || now.stx_dev_major != then->stx_dev_major ||
        now.stx_dev_minor != then->stx_dev_minor)
        return true;
    if (item->pin < 0 && has_birth_time(then) && differ(now.stx_btime, then->stx_btime))
        return true;
    /* A file keeps its inode when it is rewritten (a .git pointer), or unlinked and linked again,
     * which drops its mount. */
    bool by_time = item->entries || !S_ISDIR(now.stx_mode) || (item->pin < 0 && !has_birth_time(then));
    return by_time && differ(now.stx_ctime, then->stx_ctime);
}

static void subscribe_all(struct watch *watch) {
    if (!watch->has_subscribed)
        count_subscribers(1);
    watch->has_subscribed = watch->are_all_subscribed = true;
    for (struct watched *item = watch->first; item; item = item->next) {
        item->is_subscribed = subscribe(item->path, item->entries);
        watch->are_all_subscribed &= item->is_subscribed;
    }
}

bool watch_changed(struct watch *watch) {
    struct event_counts now = count_events();
    bool is_quiet = now.changes == watch->seen.changes;
    if (is_quiet && watch->are_all_subscribed)
        return false;
    if (now.renewals != watch->seen.renewals) {
        if (++watch->checks < CHECKS_BEFORE_SUBSCRIBING) {
            now = (struct event_counts){0};
        } else {
            watch->checks = 0;
            subscribe_all(watch);
        }
    }
    watch->seen = (struct event_counts){0};
    for (const struct watched *item = watch->first; item; item = item->next)
        if (!(is_quiet && item->is_subscribed) && changed(item))
            return true;
    watch->seen = now;
    return false;
}

static void release(void *watched) {
    struct watched *item = watched;
    if (item->pin >= 0)
        close(item->pin);
    free(item);
}

void watch_free(struct watch *watch) {
    if (watch->has_subscribed)
        count_subscribers(-1);
    tdestroy(watch->by_path, release);
    free(watch);
}
