/* Getting hold of a caller's socket.
 *
 * That is one call, pidfd_getfd, but a container's own filter usually forbids it. There the broker
 * keeps a copy of each socket that it makes, for as long as the socket is idle. For any other, it
 * gives the caller a new one in its place. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "broker.h"

/* The oldest makes way. */
static struct kept {
    enum socket_state state;
    ino_t inode;
    int fd; /* While it is new or bound. */
} kept[128];
static size_t kept_count;

/* A socket that is tied to the loopback device reaches, and is reached by, nothing else. */
int open_socket(int family, int type, int protocol) {
    int fd = socket(family, type | SOCK_CLOEXEC, protocol);
    if (fd >= 0 && (family == AF_INET || family == AF_INET6) && broker.enforcing)
        MUST(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2));
    return (int)or_errno(fd);
}

static int borrow_socket(const struct request *request) {
    int fd = borrow_descriptor(request, (int)request->args[0]);
    if (fd != -ESRCH)
        return fd;
    SCOPED_FD process = (int)syscall(SYS_pidfd_open, read_status(request->tid, "Tgid", 10), 0);
    if (process < 0 || !is_waiting(request))
        return -ESRCH;
    return (int)or_errno(syscall(SYS_pidfd_getfd, process, (int)request->args[0], 0));
}

static void forget(struct kept *entry) {
    if (entry->state == SOCKET_NEW || entry->state == SOCKET_BOUND)
        close_scoped(&entry->fd);
    *entry = (struct kept){0};
}

void keep_socket(int fd, enum socket_state state) {
    struct stat status;
    if (may_borrow() || fstat(fd, &status) < 0)
        return;
    struct kept *entry = &kept[kept_count++ % COUNT(kept)];
    forget(entry);
    int copy = state == SOCKET_CONNECTED ? 0 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy >= 0)
        *entry = (struct kept){state, status.st_ino, copy};
}

/* A program finds a free port by binding it and closing the socket. */
void free_bound_ports(void) {
    for (struct kept *entry = kept; entry < kept + COUNT(kept); entry++)
        if (entry->state == SOCKET_BOUND)
            forget(entry);
}

static struct kept *find_kept(const struct request *request) {
    char path[48];
    struct stat status;
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, (int)request->args[0]);
    if (may_borrow() || stat(path, &status) < 0 || !S_ISSOCK(status.st_mode))
        return NULL;
    for (struct kept *entry = kept; entry < kept + COUNT(kept); entry++)
        if (entry->state && entry->inode == status.st_ino)
            return entry;
    return NULL;
}

void release_socket(const struct request *request) {
    struct kept *entry = find_kept(request);
    if (entry)
        forget(entry);
}

/* It is unused as yet, so only its options are lost. */
static int renew_socket(const struct request *request) {
    static const struct {
        const char *name;
        int family;
    } kinds[] = {{"TCP", AF_INET}, {"TCPv6", AF_INET6}, {"UNIX-STREAM", AF_UNIX}};
    char path[64], name[32] = "";
    int number = (int)request->args[0];
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, number);
    if (getxattr(path, "system.sockprotoname", name, sizeof name - 1) < 0)
        return errno == ENOENT ? -EBADF : -ENOTSOCK;
    size_t kind = 0;
    while (kind < COUNT(kinds) && strcmp(name, kinds[kind].name))
        kind++;
    ino_t inode;
    long flags = flags_of_descriptor(request->tid, number, &inode);
    if (kind == COUNT(kinds) || flags < 0)
        return -EACCES;
    int fd = open_socket(kinds[kind].family, SOCK_STREAM | (int)(flags & O_NONBLOCK), 0);
    long error = fd < 0 ? fd : replace_descriptor(request, fd, number, flags & O_CLOEXEC);
    if (error >= 0)
        return fd;
    close_scoped(&fd);
    return (int)error;
}

/* The socket that the call's first argument names. The caller of this closes it. */
int take_socket(const struct request *request) {
    if (may_borrow())
        return borrow_socket(request);
    struct kept *entry = find_kept(request);
    if (!entry)
        return renew_socket(request);
    if (entry->state == SOCKET_CONNECTED)
        return -EISCONN; /* Some programs call connect again to learn how it went. */
    entry->state = SOCKET_NONE;
    return entry->fd;
}
