/* Tracing what the masks of a view with namespaces stop. This only reports: the kernel denies.
 *
 * A mask stops the broker as it does the caller, so what lies behind one can never be pinned. Its
 * name is that of the mask, and the rest of the path as it was written. */
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>

#include "broker.h"

enum { MAX_LINKS = 40 };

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

void look_for_mask(const struct request *request, struct path_argument at, unsigned how,
                   enum denied operation) {
    char path[PATH_MAX];
    SCOPED_PLACE(place);
    if (read_string(request, at.address, path, sizeof path))
        return;
    long error = find(request, at.folder, path, how & FOLLOW, &place);
    if (error == -EACCES)
        report_masked(request, at.folder, path, operation);
    else if (!error && how & USES && is_mask(&place))
        deny(request, operation, place.path, EACCES);
}

void look_for_mask_at_open(const struct request *request, struct path_argument at, int flags) {
    bool writes = !(flags & O_PATH) && flags & (O_ACCMODE | O_CREAT | O_TRUNC);
    bool follows = !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
    look_for_mask(request, at, follows ? FOLLOW : 0, writes ? DENIED_WRITE : DENIED_READ);
}

/* Only a trace with namespaces sends this call. Its flags are in memory. */
long trace_openat2(const struct request *request) {
    struct open_how how;
    struct path_argument at = {(int)request->args[0], request->args[1]};
    if (read_memory(request, request->args[2], &how, sizeof how) || how.resolve & RESOLVE_IN_ROOT)
        return PROCEED;
    look_for_mask_at_open(request, at, (int)how.flags);
    return on_open(request, at.folder, at.address, (int)how.flags, (mode_t)how.mode);
}
