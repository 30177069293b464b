#include "extension/inotify.h"

#include <errno.h>
#include <sys/inotify.h>

static int or_errno(int result) { return result < 0 ? -errno : result; }

int open_inotify(void) { return or_errno(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)); }

int add_inotify_watch(int fd, const char *path, unsigned mask) {
    return or_errno(inotify_add_watch(fd, path, mask));
}

int remove_inotify_watch(int fd, int watch) { return or_errno(inotify_rm_watch(fd, watch)); }
