/* Files that read as a copy, where there is no mount to put one in their place.
 *
 * Landlock closes the real file, and the broker answers each open with a file in memory. `stat`
 * still finds the real one, and `cp` gives up on a file whose `fstat` tells of another inode.
 * Sending every `stat` here would slow each walk of a tree. So a copy gets one of a few high
 * descriptor numbers, and the filter sends only the `fstat` of those. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "broker.h"

#define NAME "corral-copy-"

static struct copy {
    char *path, *contents;
    size_t size;
} *copies;
static size_t count;

/* Takes over `contents`. */
void add_copy(const char *path, char *contents, size_t size) {
    if (!(copies = reallocarray(copies, count + 1, sizeof *copies)))
        die();
    copies[count] = (struct copy){strdup(path), contents, size};
    if (!copies[count++].path)
        die();
}

const struct copy *copy_of(const char *path) {
    for (const struct copy *copy = copies; copy < copies + count; copy++)
        if (!strcmp(copy->path, path))
            return copy;
    return NULL;
}

static bool is_free(pid_t tid, int number) {
    char name[48];
    struct stat status;
    snprintf(name, sizeof name, "%d/fd/%d", tid, number);
    return lstat(name, &status) < 0 && errno == ENOENT;
}

/* Closes `fd`. A caller that has nearly so many files open gets the usual number, as another of
 * its threads could take the high one first. */
static long give_high_number(const struct request *request, int fd, bool close_on_exec) {
    int number = COPY_DESCRIPTORS, end = COPY_DESCRIPTORS + COPY_DESCRIPTOR_COUNT;
    while (number < end && !is_free(request->tid, number))
        number++;
    if (number == end || !is_free(request->tid, COPY_DESCRIPTORS / 2) ||
        replace_descriptor(request, fd, number, close_on_exec) < 0)
        return respond_with_file(request, fd, close_on_exec);
    close_scoped(&fd);
    return number;
}

long open_copy(const struct request *request, const struct copy *copy, int flags) {
    if (flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if (flags & O_DIRECTORY)
        return -ENOTDIR;
    char name[48];
    snprintf(name, sizeof name, NAME "%td", copy - copies);
    SCOPED_FD file = memfd_create(name, MFD_CLOEXEC);
    if (file < 0)
        return -errno;
    if (write(file, copy->contents, copy->size) != (ssize_t)copy->size)
        return -ENOMEM;
    link_name link;
    int fd = open(name_descriptor(link, file), O_RDONLY | O_CLOEXEC);
    return fd < 0 ? -errno : give_high_number(request, fd, flags & O_CLOEXEC);
}

static const struct copy *copy_behind(pid_t tid, int number) {
    char name[48], target[64] = "";
    size_t index;
    snprintf(name, sizeof name, "%d/fd/%d", tid, number);
    if (readlink(name, target, sizeof target - 1) < 0 || sscanf(target, "/memfd:" NAME "%zu", &index) != 1)
        return NULL;
    return index < count ? &copies[index] : NULL;
}

/* For a copy's descriptor, the real file's status with the copy's size. */
long on_stat(const struct request *request, struct path_argument at, uint64_t into, bool extended) {
    char first = '\0';
    const struct copy *copy = count ? copy_behind(request->tid, at.folder) : NULL;
    if (!copy || (at.address && read_memory(request, at.address, &first, 1)) || first)
        return PROCEED;
    if (extended) {
        struct statx status;
        if (statx(AT_FDCWD, copy->path, AT_SYMLINK_NOFOLLOW, (unsigned)request->args[3], &status) < 0)
            return PROCEED;
        status.stx_size = copy->size;
        return write_memory(request, into, &status, sizeof status) ? 0 : PROCEED;
    }
    struct stat status;
    if (lstat(copy->path, &status) < 0)
        return PROCEED;
    status.st_size = (off_t)copy->size;
    return write_memory(request, into, &status, sizeof status) ? 0 : PROCEED;
}
