/* From Python, each of these system calls would cost as much again, and would wait for the
 * interpreter's lock afterwards. */
#include "extension/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct kernel_entry {
    uint64_t inode;
    int64_t offset;
    uint16_t length;
    uint8_t type;
    char name[];
};

_Static_assert(LISTING_ENTRIES * sizeof(struct kernel_entry) >= LISTING_BYTES, "room for each entry");

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static struct file_status reduced(const struct stat *status) {
    return (struct file_status){
        .mode = status->st_mode,
        .size = status->st_size,
        .inode = (int64_t)(status->st_ino & INT64_MAX),
        .modified = (int64_t)(nanoseconds(status->st_mtim) & INT64_MAX),
        .changed = (int64_t)nanoseconds(status->st_ctim),
        .links = (int64_t)status->st_nlink,
    };
}

static int look_at(int folder, const char *name, struct file_status *into) {
    struct stat status;
    *into = (struct file_status){0};
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -errno;
    *into = reduced(&status);
    return 0;
}

int list_folder(int folder, char *names, size_t *names_size, struct file_status *statuses) {
    _Alignas(struct kernel_entry) char buffer[LISTING_BYTES];
    char *end = names;
    int count = 0;
    while (!count) {
        long size = TEMP_FAILURE_RETRY(syscall(SYS_getdents64, folder, buffer, sizeof buffer));
        if (size <= 0)
            return size < 0 && errno != ENOENT ? -errno : 0; /* ENOENT: it has been removed. */
        for (long at = 0; at < size;) {
            const struct kernel_entry *entry = (const void *)(buffer + at);
            at += entry->length;
            if (!strcmp(entry->name, ".") || !strcmp(entry->name, ".."))
                continue;
            int error = look_at(folder, entry->name, &statuses[count++]);
            if (error)
                return error;
            end = stpcpy(end, entry->name) + 1;
        }
    }
    *names_size = (size_t)(end - names);
    return count;
}

/* Returns how many bytes it added, or -errno. */
static int64_t append(struct file_contents *contents, int file, size_t size) {
    size_t start = contents->size, end = start + size;
    if (end > contents->capacity) {
        size_t capacity = end > 2 * contents->capacity ? end : 2 * contents->capacity;
        uint8_t *larger = realloc(contents->data, capacity);
        if (!larger)
            return -ENOMEM;
        contents->data = larger;
        contents->capacity = capacity;
    }
    for (ssize_t count = 1; count && contents->size < end; contents->size += (size_t)count) {
        count = TEMP_FAILURE_RETRY(read(file, contents->data + contents->size, end - contents->size));
        if (count < 0)
            return -errno;
    }
    return (int64_t)(contents->size - start);
}

static int read_file(int folder, const char *name, int64_t most, struct file_contents *contents,
                     struct file_status *into, int64_t *length) {
    *into = (struct file_status){0};
    *length = -1;
    int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    /* A first read would otherwise write the inode. Only a file's owner may prevent that. */
    int file = openat(folder, name, flags | O_NOATIME);
    if (file < 0 && errno == EPERM)
        file = openat(folder, name, flags);
    if (file < 0 && (errno == EACCES || errno == EPERM))
        return look_at(folder, name, into);
    if (file < 0) /* It may have become a link or a socket. */
        return errno == ENOENT || errno == ELOOP || errno == ENXIO ? 0 : -errno;
    struct stat status;
    int error = fstat(file, &status) < 0 ? -errno : 0;
    if (!error)
        *into = reduced(&status);
    if (!error && S_ISREG(status.st_mode) && status.st_size <= most) {
        *length = append(contents, file, (size_t)status.st_size);
        error = *length < 0 ? (int)*length : 0;
    }
    return close(file) < 0 && !error ? -errno : error;
}

int read_files(int folder, const char *names, int count, int64_t most, int64_t budget, size_t enough,
               struct file_contents *contents, struct file_status *statuses, int64_t *lengths) {
    int done = 0;
    for (; done < count && (!done || contents->size < enough); done++, names += strlen(names) + 1) {
        int64_t room = budget - (int64_t)contents->size;
        int error = read_file(folder, names, room < most ? room : most, contents, &statuses[done], &lengths[done]);
        if (error)
            return error;
    }
    return done;
}

void release_contents(struct file_contents *contents) {
    free(contents->data);
    *contents = (struct file_contents){0};
}
