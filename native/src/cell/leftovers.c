/* What a session with no namespaces leaves on the host: its private folder, and all that its
 * brokers claimed in shared places (broker/registry.c). The reaper removes it, even when the
 * daemon has been killed. Whatever cannot be removed stays. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cell.h"

enum { MAX_DEPTH = 64 };

/* Inode numbers are reused, so the time of birth counts too where there is one. */
bool identify_file(int folder, const char *name, char *identity, size_t size) {
    struct statx status;
    if (statx(folder, name, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH, STATX_INO | STATX_BTIME,
              &status) < 0)
        return false;
    bool born = status.stx_mask & STATX_BTIME;
    snprintf(identity, size, "%llu:%lld.%u", status.stx_ino, born ? status.stx_btime.tv_sec : 0,
             born ? status.stx_btime.tv_nsec : 0);
    return true;
}

static DIR *list(int folder, const char *name) {
    int fd = openat(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (fd >= 0 && !listing)
        die();
    return listing;
}

static const char *next_name(DIR *listing) {
    for (struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            return entry->d_name;
    return NULL;
}

/* True if anything was removed or moved. What lies too deep moves up to `top`, for a later pass. */
static bool remove_tree(int folder, const char *name, int top, int depth) {
    static unsigned moved;
    if (unlinkat(folder, name, 0) == 0)
        return true;
    if (errno != EISDIR || fchmodat(folder, name, 0700, 0) < 0)
        return false;
    if (depth == MAX_DEPTH) {
        char nearer[32];
        snprintf(nearer, sizeof nearer, ".deep-%u", moved++);
        return renameat2(folder, name, top, nearer, RENAME_NOREPLACE) == 0;
    }
    DIR *listing = list(folder, name);
    bool progress = false;
    if (!listing)
        return false;
    for (const char *child; (child = next_name(listing));)
        progress |= remove_tree(dirfd(listing), child, depth ? top : dirfd(listing), depth + 1);
    MUST(closedir(listing));
    return unlinkat(folder, name, AT_REMOVEDIR) == 0 || progress;
}

static void remove_all(int folder, const char *name) {
    while (remove_tree(folder, name, -1, 0))
        continue;
}

static void remove_claimed_files(int claims, const char *kind, const char *shared) {
    DIR *claimed = list(claims, kind);
    if (!claimed)
        return;
    int folder = MUST(open(shared, O_PATH | O_CLOEXEC));
    for (const char *name; (name = next_name(claimed));) {
        char then[64] = "", now[64];
        if (readlinkat(dirfd(claimed), name, then, sizeof then - 1) > 0 &&
            identify_file(folder, name, now, sizeof now) && !strcmp(then, now))
            remove_all(folder, name);
    }
    MUST(close(folder));
    MUST(closedir(claimed));
}

static int remove_memory(int id) { return shmctl(id, IPC_RMID, NULL); }
static int remove_semaphores(int id) { return semctl(id, 0, IPC_RMID); }
static int remove_queue(int id) { return msgctl(id, IPC_RMID, NULL); }

static void remove_claimed_objects(int claims, const char *kind, int (*remove)(int id)) {
    DIR *claimed = list(claims, kind);
    if (!claimed)
        return;
    for (const char *name; (name = next_name(claimed));)
        if (remove(atoi(name)) < 0)
            continue; /* The session removed it itself. */
    MUST(closedir(claimed));
}

void remove_leftovers(const char *private_folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/claims", private_folder);
    int claims = open(path, O_PATH | O_CLOEXEC);
    if (claims >= 0) {
        remove_claimed_files(claims, "tmp-file", "/tmp");
        remove_claimed_files(claims, "shm-file", "/dev/shm");
        remove_claimed_objects(claims, "shm", remove_memory);
        remove_claimed_objects(claims, "sem", remove_semaphores);
        remove_claimed_objects(claims, "msg", remove_queue);
        MUST(close(claims));
    }
    remove_all(AT_FDCWD, private_folder);
}
