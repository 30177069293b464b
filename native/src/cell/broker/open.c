/* Opening files. */
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "broker.h"

enum { RACED = -10002, ATTEMPTS = 8 };

static bool changes(int flags) {
    return (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
}

/* Before ABI 3 Landlock judges truncation only as part of opening for writing. */
static long leave_to_landlock(int flags) {
    return flags & O_TRUNC && (flags & O_ACCMODE) == O_RDONLY && broker.enforcing ? -EACCES : PROCEED;
}

static long give(const struct request *request, long fd, int flags) {
    return fd < 0 ? fd : respond_with_file(request, (int)fd, flags & O_CLOEXEC);
}

static long reopen(int file, int flags, mode_t mode) {
    link_name name;
    int kept = flags & ~(O_NOFOLLOW | O_CREAT);
    return or_errno(open(name_descriptor(name, file), kept | O_CLOEXEC | O_NOCTTY, mode));
}

static long reopen_slowly(struct job *job) { return reopen(job->fds[0], job->number, 0); }

static long create(const struct request *request, struct place *place, int flags, mode_t mode) {
    adopt_umask(request);
    long fd = or_errno(openat(place->folder, place->name, flags | O_EXCL | O_CLOEXEC, mode));
    if (fd >= 0)
        claim_if_shared(place);
    return fd == -EEXIST && !(flags & O_EXCL) ? RACED : give(request, fd, flags);
}

static long perform(const struct request *request, struct place *place, int flags, mode_t mode) {
    if (place->file < 0)
        return flags & O_CREAT ? create(request, place, flags, mode) : -ENOENT;
    mode_t type = place->status.st_mode & S_IFMT;
    if (flags & O_CREAT && (flags & O_EXCL || type == S_IFDIR))
        return flags & O_EXCL ? -EEXIST : -EISDIR;
    if (type != S_IFDIR && (flags & O_DIRECTORY || strchr(place->name, '/')))
        return -ENOTDIR;
    if (type == S_IFLNK)
        return -ELOOP;
    if ((flags & O_TMPFILE) == O_TMPFILE)
        adopt_umask(request);
    if (type == S_IFREG || type == S_IFDIR) {
        /* Another process's lease would make this wait. */
        long fd = reopen(place->file, flags | O_NONBLOCK, mode);
        if (fd >= 0 && !(flags & O_NONBLOCK))
            MUST(fcntl((int)fd, F_SETFL, flags & (O_APPEND | O_DIRECT | O_NOATIME)));
        if (fd != -EWOULDBLOCK || flags & O_NONBLOCK)
            return give(request, fd, flags);
    } else if (flags & O_NONBLOCK || is_within(place->path, "/dev/pts")) {
        return give(request, reopen(place->file, flags, 0), flags);
    }
    struct job job = {*request, reopen_slowly, {place->file, -1}, flags, {0}, true, flags & O_CLOEXEC};
    place->file = -1;
    return run_aside(&job);
}

static long refuse(const struct request *request, const struct place *place, int flags) {
    bool creates = place->file < 0;
    if (creates ? !(flags & O_CREAT) : flags & O_CREAT && flags & O_EXCL)
        return creates ? -ENOENT : -EEXIST;
    return deny(request, creates || changes(flags) ? DENIED_WRITE : DENIED_READ, place->path, EACCES);
}

static long open_in_proc(const struct request *request, struct place *place, int flags) {
    SCOPED_FD file = find_in_proc(request, place, changes(flags));
    if (file == NOT_OF_A_PROCESS)
        return changes(flags) || place->file < 0 ? refuse(request, place, flags)
                                                 : perform(request, place, flags, 0);
    if (file < 0)
        return file == -ELOOP ? leave_to_landlock(flags) : file;
    return give(request, reopen(file, flags, 0), flags);
}

/* A terminal is known by its number and by when it was made, to one tick of the clock. If it could
 * be closed within that tick, the host's next terminal might look the same. */
static long open_terminal(struct job *job) {
    long master = or_errno(open("/dev/ptmx", (job->number & ~O_CREAT) | O_CLOEXEC | O_NOCTTY));
    if (master < 0)
        return master;
    struct timespec tick;
    MUST(clock_getres(CLOCK_REALTIME_COARSE, &tick));
    tick.tv_nsec *= 2;
    MUST(TEMP_FAILURE_RETRY(nanosleep(&tick, &tick)));
    claim_terminal((int)master);
    return master;
}

static long open_place(const struct request *request, struct place *place, int flags, mode_t mode) {
    bool writes = changes(flags) || (flags & O_CREAT && place->file < 0);
    enum zone zone = zone_of_place(place);
    if (zone == ZONE_GIT) {
        long answer = writes ? write_in_git(request, place, flags, mode) : read_in_git(request, place, flags);
        if (answer != UNJUDGED)
            return answer;
        zone = ZONE_PROTECTED;
    }
    if (writes && zone == ZONE_PROTECTED && has_zone(ZONE_GIT_POINTER, place->path))
        return write_git_pointer(request, place, flags);
    if (!broker.enforcing) {
        if (zone == ZONE_CLOSED ? writes || !has_zone(ZONE_LISTABLE, place->path)
                                : writes && !is_writable(zone) && zone != ZONE_DEVICE)
            refuse(request, place, flags);
        return PROCEED;
    }
    const struct copy *copy = zone == ZONE_CLOSED && !writes && place->file >= 0 ? copy_of(place->path) : NULL;
    if (copy)
        return open_copy(request, copy, flags);
    if (!writes && has_zone(ZONE_LISTABLE, place->path))
        return perform(request, place, flags, mode);
    if (zone != ZONE_CLOSED && is_within(place->path, "/proc"))
        return open_in_proc(request, place, flags);
    if (!strcmp(place->path, "/dev/ptmx") || !strcmp(place->path, "/dev/pts/ptmx"))
        return run_aside(
            &(struct job){*request, open_terminal, {-1, -1}, flags, {0}, true, flags & O_CLOEXEC});
    if (owns_terminal(place))
        return perform(request, place, flags, mode);
    if ((flags & O_TMPFILE) == O_TMPFILE && zone_by_name(place->path) == ZONE_SHARED)
        zone = ZONE_WRITABLE;
    /* A device file in a writable folder is the host's doing, and no way to its device. */
    if (place->file >= 0 && zone != ZONE_DEVICE &&
        (S_ISCHR(place->status.st_mode) || S_ISBLK(place->status.st_mode)))
        zone = ZONE_CLOSED;
    switch (zone) {
    case ZONE_WRITABLE:
        return perform(request, place, flags, mode);
    case ZONE_OWN:
    case ZONE_DEVICE:
        return leave_to_landlock(flags);
    case ZONE_PROTECTED:
        return writes ? refuse(request, place, flags) : perform(request, place, flags, mode);
    case ZONE_READABLE:
        return writes ? refuse(request, place, flags) : PROCEED;
    default:
        return refuse(request, place, flags);
    }
}

/* Most opens are of libraries and headers. A name cannot be trusted, but needs no trust here: all
 * that it decides is that Landlock judges the call, with no help from the broker. */
static bool landlock_suffices(const char *path, int flags) {
    if (!broker.enforcing && !broker.tracing) /* Only the git guard asks for these. */
        return changes(flags) || flags & O_CREAT ? is_within(path, "/dev") : !may_differ_for_commands(path);
    if (*path != '/' || strstr(path, "/..") || strstr(path, "//") || broker.tracing)
        return false;
    enum zone zone = zone_by_name(path);
    if (zone == ZONE_DEVICE)
        return true;
    if (zone != ZONE_READABLE || changes(flags) || flags & O_CREAT || is_within(path, "/proc") ||
        has_zone(ZONE_LISTABLE, path))
        return false;
    /* The system's own folders hold no link to the session's files, but for /etc/mtab. */
    return is_within(path, "/usr") || is_within(path, "/lib") || is_within(path, "/sys") ||
           !strcmp(path, "/etc/ld.so.cache");
}

/* Most other opens read a file in the workspace, by a path with no link in it. Such a name is the
 * real one, so it need not be pinned, and the kernel can do the opening. As above, all that a wrong
 * answer here could do is let Landlock judge the call. */
static bool is_plain_read(const struct request *request, int folder, const char *path, int flags) {
    if (!broker.enforcing || broker.tracing || changes(flags) || flags & O_CREAT || !*path ||
        (*path != '/' && folder != AT_FDCWD) || may_differ_for_commands(path))
        return false;
    char whole[PATH_MAX], cwd[32];
    ssize_t length = 0;
    if (*path != '/') {
        snprintf(cwd, sizeof cwd, "%d/cwd", request->tid);
        if ((length = readlink(cwd, whole, sizeof whole - 1)) <= 1)
            return false;
        whole[length++] = '/';
    }
    if ((size_t)length + strlen(path) >= sizeof whole)
        return false;
    strcpy(whole + length, path);
    if (*whole != '/' || strstr(whole, "/..") || strstr(whole, "//") || strstr(whole, "/./"))
        return false;
    enum zone zone = zone_by_name(whole);
    bool in_workspace = zone == ZONE_WRITABLE || zone == ZONE_PROTECTED || zone == ZONE_GIT;
    if (!in_workspace || lies_in_split_folder(whole))
        return false;
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_NO_SYMLINKS};
    SCOPED_FD file = (int)syscall(SYS_openat2, AT_FDCWD, whole, &how, sizeof how);
    if (file < 0)
        return errno == ENOENT;
    struct stat status;
    return fstat(file, &status) == 0 && (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode));
}

long on_open(const struct request *request, int folder, uint64_t address, int flags, mode_t mode) {
    char path[PATH_MAX];
    /* Landlock does not judge a file that is opened for neither reading nor writing. */
    if ((flags & O_ACCMODE) == O_ACCMODE && broker.enforcing)
        return -EACCES;
    if (flags & O_PATH || read_string(request, address, path, sizeof path) || landlock_suffices(path, flags) ||
        is_plain_read(request, folder, path, flags))
        return leave_to_landlock(flags);
    bool follows = !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
    long result = RACED;
    for (int attempt = 0; result == RACED && attempt < ATTEMPTS; attempt++) {
        SCOPED_PLACE(place);
        long error = find(request, folder, path, follows ? FOLLOW : 0, &place);
        if (!error && names_broker(path, &place))
            return -ENOENT;
        result = error ? if_missing(error, path) ?: leave_to_landlock(flags)
                       : open_place(request, &place, flags, mode);
    }
    return result == RACED ? -EAGAIN : result;
}
