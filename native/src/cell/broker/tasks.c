/* What /proc says about a caller. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "broker.h"

/* The last number on a line of its status, or a negative errno. */
long read_status(pid_t tid, const char *field, int base) {
    char name[32], text[8192], label[32];
    snprintf(name, sizeof name, "%d/status", tid);
    SCOPED_FD fd = open(name, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    if (size < 0)
        return -errno;
    text[size] = '\0';
    /* The kernel escapes newlines in the one field that a process chooses, its name. */
    snprintf(label, sizeof label, "\n%s:", field);
    char *line = strstr(text, label);
    if (!line)
        return -ENOENT;
    *strchrnul(line + 1, '\n') = '\0';
    char *last = strrchr(line, '\t');
    return last ? strtol(last, NULL, base) : -ENOENT;
}

/* Beneath the builder come brokers, views, keepers and commands. `depth` is 1 to 3 for those
 * three, more for a command, and 0 for a process that is not the session's. */
pid_t keeper_of(pid_t pid, int *depth) {
    pid_t chain[3] = {0};
    for (*depth = 1; pid > 1 && *depth < 4096; ++*depth) {
        chain[2] = chain[1];
        chain[1] = chain[0];
        chain[0] = pid;
        if ((pid = (pid_t)read_status(pid, "PPid", 10)) == broker.builder)
            return chain[2];
    }
    *depth = 0;
    return 0;
}

/* Or a negative errno. The flags and the inode are those of one moment. */
long flags_of_descriptor(pid_t tid, int number, ino_t *inode) {
    char name[48], text[256] = "";
    snprintf(name, sizeof name, "%d/fdinfo/%d", tid, number);
    SCOPED_FD fd = open(name, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, text, sizeof text - 1) < 0)
        return -errno;
    unsigned flags;
    return sscanf(text, "pos: %*d flags: %o mnt_id: %*d ino: %lu", &flags, inode) == 2 ? (long)flags
                                                                                       : -EIO;
}

/* Reading the status would double the cost of creating a file. */
static struct {
    pid_t tid;
    mode_t umask;
} known[64];

mode_t umask_of(pid_t tid) {
    __auto_type slot = &known[(size_t)tid % COUNT(known)];
    if (slot->tid != tid) {
        long umask = read_status(tid, "Umask", 8);
        slot->tid = umask < 0 ? 0 : tid;
        slot->umask = umask < 0 ? 0077 : (mode_t)umask;
    }
    return slot->umask;
}

/* One task's, or with 0 everyone's, as threads share theirs. */
void forget_umasks(pid_t tid) {
    if (tid)
        known[(size_t)tid % COUNT(known)].tid = 0;
    else
        memset(known, 0, sizeof known);
}
