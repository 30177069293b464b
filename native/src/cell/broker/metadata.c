/* Modes, owners, times, lengths and extended attributes. Landlock judges none of these on every
 * kernel, so where the broker enforces, it never lets one proceed. */
#include <fcntl.h>
#include <linux/limits.h>
#include <string.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <utime.h>

#include "broker.h"

enum { UNCHANGED = -10002 }; /* Succeed, and do nothing. */

/* Whoever has a plain file open for writing was found to have the right to change it. This spares
 * the calls that follow each file that `tar` or `cp -p` writes a walk through /proc. */
static bool is_being_written(const struct request *request, int number, struct place *place) {
    if (!broker.enforcing || !may_borrow() || (place->file = borrow_descriptor(request, number)) < 0)
        return false;
    int flags = fcntl(place->file, F_GETFL);
    place->borrowed = flags >= 0 && (flags & O_ACCMODE) != O_RDONLY &&
                      fstat(place->file, &place->status) == 0 && S_ISREG(place->status.st_mode);
    if (!place->borrowed)
        release_place(place);
    return place->borrowed;
}

/* What a call changes. A guarded git folder allows only some of the first two. */
struct change {
    mode_t *mode;
    bool times;
};

/* 0 if the broker may change the file at `path`. Otherwise the answer to the call. */
static long reach(const struct request *request, struct path_argument path, int flags,
                  struct change change, struct place *place) {
    if (!path.address && is_being_written(request, path.folder, place))
        return 0;
    unsigned how = (flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW) |
                   (flags & AT_EMPTY_PATH ? EMPTY_IS_FOLDER : 0);
    long error = path.address ? find_argument(request, path.folder, path.address, how, place)
                 : path.folder == AT_FDCWD ? -EFAULT
                                           : find(request, path.folder, "", EMPTY_IS_FOLDER, place);
    if (!error && place->file < 0)
        error = -ENOENT;
    if (!error && strchr(place->name, '/') && !S_ISDIR(place->status.st_mode) &&
        !S_ISLNK(place->status.st_mode))
        error = -ENOTDIR;
    enum zone zone = error ? ZONE_CLOSED : zone_of_place(place);
    if (zone == ZONE_GIT && (change.mode || change.times))
        return pin_for_metadata_in_git(request, place, change.mode);
    if (!error && !is_writable(zone)) {
        /* Its mode is right already, and a change would make it look like another terminal. */
        if (broker.enforcing && owns_terminal(place))
            return UNCHANGED;
        error = deny(request, DENIED_WRITE, place->path, EACCES);
    }
    return broker.enforcing ? error : PROCEED;
}

static long outcome(struct place *place, long answer) {
    if (!place->borrowed)
        return answer == UNCHANGED ? 0 : answer;
    /* Over a network, a write that failed is reported to whoever next closes the file. */
    long closed = or_errno(close(place->file));
    place->file = -1;
    return answer ?: closed;
}

long on_chmod(const struct request *request, struct path_argument path, int flags, mode_t mode) {
    SCOPED_PLACE(place);
    link_name name;
    long answer = reach(request, path, flags, (struct change){.mode = &mode}, &place);
    if (!answer && S_ISLNK(place.status.st_mode))
        answer = -EOPNOTSUPP;
    if (!answer)
        answer = or_errno(place.borrowed ? fchmod(place.file, mode)
                                         : chmod(name_descriptor(name, place.file), mode));
    return outcome(&place, answer);
}

long on_chown(const struct request *request, struct path_argument path, int flags, uid_t user,
              gid_t group) {
    SCOPED_PLACE(place);
    return outcome(&place, reach(request, path, flags, (struct change){0}, &place)
                               ?: or_errno(fchownat(place.file, "", user, group, AT_EMPTY_PATH)));
}

static long read_times(const struct request *request, uint64_t address, enum times_format format,
                       struct timespec times[2]) {
    if (!address) {
        times[0] = times[1] = (struct timespec){.tv_nsec = UTIME_NOW};
        return 0;
    }
    if (format == TIMESPECS)
        return read_memory(request, address, times, 2 * sizeof *times);
    struct timeval values[2] = {0};
    struct utimbuf seconds = {0};
    long error = format == TIMEVALS ? read_memory(request, address, values, sizeof values)
                                    : read_memory(request, address, &seconds, sizeof seconds);
    if (format == UTIMBUF)
        values[0].tv_sec = seconds.actime, values[1].tv_sec = seconds.modtime;
    for (int i = 0; i < 2; i++) {
        if (values[i].tv_usec < 0 || values[i].tv_usec >= 1000000)
            return -EINVAL;
        TIMEVAL_TO_TIMESPEC(&values[i], &times[i]);
    }
    return error;
}

long on_times(const struct request *request, struct path_argument path, int flags, uint64_t address,
              enum times_format format) {
    SCOPED_PLACE(place);
    struct timespec times[2];
    return outcome(&place, reach(request, path, flags, (struct change){.times = true}, &place)
                               ?: read_times(request, address, format, times)
                               ?: or_errno(utimensat(place.file, "", times, AT_EMPTY_PATH)));
}

long on_truncate(const struct request *request, struct path_argument path, off_t length) {
    SCOPED_PLACE(place);
    link_name name;
    return outcome(&place, reach(request, path, 0, (struct change){0}, &place)
                               ?: or_errno(truncate(name_descriptor(name, place.file), length)));
}

/* Landlock lets a file that it closes pass for writable. A program that asks first, as gpg does of
 * its keys, would go on to fail where it could have done without. So it hears what a read-only
 * mount would say. */
long on_access(const struct request *request, struct path_argument path, int mode) {
    SCOPED_PLACE(place);
    if (!broker.enforcing || !(mode & W_OK) || find_argument(request, path.folder, path.address, FOLLOW, &place) ||
        place.file < 0 || !S_ISREG(place.status.st_mode) || is_within(place.path, "/proc"))
        return PROCEED;
    enum zone zone = zone_of_place(&place);
    return zone == ZONE_READABLE || zone == ZONE_PROTECTED || copy_of(place.path) ? -EROFS : PROCEED;
}

/* Every form of these calls has the name second, then the value, its size and the flags. */
long on_xattr(const struct request *request, struct path_argument path, int flags, bool removing) {
    static char value[XATTR_SIZE_MAX];
    SCOPED_PLACE(place);
    link_name file;
    char name[XATTR_NAME_MAX + 1];
    long answer = reach(request, path, flags, (struct change){0}, &place)
                      ?: read_string(request, request->args[1], name, sizeof name);
    if (answer)
        return outcome(&place, answer == -ENAMETOOLONG ? -ERANGE : answer);
    name_descriptor(file, place.file);
    if (removing)
        return outcome(&place, or_errno(removexattr(file, name)));
    size_t size = request->args[3];
    answer = size > sizeof value ? -E2BIG : read_memory(request, request->args[2], value, size);
    return outcome(&place, answer ?: or_errno(setxattr(file, name, value, size, (int)request->args[4])));
}
