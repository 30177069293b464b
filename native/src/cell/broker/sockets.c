/* Sockets. The filter leaves only those that cannot send without `connect`, and the broker always
 * performs `connect` itself. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "broker.h"

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        char bytes[sizeof(struct sockaddr_storage) + 1];
    };
    socklen_t length;
};
enum { PATH_AT = offsetof(struct sockaddr_un, sun_path) };

/* A socket that is tied to the loopback device reaches, and is reached by, nothing else. Undoing
 * that takes a capability. */
static int open_socket(int family, int type, int protocol) {
    int fd = socket(family, type | SOCK_CLOEXEC, protocol);
    if (fd >= 0 && family != AF_UNIX && broker.enforcing)
        MUST(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2));
    return (int)or_errno(fd);
}

long on_socket(const struct request *request) {
    int type = (int)request->args[1];
    int fd = open_socket((int)request->args[0], type, (int)request->args[2]);
    return fd < 0 ? fd : respond_with_file(request, fd, type & SOCK_CLOEXEC);
}

static long read_address(const struct request *request, struct address *address) {
    *address = (struct address){.length = (socklen_t)request->args[2]};
    if (address->length < sizeof(sa_family_t) || address->length > sizeof(struct sockaddr_storage))
        return -EINVAL;
    long error = read_memory(request, request->args[1], address->bytes, address->length);
    return address->any.sa_family == AF_UNIX && address->length > sizeof address->local ? -EINVAL
                                                                                        : error;
}

/* The caller's socket, or -ENOSYS where a container's own filter forbids taking it. */
static int borrow_socket(const struct request *request) {
    SCOPED_FD process = (int)syscall(SYS_pidfd_open, request->tid, 0);
    if (process < 0) /* It is not the first thread. */
        process = (int)syscall(SYS_pidfd_open, read_status(request->tid, "Tgid", 10), 0);
    if (process < 0 || !is_waiting(request))
        return -ESRCH;
    long fd = or_errno(syscall(SYS_pidfd_getfd, process, (int)request->args[0], 0));
    return fd == -EPERM ? -ENOSYS : (int)fd;
}

/* Puts a new socket of the same kind in its place. It is unused as yet, so only its options are
 * lost. */
static int renew_socket(const struct request *request) {
    static const struct {
        const char *name;
        int family, type;
    } kinds[] = {
        {"TCP", AF_INET, SOCK_STREAM},
        {"TCPv6", AF_INET6, SOCK_STREAM},
        {"UNIX-STREAM", AF_UNIX, SOCK_STREAM},
    };
    char path[64], text[256] = "";
    int number = (int)request->args[0];
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, number);
    if (getxattr(path, "system.sockprotoname", text, sizeof text - 1) < 0)
        return errno == ENOENT ? -EBADF : -ENOTSOCK;
    size_t kind = 0;
    while (kind < COUNT(kinds) && strcmp(text, kinds[kind].name))
        kind++;
    snprintf(path, sizeof path, "%d/fdinfo/%d", request->tid, number);
    SCOPED_FD info = open(path, O_RDONLY | O_CLOEXEC);
    char *line;
    if (kind == COUNT(kinds) || info < 0 || read(info, text, sizeof text - 1) < 0 ||
        !(line = strstr(text, "flags:")))
        return -EACCES;
    long flags = strtol(line + strlen("flags:"), NULL, 8);
    int fd = open_socket(kinds[kind].family, kinds[kind].type | (int)(flags & O_NONBLOCK), 0);
    long error = fd < 0 ? fd : replace_descriptor(request, fd, number, flags & O_CLOEXEC);
    if (error >= 0)
        return fd;
    close_scoped(&fd);
    return (int)error;
}

static int take_socket(const struct request *request) {
    int fd = borrow_socket(request);
    return fd == -ENOSYS ? renew_socket(request) : fd;
}

static bool is_ip(const struct address *address) {
    return address->any.sa_family == AF_INET || address->any.sa_family == AF_INET6;
}

static bool has_path(const struct address *address) {
    return address->any.sa_family == AF_UNIX && address->local.sun_path[0];
}

/* Abstract names are the whole machine's, so the session's get a prefix. */
static long localise_abstract_name(struct address *address) {
    char *name = address->local.sun_path + 1;
    size_t prefix = strlen(broker.name);
    if (address->any.sa_family != AF_UNIX || address->length <= PATH_AT || !broker.enforcing)
        return 0;
    size_t length = address->length - PATH_AT - 1;
    if (length >= prefix && !memcmp(name, broker.name, prefix))
        return 0; /* It came from getsockname. */
    /* Some programs pad the name with zeros. */
    while (address->length + prefix > sizeof address->local && length && !name[length - 1])
        length--, address->length--;
    if (address->length + prefix > sizeof address->local)
        return -ENAMETOOLONG;
    memmove(name + prefix, name, length);
    memcpy(name, broker.name, prefix);
    address->length += (socklen_t)prefix;
    return 0;
}

static void set_path(struct address *address, const char *path) {
    *address = (struct address){.local.sun_family = AF_UNIX, .length = sizeof address->local};
    strcpy(address->local.sun_path, path);
}

static long bind_path(const struct request *request, struct address *address) {
    SCOPED_PLACE(place);
    if (find(request, AT_FDCWD, address->local.sun_path, 0, &place) || place.folder < 0)
        return PROCEED;
    enum zone zone = zone_of_place(&place);
    if (place.file >= 0)
        return -EADDRINUSE;
    if (zone == ZONE_OWN)
        return PROCEED;
    if (zone != ZONE_WRITABLE)
        return deny(request, DENIED_REPLACE, place.path, EACCES);
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    /* Programs pass on the name that getsockname gives, so it must lead to the socket. */
    size_t room = sizeof address->local.sun_path;
    bool in_full = strchr(address->local.sun_path, '/') && strlen(place.path) < room;
    if (strlen(place.name) >= room)
        return -ENAMETOOLONG;
    set_path(address, in_full ? place.path : place.name);
    SCOPED_FD proc = MUST(open(".", O_PATH | O_CLOEXEC));
    MUST(unshare(CLONE_FS)); /* The workers keep their folder. */
    umask(umask_of(request->tid));
    long result = or_errno(fchdir(place.folder)) ?: or_errno(bind(fd, &address->any, address->length));
    MUST(fchdir(proc));
    if (result == 0)
        claim_if_shared(&place);
    return result;
}

/* Whatever the address becomes, Landlock judges a path, and an IP socket is tied to loopback. */
long on_bind(const struct request *request) {
    struct address address;
    if (read_address(request, &address))
        return PROCEED;
    if (has_path(&address))
        return bind_path(request, &address);
    if (!is_ip(&address) && address.any.sa_family != AF_UNIX)
        return PROCEED;
    /* With SO_REUSEPORT it could otherwise take over the connections of a server of the host's. */
    if (is_ip(&address) && address.v4.sin_port && who_listens(address.v4.sin_port) == THE_HOST)
        return -EADDRINUSE;
    SCOPED_FD fd = is_ip(&address) ? borrow_socket(request) : take_socket(request);
    if (fd < 0)
        return fd == -ENOSYS ? PROCEED : fd;
    return localise_abstract_name(&address) ?: or_errno(bind(fd, &address.any, address.length));
}

/* A race could only make the session claim another socket that it holds. */
long on_listen(const struct request *request) {
    char path[48], protocol[32] = "";
    struct stat status;
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, (int)request->args[0]);
    if (getxattr(path, "system.sockprotoname", protocol, sizeof protocol - 1) > 0 &&
        !strncmp(protocol, "TCP", 3) && stat(path, &status) == 0 && is_waiting(request))
        claim_number("listener", status.st_ino);
    return PROCEED;
}

static bool is_loopback(const struct address *address) {
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    if (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(v6))
        return IN6_IS_ADDR_LOOPBACK(v6) || IN6_IS_ADDR_UNSPECIFIED(v6);
    uint32_t v4 = ntohl(address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr
                                                          : v6->s6_addr32[3]);
    return v4 >> 24 == 127 || v4 == INADDR_ANY;
}

static long deny_address(const struct request *request, const struct address *address, int error) {
    char host[INET6_ADDRSTRLEN], target[sizeof host + 16];
    bool v4 = address->any.sa_family == AF_INET;
    const void *number = v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
    if (!inet_ntop(address->any.sa_family, number, host, sizeof host))
        die();
    snprintf(target, sizeof target, v4 ? "%s:%u" : "[%s]:%u", host, ntohs(address->v4.sin_port));
    return deny(request, DENIED_CONNECT, target, error);
}

static long judge_ip(const struct request *request, const struct address *address) {
    if (!is_loopback(address))
        return deny_address(request, address, ENETUNREACH);
    char port[8];
    snprintf(port, sizeof port, ":%u", ntohs(address->v4.sin_port));
    if (!broker.enforcing || has_zone(ZONE_SOCKET, port))
        return 0;
    enum listeners who = who_listens(address->v4.sin_port);
    return who == THE_HOST ? deny_address(request, address, ECONNREFUSED)
           : who == NOBODY ? -ECONNREFUSED
                           : 0;
}

/* Points `address` at the pinned socket, which `pinned` then holds. */
static long judge_path(const struct request *request, struct address *address, int *pinned) {
    SCOPED_PLACE(place);
    long error = find(request, AT_FDCWD, address->local.sun_path, FOLLOW, &place);
    if (error || place.file < 0)
        return error ?: -ENOENT;
    enum zone zone = zone_of_place(&place);
    if (!is_writable(zone) && zone != ZONE_PROTECTED && !has_zone(ZONE_SOCKET, place.path))
        return deny(request, DENIED_CONNECT, place.path, EACCES);
    link_name name;
    set_path(address, name_descriptor(name, *pinned = place.file));
    place.file = -1;
    return 0;
}

static long connect_now(struct job *job) {
    return or_errno(connect(job->fds[0], (struct sockaddr *)job->bytes, (socklen_t)job->number));
}

long on_connect(const struct request *request) {
    struct address address;
    SCOPED_FD pinned = -1;
    long error = read_address(request, &address)
                     ?: has_path(&address) ? judge_path(request, &address, &pinned)
                      : is_ip(&address)    ? judge_ip(request, &address)
                                           : localise_abstract_name(&address);
    if (!broker.connecting)
        return PROCEED;
    SCOPED_FD fd = error ? -1 : take_socket(request);
    if (fd < 0)
        return error ?: fd;
    struct job job = {*request, connect_now, {fd, pinned}, (int)address.length, {0}, false, false};
    memcpy(job.bytes, address.bytes, address.length);
    /* Always aside, as the caller can make the socket blocking at any moment. */
    fd = pinned = -1;
    return run_aside(&job);
}
