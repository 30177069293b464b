/* Puts a file in place whose contents decide what the user's git does.
 *
 * Checking a draft and then renaming it would prove nothing, as the command may still have it
 * open. So the broker copies it, checks the copy, and renames that.
 *
 * Git writes some such files in place, above all the state of a rebase, and the broker never sees
 * a `write` or a `close`. For those it hands out a pending file in memory, and installs that before
 * it answers the next call that could depend on it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include "common/git_index.h"
#include "guard.h"

enum { COPY_BYTES = 16 << 20, MAX_PENDING = 64 };

static struct pending {
    char *path;
    int file;
    struct caller writer;
    bool is_new; /* The real file was made empty, to be filled from this. */
} pending[MAX_PENDING];
static size_t pending_count;

/* Git has been told that it wrote the pending file. It hears of the error at its next change. */
static struct {
    pid_t process;
    long error;
} failure;

static pid_t last_to_sync;

/* GIT_ACCEPTED, GIT_UNCHANGED or a negative errno. The daemon may rewrite `file`. */
long ask_daemon(enum git_question question, pid_t keeper, const char *path, int file) {
    struct header header = {.type = MSG_GIT, .value = {question, as_the_cell_numbers(keeper)}};
    if (!send_on(CHANNEL, header, path, file, 0))
        return -EIO;
    ssize_t size = TEMP_FAILURE_RETRY(recv(CHANNEL, &header, sizeof header, 0));
    return size == sizeof header ? header.value[0] : -EIO;
}

/* With a `request`, it gives up if the caller is killed. */
static long copy(const struct request *request, int source, int target) {
    struct stat status;
    if (fstat(source, &status) < 0)
        return -errno;
    if (!request && status.st_size > COPY_BYTES)
        return -EFBIG;
    for (off_t at = 0; at < status.st_size;) {
        ssize_t count = sendfile(target, source, &at, COPY_BYTES);
        if (count <= 0)
            return or_errno(count);
        if (request && at < status.st_size && !is_waiting(request))
            return -ESRCH;
    }
    return 0;
}

struct mapping {
    char *data;
    size_t size;
};

static struct mapping map(int file) {
    struct stat status;
    if (file < 0 || fstat(file, &status) < 0)
        return (struct mapping){0};
    char *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    return data == MAP_FAILED ? (struct mapping){0} : (struct mapping){data, (size_t)status.st_size};
}

static void unmap(struct mapping *mapping) {
    if (mapping->data)
        MUST(munmap(mapping->data, mapping->size));
}

#define SCOPED_MAPPING __attribute__((cleanup(unmap))) struct mapping

/* Whether it is sound, and has the same gitlinks as the index that it replaces. */
static bool is_routine_index(int file, const struct git_entry *target) {
    size_t hash_size = hash_size_of(target->folder);
    SCOPED_FD current = openat(target->parent, target->base, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    SCOPED_MAPPING after = map(file);
    SCOPED_MAPPING before = map(current);
    if (target->folder->flags & GIT_HIDES || check_index(after.data, after.size, hash_size))
        return false;
    struct git_index new, old;
    open_index(&new, after.data, after.size, hash_size);
    open_index(&old, before.data, before.size, hash_size);
    while (next_gitlink(&new))
        if (!next_gitlink(&old) || strcmp(new.name, old.name))
            return false;
    return !next_gitlink(&old);
}

static bool is_object_id(int file, size_t hash_size) {
    char text[68] = "";
    ssize_t size = pread(file, text, sizeof text - 1, 0);
    size_t digits = strspn(text, "0123456789abcdef");
    return digits == 2 * hash_size && size == (ssize_t)digits + 1 && text[digits] == '\n';
}

/* A commit changes only the index and a ref, and so never waits for the daemon. */
static long judge(pid_t keeper, int file, const struct git_entry *target) {
    if (target->kind == GIT_REF && is_object_id(file, hash_size_of(target->folder)))
        return GIT_ACCEPTED;
    if (target->kind == GIT_INDEX && is_routine_index(file, target))
        return GIT_ACCEPTED;
    return ask_daemon(GIT_MAY_WRITE, keeper, target->path, file);
}

long on_fsync(const struct request *request) {
    last_to_sync = request->tid;
    return PROCEED;
}

/* Git compares the time of the index with that of each file, so the copy keeps it. */
static long finish_copy(const struct request *request, int file, const struct stat *original) {
    const struct timespec times[] = {original->st_atim, original->st_mtim};
    if (futimens(file, times) < 0 && errno != EPERM)
        return -errno;
    if (fchmod(file, (original->st_mode & 0664) | S_IRUSR) < 0 && errno != EPERM)
        return -errno; /* EPERM is from a file system that has no modes. */
    return request && request->tid == last_to_sync ? or_errno(fsync(file)) : 0;
}

static long install_for(const struct request *request, pid_t keeper, int source,
                        const struct git_entry *target) {
    struct stat original;
    if (fstat(source, &original) < 0)
        return -errno;
    if (!request)
        original.st_mode = target->exists ? target->status.st_mode : 0644;
    int root = target->folder->root;
    SCOPED_FD file = openat(root, own_file_name("new"), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0)
        return -errno;
    long result = copy(request, source, file) ?: judge(keeper, file, target)
                                              ?: finish_copy(request, file, &original);
    if (!result && renameat(root, own_file_name("new"), target->parent, target->base) == 0)
        return 0;
    result = result == GIT_UNCHANGED ? 0 : result ?: -errno;
    return unlinkat(root, own_file_name("new"), 0) < 0 ? result ?: -errno : result;
}

long install(const struct request *request, int source, const struct git_entry *target) {
    return install_for(request, caller_of(request).keeper, source, target);
}

/* The caller's descriptor holds a flock, which ends when its last copy is closed. `current` is the
 * file as it stands, or -1. */
long open_pending(const struct request *request, const char *path, int current, int flags, bool is_new) {
    if (pending_count == MAX_PENDING)
        return -EMFILE;
    SCOPED_FD file = memfd_create("git", MFD_CLOEXEC);
    if (file < 0)
        return -errno;
    long error = current < 0 || flags & O_TRUNC ? 0 : copy(NULL, current, file);
    link_name name;
    long theirs = error ?: or_errno(open(name_descriptor(name, file), flags));
    if (theirs < 0)
        return theirs;
    MUST(flock((int)theirs, LOCK_SH | LOCK_NB));
    pending[pending_count] = (struct pending){strdup(path), file, caller_of(request), is_new};
    if (!pending[pending_count++].path)
        die();
    file = -1;
    return theirs;
}

static long install_one(const struct pending *one) {
    /* A submodule's `.git` is never written, but git rewrites it with what it already holds. */
    if (!git_folder_of(one->path))
        return ask_daemon(GIT_MAY_WRITE, one->writer.keeper, one->path, one->file);
    SCOPED_ENTRY(target);
    long error = find_entry(one->path, &target);
    if (error == -ENOENT || (!error && !target.exists))
        return 0; /* It was removed while it was open. */
    if (error)
        return error;
    error = install_for(NULL, one->writer.keeper, one->file, &target);
    /* Git would die of some such files if they stayed empty. */
    if (error && one->is_new && !target.status.st_size && unlinkat(target.parent, target.base, 0) < 0)
        return -errno;
    return error;
}

void install_pending(void) {
    size_t kept = 0;
    for (struct pending *one = pending; one < pending + pending_count; one++) {
        if (flock(one->file, LOCK_EX | LOCK_NB) < 0) {
            pending[kept++] = *one;
            continue;
        }
        long error = install_one(one);
        if (error < 0)
            failure.process = one->writer.process, failure.error = error;
        close_scoped(&one->file);
        free(one->path);
    }
    pending_count = kept;
}

long take_failure(pid_t process) {
    long error = failure.process == process ? failure.error : 0;
    if (error)
        failure.error = 0;
    return error;
}
