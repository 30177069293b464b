/* Follows a caller's path as the kernel would, and pins what it leads to.
 *
 * The path that is judged is the kernel's own name for the pinned file, so no link and no `..` can
 * disguise it. */
#include <ctype.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "broker.h"

enum { MAX_LINKS = 40 };
static const char UNLINKED[] = " (deleted)";

const char *name_descriptor(link_name name, int fd) {
    snprintf(name, sizeof(link_name), "self/fd/%d", fd);
    return name;
}

void release_place(struct place *place) {
    close_scoped(&place->folder);
    close_scoped(&place->file);
    place->folder = place->file = -1;
}

static long name_of(int fd, char path[PATH_MAX]) {
    link_name name;
    snprintf(name, sizeof name, "%d", fd);
    ssize_t length = readlinkat(broker.descriptors, name, path, PATH_MAX);
    if (length < 0 || length == PATH_MAX)
        return length < 0 ? -errno : -ENAMETOOLONG;
    path[length] = '\0';
    return length;
}

static int open_callers(const struct request *request, int number) {
    char name[48];
    if (number == AT_FDCWD)
        snprintf(name, sizeof name, "%d/cwd", request->tid);
    else
        snprintf(name, sizeof name, "%d/fd/%d", request->tid, number);
    int fd = open(name, O_PATH | O_CLOEXEC);
    return fd >= 0 ? fd : errno == ENOENT ? -EBADF : -errno;
}

static const char *after(const char *path, const char *prefix) {
    return strncmp(path, prefix, strlen(prefix)) ? NULL : path + strlen(prefix);
}

/* To the broker, /proc/self is the broker. If `path` goes through one of the caller's own
 * descriptors, this gives its number and moves `path` past it. */
static bool names_descriptor(const struct request *request, const char **path, int *number) {
    static const char *const streams[] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    for (int fd = 0; fd < 3; fd++)
        if (!strcmp(*path, streams[fd]))
            return *number = fd, *path = "", true;
    char own[32];
    snprintf(own, sizeof own, "/proc/%d/", request->tid);
    const char *rest = after(*path, "/proc/self/") ?: after(*path, "/proc/thread-self/")
                                                   ?: after(*path, own);
    int used = 0;
    if (rest && is_within(rest, "cwd"))
        *number = AT_FDCWD, used = 3;
    else if (!(rest = rest ?: after(*path, "/dev/")) || !after(rest, "fd/") || !isdigit(rest[3]) ||
             sscanf(rest, "fd/%9d%n", number, &used) != 1 || (rest[used] && rest[used] != '/'))
        return false;
    *path = rest + used + strspn(rest + used, "/");
    return true;
}

/* `rest` may lie in `into`. */
static const char *as_caller(const struct request *request, const char *rest, char *into) {
    char own[32];
    size_t length = (size_t)sprintf(own, "/proc/%ld", read_status(request->tid, "Tgid", 10));
    memmove(into + length, rest, strlen(rest) + 1);
    return memcpy(into, own, length);
}

/* Takes over `file`. */
static long settle_on_file(int file, struct place *place) {
    place->file = file;
    place->name[0] = '\0';
    long length = name_of(file, place->path);
    if (length < 0)
        return length;
    size_t mark = sizeof UNLINKED - 1;
    place->unlinked = (size_t)length > mark && !strcmp(place->path + length - mark, UNLINKED);
    return or_errno(fstat(file, &place->status));
}

static int open_beneath(int folder, const char *path, int flags) {
    struct open_how how = {
        .flags = (uint64_t)(O_PATH | O_CLOEXEC | flags),
        .resolve = RESOLVE_NO_MAGICLINKS,
    };
    return (int)or_errno(syscall(SYS_openat2, folder, path, &how, sizeof how));
}

/* Pins the folder that holds the last part of `path`, and that part if it exists. Takes over
 * `start`, which is -1 for an absolute path. */
static long settle(int start, const char *path, struct place *place) {
    SCOPED_FD from = start;
    char folder[PATH_MAX];
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t begin = end;
    while (begin > 0 && path[begin - 1] != '/')
        begin--;
    if (end - begin > NAME_MAX)
        return -ENAMETOOLONG;
    snprintf(place->name, sizeof place->name, "%.*s", (int)(end - begin), path + begin);
    if (!*place->name || !strcmp(place->name, ".") || !strcmp(place->name, "..")) {
        int file = open_beneath(from, path, 0);
        return file < 0 ? file : settle_on_file(file, place);
    }

    snprintf(folder, sizeof folder, "%.*s", (int)begin, path);
    int pinned = begin ? open_beneath(from, folder, O_DIRECTORY) : from;
    if (pinned < 0)
        return pinned;
    if (!begin)
        from = -1;
    place->folder = pinned;
    long length = name_of(pinned, place->path);
    if (length < 0)
        return length;
    length -= length == 1;
    if (snprintf(place->path + length, PATH_MAX - (size_t)length, "/%s", place->name) >=
        PATH_MAX - length)
        return -ENAMETOOLONG;
    place->file = openat(pinned, place->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (place->file < 0)
        return errno == ENOENT ? 0 : -errno;
    return or_errno(fstat(place->file, &place->status));
}

static bool is_held(const struct request *request, int number, const struct place *place) {
    ino_t inode;
    long flags = flags_of_descriptor(request->tid, number, &inode);
    return flags >= 0 && !(flags & O_PATH) && inode == place->status.st_ino;
}

/* The kernel's rule against another user's link in a folder such as /tmp (fs.protected_symlinks). */
static bool is_planted(const struct place *link) {
    struct stat folder;
    if (link->status.st_uid == geteuid())
        return false;
    return fstat(link->folder, &folder) < 0 ||
           (folder.st_mode & S_ISVTX && folder.st_mode & S_IWOTH && folder.st_uid != link->status.st_uid);
}

/* `folder` is one of the caller's descriptors, or AT_FDCWD. 0, or a negative errno. A slash at
 * the end of `path` stays on the place's name, where the kernel gives it its meaning. */
long find(const struct request *request, int folder, const char *path, unsigned how,
          struct place *place) {
    if (!*path && !(how & EMPTY_IS_FOLDER))
        return -ENOENT;
    bool slashed = *path && path[strlen(path) - 1] == '/';
    char contents[PATH_MAX + 64];
    place->unlinked = place->held = false;
    for (int links = 0, start = -1; links <= MAX_LINKS; links++) {
        const char *rest = path;
        if (*path == '/' && names_descriptor(request, &rest, &folder) && (*rest || how & FOLLOW))
            path = rest;
        else if (broker.enforcing && is_within(path, "/proc/self"))
            path = as_caller(request, path + strlen("/proc/self"), contents);
        if (start < 0 && *path != '/' && (start = open_callers(request, folder)) < 0)
            return start;
        long error = *path ? settle(start, path, place) : settle_on_file(start, place);
        if (error || place->file < 0 || place->folder < 0 || !S_ISLNK(place->status.st_mode) ||
            !(how & FOLLOW) || is_within(place->path, "/proc")) {
            if (!error && slashed && place->folder >= 0)
                strcat(place->name, "/");
            place->held = !error && !*path && place->unlinked && is_held(request, folder, place);
            return error ?: is_waiting(request) ? 0 : -ESRCH;
        }
        if (is_planted(place))
            return -EACCES;
        ssize_t length = readlinkat(place->file, "", contents, PATH_MAX - 1);
        if (length <= 0)
            return -ENOENT;
        contents[length] = '\0';
        path = contents;
        start = *path == '/' ? -1 : place->folder;
        if (start >= 0)
            place->folder = -1;
        release_place(place);
        if (links == MAX_LINKS)
            close_scoped(&start);
    }
    return -ELOOP;
}

long find_argument(const struct request *request, int folder, uint64_t address, unsigned how,
                   struct place *place) {
    char path[PATH_MAX];
    return read_string(request, address, path, sizeof path) ?: find(request, folder, path, how, place);
}

/* The answer to a call whose path `find` could not follow, or 0 to leave it to the kernel. A missing
 * folder may be there by the time the kernel looks. Landlock or the read-only mount of a git folder
 * would then refuse the call, where git expects to try again. */
long if_missing(long error, const char *path) {
    bool is_refused = broker.enforcing || (broker.guarding && strstr(path, ".git/"));
    return error == -ENOENT && is_refused ? error : 0;
}

bool is_shared(const struct place *place) {
    return *place->path == '/' && zone_by_name(place->path) == ZONE_SHARED;
}

bool is_still_there(const struct place *place) {
    struct stat now;
    return lstat(place->path, &now) == 0 && now.st_ino == place->status.st_ino &&
           now.st_dev == place->status.st_dev;
}

/* In a second mount of it, `self` would be the broker. */
static bool is_another_proc(const struct place *place) {
    struct statfs system;
    return major(place->status.st_dev) == 0 && fstatfs(place->file, &system) == 0 &&
           system.f_type == PROC_SUPER_MAGIC;
}

static enum zone zone_by_path(const struct place *place) {
    if (!place->unlinked)
        return zone_of(place->path);
    /* A file may really have such a name, so both readings must allow it. */
    char before[PATH_MAX];
    snprintf(before, sizeof before, "%.*s", (int)(strlen(place->path) - strlen(UNLINKED)), place->path);
    enum zone was = zone_of(before);
    return is_writable(was) ? zone_of(place->path) : was;
}

enum zone zone_of_place(const struct place *place) {
    /* A pipe, a socket or a memory file, which only the session can have given the caller. */
    if (*place->path != '/' || (place->unlinked && after(place->path, "/memfd:") &&
                                place->status.st_nlink == 0))
        return ZONE_OWN;
    enum zone zone = zone_by_path(place);
    if (zone == ZONE_GIT && place->unlinked) /* The guard goes by names. */
        return ZONE_PROTECTED;
    if (place->file < 0 || (zone != ZONE_WRITABLE && zone != ZONE_PROTECTED))
        return zone;
    /* In a shared folder a free name is anyone's, but not the file that the host took from it. */
    if (is_shared(place) && !place->held && !is_still_there(place))
        return ZONE_CLOSED;
    return is_another_proc(place) ? ZONE_READABLE : zone;
}

bool is_writable(enum zone zone) {
    return zone == ZONE_WRITABLE || zone == ZONE_OWN;
}
