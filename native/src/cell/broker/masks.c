/* Tracing what the masks of a view with namespaces stop. This only reports: the kernel denies.
 *
 * A mask stops the broker as it does the caller, so what lies behind one can never be pinned. Its
 * name is that of the mask, and the rest of the path as it was written. */
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/syscall.h>

#include "broker.h"

enum { MAX_LINKS = 40 };
enum { USES = 4 }; /* Beside FOLLOW: the call also fails on the mask itself. */

static bool is_mask(const struct place *place) {
    return place->file >= 0 && !(place->status.st_mode & 0777) &&
           zone_by_name(place->path) == ZONE_CLOSED;
}

/* A `..` might follow a link that is hidden, so only the mask is then named. */
static void append(char path[PATH_MAX], const char *rest) {
    size_t mask = strlen(path), end = mask;
    for (size_t size; rest += strspn(rest, "/"), (size = strcspn(rest, "/")); rest += size) {
        if ((size == 2 && !memcmp(rest, "..", 2)) || end + 1 + size >= PATH_MAX) {
            path[mask] = '\0';
            return;
        }
        if (size > 1 || *rest != '.')
            end += (size_t)sprintf(path + end, "/%.*s", (int)size, rest);
    }
}

/* Pins the longest start of `path` that can be reached, and gives the rest. It ends at a mask, or
 * at a link that leads behind one. */
static const char *reach_part(const struct request *request, int folder, const char *path,
                              struct place *place) {
    char start[PATH_MAX];
    for (size_t end = strlen(path);;) {
        while (end && path[end - 1] == '/')
            end--;
        snprintf(start, sizeof start, "%.*s", (int)end, path);
        long error = find(request, folder, start, EMPTY_IS_FOLDER, place);
        if (error != -EACCES || !end)
            return error || place->file < 0 ? NULL : path + end;
        release_place(place);
        while (end && path[end - 1] != '/')
            end--;
    }
}

/* For a path on which `find` gave EACCES. */
void report_masked(const struct request *request, int folder, const char *written,
                   enum denied operation) {
    char path[PATH_MAX], contents[PATH_MAX], next[3 * PATH_MAX];
    snprintf(path, sizeof path, "%s", written);
    for (int links = 0; links <= MAX_LINKS; links++) {
        SCOPED_PLACE(place);
        const char *rest = reach_part(request, folder, path, &place);
        if (!rest)
            return;
        if (is_mask(&place)) {
            append(place.path, rest);
            deny(request, operation, place.path, EACCES);
            return;
        }
        ssize_t size = readlinkat(place.file, "", contents, sizeof contents - 1);
        if (size <= 0) /* The host's own modes are in the way. */
            return;
        contents[size] = '\0';
        int above = *contents == '/' ? 0 : (int)(strlen(place.path) - strlen(place.name));
        if (snprintf(next, sizeof next, "%.*s%s%s", above, place.path, contents, rest) >= PATH_MAX)
            return;
        strcpy(path, next);
    }
}

static void look(const struct request *request, int folder, uint64_t address, unsigned how,
                 enum denied operation) {
    char path[PATH_MAX];
    SCOPED_PLACE(place);
    if (read_string(request, address, path, sizeof path))
        return;
    long error = find(request, folder, path, how & FOLLOW, &place);
    if (error == -EACCES)
        report_masked(request, folder, path, operation);
    else if (!error && how & USES && is_mask(&place))
        deny(request, operation, place.path, EACCES);
}

static long look_at_open(const struct request *request, int folder, uint64_t path, int flags) {
    bool names = flags & O_PATH, writes = !names && flags & (O_ACCMODE | O_CREAT | O_TRUNC);
    bool follows = !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
    look(request, folder, path, follows ? FOLLOW : 0, writes ? DENIED_WRITE : DENIED_READ);
    if (!names)
        on_open(request, folder, path, flags, 0);
    return PROCEED;
}

#define PATH(index, how, operation) look(r, AT_FDCWD, a[index], how, DENIED_##operation)
#define AT(index, how, operation) look(r, (int)a[index], a[index + 1], how, DENIED_##operation)
#define UNLESS_NOFOLLOW(index) (a[index] & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW)
#define IF_MODE(index) ((int)a[index] == F_OK ? 0 : USES)

/* PROCEED if that is all there is to do for the call, or UNJUDGED if it has a handler too. */
long watch_masks(const struct request *r) {
    const uint64_t *a = r->args;
    struct open_how how;
    switch (r->number) {
    case SYS_openat: return look_at_open(r, (int)a[0], a[1], (int)a[2]);
    case SYS_openat2:
        if (read_memory(r, a[2], &how, sizeof how) || how.resolve & RESOLVE_IN_ROOT)
            return PROCEED;
        return look_at_open(r, (int)a[0], a[1], (int)how.flags);
    case SYS_newfstatat: return AT(0, UNLESS_NOFOLLOW(3), READ), PROCEED;
    case SYS_statx: return AT(0, UNLESS_NOFOLLOW(2), READ), PROCEED;
    case SYS_faccessat: return AT(0, FOLLOW | IF_MODE(2), READ), PROCEED;
    case SYS_faccessat2: return AT(0, UNLESS_NOFOLLOW(3) | IF_MODE(2), READ), PROCEED;
    case SYS_readlinkat: return AT(0, 0, READ), PROCEED;
    case SYS_chdir: return PATH(0, FOLLOW | USES, READ), PROCEED;
    case SYS_statfs:
    case SYS_getxattr:
    case SYS_listxattr: return PATH(0, FOLLOW, READ), PROCEED;
    case SYS_lgetxattr:
    case SYS_llistxattr: return PATH(0, 0, READ), PROCEED;
    case SYS_inotify_add_watch:
        return PATH(1, USES | (a[2] & IN_DONT_FOLLOW ? 0 : FOLLOW), READ), PROCEED;

    case SYS_execve: PATH(0, FOLLOW, READ); break;
    case SYS_execveat: AT(0, UNLESS_NOFOLLOW(4), READ); break;
    case SYS_mkdirat:
    case SYS_mknodat:
    case SYS_unlinkat: AT(0, 0, REPLACE); break;
    case SYS_symlinkat: AT(1, 0, REPLACE); break;
    case SYS_linkat: AT(0, a[4] & AT_SYMLINK_FOLLOW ? FOLLOW : 0, READ), AT(2, 0, REPLACE); break;
    case SYS_renameat:
    case SYS_renameat2: AT(0, 0, REPLACE), AT(2, 0, REPLACE); break;
    case SYS_fchmodat: AT(0, FOLLOW, WRITE); break;
    case SYS_fchmodat2:
    case SYS_utimensat: AT(0, UNLESS_NOFOLLOW(3), WRITE); break;
    case SYS_fchownat: AT(0, UNLESS_NOFOLLOW(4), WRITE); break;
    case SYS_truncate:
    case SYS_setxattr:
    case SYS_removexattr: PATH(0, FOLLOW, WRITE); break;
    case SYS_lsetxattr:
    case SYS_lremovexattr: PATH(0, 0, WRITE); break;

#ifdef SYS_open /* Newer architectures have only the *at forms. */
    case SYS_open: return look_at_open(r, AT_FDCWD, a[0], (int)a[1]);
    case SYS_creat: return look_at_open(r, AT_FDCWD, a[0], O_CREAT | O_WRONLY | O_TRUNC);
    case SYS_stat: return PATH(0, FOLLOW, READ), PROCEED;
    case SYS_access: return PATH(0, FOLLOW | IF_MODE(1), READ), PROCEED;
    case SYS_lstat:
    case SYS_readlink: return PATH(0, 0, READ), PROCEED;

    case SYS_mkdir:
    case SYS_mknod:
    case SYS_unlink:
    case SYS_rmdir: PATH(0, 0, REPLACE); break;
    case SYS_symlink: PATH(1, 0, REPLACE); break;
    case SYS_link: PATH(0, 0, READ), PATH(1, 0, REPLACE); break;
    case SYS_rename: PATH(0, 0, REPLACE), PATH(1, 0, REPLACE); break;
    case SYS_chmod:
    case SYS_chown:
    case SYS_utime:
    case SYS_utimes: PATH(0, FOLLOW, WRITE); break;
    case SYS_lchown: PATH(0, 0, WRITE); break;
    case SYS_futimesat: AT(0, FOLLOW, WRITE); break;
#endif
    }
    return UNJUDGED;
}
