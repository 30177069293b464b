/* Spares a watch from looking at each of its paths before each command. An event decides nothing:
 * it only sends the watches to look. A path for which events cannot be trusted is always looked at.
 *
 * All watches share one inotify instance, as a user may have few, and closing one takes
 * milliseconds. They also share its marks, which therefore go only all at once. */
#include "extension/private/events.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/statfs.h>
#include <unistd.h>

enum { MAX_MARKS = 1024 };
enum { MOVES = IN_MOVE_SELF | IN_DELETE_SELF | IN_ATTRIB };
enum { NAMES = IN_CREATE | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO };
enum { CONTENTS = IN_MODIFY | IN_CLOSE_WRITE };
enum { LAPSES = IN_MOVE_SELF | IN_DELETE_SELF | IN_IGNORED | IN_UNMOUNT | IN_Q_OVERFLOW };

/* Only this kernel changes them. The last is ZFS. */
static const unsigned LOCAL_FILE_SYSTEMS[] = {
    EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
    TMPFS_MAGIC,      OVERLAYFS_SUPER_MAGIC, 0x2fc12fc1,
};

static struct pollfd sources[] = {{-1, POLLIN, 0}, {-1, POLLPRI, 0}}; /* Inotify, and the mounts */
static struct event_counts counts = {1, 1};
static int first_mark = 1, last_mark; /* The kernel numbers them in order. */
static int subscribers, left; /* Those that go on, and those that have ended since the marks went. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* For all of those */

static pthread_mutex_t *take_lock(void) {
    if (pthread_mutex_lock(&lock))
        abort();
    return &lock;
}

static void release_lock(pthread_mutex_t **taken) {
    if (pthread_mutex_unlock(*taken))
        abort();
}

#define LOCK_UNTIL_RETURN() __attribute__((cleanup(release_lock))) pthread_mutex_t *taken = take_lock()

static bool open_sources(void) {
    if (sources[0].fd < 0)
        sources[0].fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (sources[1].fd < 0)
        sources[1].fd = open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
    return sources[0].fd >= 0 && sources[1].fd >= 0;
}

/* Whether a subscription may have lapsed. It reads no more than a full queue. */
static bool drain(void) {
    _Alignas(struct inotify_event) char buffer[16384];
    bool lapsed = false;
    for (int reads = 0; reads < 64; reads++) {
        ssize_t size = read(sources[0].fd, buffer, sizeof buffer);
        if (size <= 0)
            return lapsed || errno != EAGAIN;
        for (char *at = buffer; at < buffer + size;) {
            const struct inotify_event *event = (void *)at;
            lapsed |= (event->mask & LAPSES) != 0;
            at += sizeof *event + event->len;
        }
    }
    return true;
}

struct event_counts count_events(void) {
    LOCK_UNTIL_RETURN();
    int ready = poll(sources, 2, 0);
    if (ready) {
        counts.changes++;
        bool lapsed = sources[0].revents && drain();
        counts.renewals += lapsed || ready < 0 || sources[1].revents;
    }
    return counts;
}

/* Returns 0, or an errno. */
static int mark(const char *path, unsigned mask) {
    if (last_mark - first_mark >= MAX_MARKS)
        return ENOSPC;
    int number = inotify_add_watch(sources[0].fd, path, mask | IN_MASK_ADD | IN_DONT_FOLLOW);
    if (number < 0)
        return errno;
    last_mark = number > last_mark ? number : last_mark;
    struct statfs system;
    if (statfs(path, &system) < 0)
        return ENOTSUP;
    for (size_t i = 0; i < sizeof LOCAL_FILE_SYSTEMS / sizeof *LOCAL_FILE_SYSTEMS; i++)
        if ((unsigned)system.f_type == LOCAL_FILE_SYSTEMS[i])
            return 0;
    return ENOTSUP;
}

bool subscribe(const char *path, bool entries) {
    LOCK_UNTIL_RETURN();
    char folder[PATH_MAX];
    if (strlen(path) >= sizeof folder || !open_sources())
        return false;
    for (const char *end = path; end && end[1]; end = strchr(end + 1, '/')) {
        size_t length = end == path ? 1 : (size_t)(end - path);
        *(char *)mempcpy(folder, path, length) = '\0';
        if (mark(folder, IN_ONLYDIR | MOVES | (strchr(end + 1, '/') ? 0 : NAMES)))
            return false;
    }
    int error = mark(path, IN_ONLYDIR | MOVES | (entries ? NAMES : 0));
    if (error == ENOTDIR)
        error = mark(path, MOVES | CONTENTS);
    return !error || error == ENOENT;
}

void count_subscribers(int change) {
    LOCK_UNTIL_RETURN();
    subscribers += change;
    left += change < 0;
    bool is_crowded = last_mark - first_mark >= MAX_MARKS / 2;
    if (subscribers && !(is_crowded && left > subscribers))
        return;
    for (; first_mark <= last_mark; first_mark++)
        (void)inotify_rm_watch(sources[0].fd, first_mark); /* It fails for one that has gone. */
    left = 0;
    counts.changes++;
    counts.renewals++;
}
