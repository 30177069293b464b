/* What the kernel says about a caller. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "broker.h"

enum { PIDFD_OF_THREAD = O_EXCL };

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
    return last ? (long)strtoul(last, NULL, base) : -ENOENT;
}

/* Beneath the builder come brokers, views, keepers and commands. `depth` is 1 to 3 for those
 * three, more for a command, and 0 for a process that is not the session's. */
pid_t keeper_of(pid_t pid, int *depth) {
    pid_t chain[3] = {0};
    *depth = 1;
    for (pid_t at = pid, steps = 0; at > 1 && steps < 4096; steps++, ++*depth) {
        chain[2] = chain[1];
        chain[1] = chain[0];
        chain[0] = at;
        if ((at = (pid_t)read_status(at, "PPid", 10)) == broker.builder)
            return *depth >= KEEPER_DEPTH ? chain[2] : 0;
        if ((at == -ENOENT || at == -ESRCH) && *depth > 1) /* An ancestor has just gone. */
            at = pid, *depth = 0;
    }
    *depth = 0;
    return 0;
}

pid_t as_the_cell_numbers(pid_t pid) {
    return pid > 0 && !broker.enforcing ? (pid_t)read_status(pid, "NSpid", 10) : pid;
}

static bool is_named(pid_t tid, const char *line) {
    char name[32], text[32] = "";
    snprintf(name, sizeof name, "%d/comm", tid);
    SCOPED_FD fd = open(name, O_RDONLY | O_CLOEXEC);
    return fd >= 0 && read(fd, text, sizeof text - 1) > 0 && !strcmp(text, line);
}

/* Any program can take the name, so this may decide only what is reported. */
bool is_git(pid_t tid) { return is_named(tid, "git\n"); }

/* A command that takes the name only puts itself out of the other commands' reach. */
bool is_file_server(pid_t pid) { return is_named(pid, FILE_SERVER_NAME "\n"); }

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

/* A container's own filter usually forbids it. */
bool may_borrow(void) {
    static int error;
    if (!error)
        error = syscall(SYS_pidfd_getfd, -1, 0, 0) < 0 ? errno : EBADF;
    return error == EBADF;
}

/* A copy of one of the caller's descriptors, at a fraction of the cost of going through /proc.
 * Before Linux 6.9, any thread but a process's first gets ESRCH. */
int borrow_descriptor(const struct request *request, int number) {
    static struct {
        pid_t tid;
        int pidfd;
    } callers[16];
    __auto_type slot = &callers[(size_t)request->tid % COUNT(callers)];
    if (slot->tid == request->tid) {
        int fd = (int)or_errno(syscall(SYS_pidfd_getfd, slot->pidfd, number, 0));
        if (fd != -ESRCH) /* Or else the number has passed to a new task. */
            return fd;
    }
    SCOPED_FD pidfd = (int)syscall(SYS_pidfd_open, request->tid, PIDFD_OF_THREAD);
    if (pidfd < 0)
        pidfd = (int)syscall(SYS_pidfd_open, request->tid, 0);
    if (pidfd < 0 || !is_waiting(request))
        return -ESRCH;
    int former = slot->tid ? slot->pidfd : -1;
    slot->tid = request->tid, slot->pidfd = pidfd, pidfd = former;
    return (int)or_errno(syscall(SYS_pidfd_getfd, slot->pidfd, number, 0));
}
