/* Reading a caller's arguments, and answering it. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "broker.h"

enum { PAGE = 4096 };

long read_memory(const struct request *request, uint64_t address, void *into, size_t size) {
    struct iovec here = {into, size}, there = {(void *)(uintptr_t)address, size};
    ssize_t count = size ? process_vm_readv(request->tid, &here, 1, &there, 1, 0) : 0;
    return count < 0 ? -errno : (size_t)count < size ? -EFAULT : 0;
}

/* The string may end just before a page that is not mapped, so no read crosses into the next. */
long read_string(const struct request *request, uint64_t address, char *into, size_t size) {
    for (size_t have = 0, want = 256; have < size; have += want, want = PAGE) {
        size_t in_page = PAGE - (address + have) % PAGE;
        want = want < in_page ? want : in_page;
        want = want < size - have ? want : size - have;
        long error = read_memory(request, address + have, into + have, want);
        if (error || memchr(into + have, '\0', want))
            return error;
    }
    return -ENAMETOOLONG;
}

bool write_memory(const struct request *request, uint64_t address, void *from, size_t size) {
    struct iovec here = {from, size}, there = {(void *)(uintptr_t)address, size};
    return is_waiting(request) &&
           process_vm_writev(request->tid, &here, 1, &there, 1, 0) == (ssize_t)size;
}

/* If so, `tid` has been the caller's all along, and what was read through it is the caller's. */
bool is_waiting(const struct request *request) {
    return ioctl(broker.listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &request->id) == 0;
}

void respond(const struct request *request, long result) {
    if (result == ANSWERED)
        return;
    struct seccomp_notif_resp response = {.id = request->id};
    if (result == PROCEED)
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else if (result < 0)
        response.error = (int32_t)result;
    else
        response.val = result;
    if (TEMP_FAILURE_RETRY(ioctl(broker.listener, SECCOMP_IOCTL_NOTIF_SEND, &response)) < 0 &&
        errno != ENOENT)
        die();
}

static long add_descriptor(const struct request *request, int fd, unsigned flags, int number,
                           bool close_on_exec) {
    struct seccomp_notif_addfd add = {
        .id = request->id,
        .flags = flags,
        .srcfd = (uint32_t)fd,
        .newfd = (uint32_t)number,
        .newfd_flags = close_on_exec ? O_CLOEXEC : 0,
    };
    return or_errno(ioctl(broker.listener, SECCOMP_IOCTL_NOTIF_ADDFD, &add));
}

/* Closes `fd`. That is done before the broker next lets an exec proceed, which would fail on a
 * file that is still open for writing. */
long respond_with_file(const struct request *request, int fd, bool close_on_exec) {
    long number = add_descriptor(request, fd, SECCOMP_ADDFD_FLAG_SEND, 0, close_on_exec);
    close_scoped(&fd);
    return number < 0 ? number : ANSWERED;
}

/* Its number in the caller, which goes on waiting. */
long give_descriptor(const struct request *request, int fd, bool close_on_exec) {
    return add_descriptor(request, fd, 0, 0, close_on_exec);
}

long replace_descriptor(const struct request *request, int fd, int number, bool close_on_exec) {
    return add_descriptor(request, fd, SECCOMP_ADDFD_FLAG_SETFD, number, close_on_exec);
}

/* Tells the daemon, unless it has fallen behind: a flood of denials must not stall the broker. */
void report_denial(pid_t keeper, enum denied operation, const char *target, int call, bool by_git) {
    struct header report = {
        .type = MSG_DENIED,
        .value = {operation, as_the_cell_numbers(keeper), call, by_git},
    };
    /* A trace must be whole, so it waits. */
    send_on(CHANNEL, report, target, -1, broker.tracing ? 0 : MSG_DONTWAIT);
}

long deny(const struct request *request, enum denied operation, const char *target, int error) {
    int depth;
    bool by_git = broker.guarding && is_git(request->tid);
    report_denial(keeper_of(request->tid, &depth), operation, target, request->number, by_git);
    return -error;
}
