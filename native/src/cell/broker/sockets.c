/* Sockets. The filter leaves only those that cannot send without `connect`, and the broker always
 * performs `bind` and `connect` itself. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "broker.h"
#include "common/landlock.h"
#include "common/rights.h"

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

long on_socket(const struct request *request) {
    int type = (int)request->args[1];
    int fd = open_socket((int)request->args[0], type, (int)request->args[2]);
    if (fd < 0)
        return fd;
    keep_socket(fd, SOCKET_NEW);
    return respond_with_file(request, fd, type & SOCK_CLOEXEC);
}

static long read_address(const struct request *request, uint64_t at, uint64_t length,
                         struct address *address) {
    *address = (struct address){.length = (socklen_t)length};
    if (address->length < sizeof(sa_family_t) || address->length > sizeof(struct sockaddr_storage))
        return -EINVAL;
    long error = read_memory(request, at, address->bytes, address->length);
    return address->any.sa_family == AF_UNIX && address->length > sizeof address->local ? -EINVAL
                                                                                        : error;
}

static bool is_ip(const struct address *address) {
    return address->any.sa_family == AF_INET || address->any.sa_family == AF_INET6;
}

static bool is_loopback(const struct address *address) {
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    if (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(v6))
        return IN6_IS_ADDR_LOOPBACK(v6) || IN6_IS_ADDR_UNSPECIFIED(v6);
    uint32_t v4 = ntohl(address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr
                                                          : v6->s6_addr32[3]);
    return v4 >> 24 == 127 || v4 == INADDR_ANY;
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

/* The name that the kernel chooses when it is given none would lack the prefix. */
static long choose_abstract_name(int fd, struct address *address) {
    struct stat status;
    if (address->any.sa_family != AF_UNIX || address->length != PATH_AT)
        return 0;
    if (fstat(fd, &status) < 0)
        return -errno;
    address->length += 1 + (socklen_t)sprintf(address->local.sun_path + 1, "%lx", status.st_ino);
    return 0;
}

static void set_path(struct address *address, const char *path) {
    *address = (struct address){.local.sun_family = AF_UNIX, .length = sizeof address->local};
    strcpy(address->local.sun_path, path);
}

/* bind takes no folder, and its path could be led elsewhere after it was judged. So a child does
 * it, which can make a socket nowhere but in the pinned folder. */
static __attribute__((noinline)) long bind_within(int folder, int fd, const struct address *address) {
    SCOPED_FD copy = fcntl(folder, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return -errno;
    SCOPED_FD ruleset = create_ruleset(RIGHT_MAKE_SOCK, 0);
    add_rule(ruleset, RIGHT_MAKE_SOCK, copy);
    copy = -1;
    pid_t child = vfork();
    if (child == 0)
        _exit(syscall(SYSCALL_RESTRICT_SELF, ruleset, 0) < 0 || fchdir(folder) < 0 ||
                      bind(fd, &address->any, address->length) < 0 ? errno : 0);
    if (child < 0)
        return -errno;
    int status;
    MUST(waitpid(child, &status, 0));
    return WIFEXITED(status) ? -WEXITSTATUS(status) : -EINTR;
}

static long find_socket(const struct request *request, const struct address *address, unsigned how,
                        enum denied operation, struct place *place) {
    long error = find(request, AT_FDCWD, address->local.sun_path, how, place);
    if (error == -EACCES && broker.tracing && !broker.enforcing)
        report_masked(request, AT_FDCWD, address->local.sun_path, operation);
    return error;
}

static long bind_path(const struct request *request, struct address *address) {
    SCOPED_PLACE(place);
    long error = find_socket(request, address, 0, DENIED_REPLACE, &place);
    if (error || place.file >= 0)
        return error ?: -EADDRINUSE;
    enum zone zone = zone_of_place(&place);
    if (zone != ZONE_WRITABLE && zone != ZONE_OWN)
        return deny(request, DENIED_REPLACE, place.path, EACCES);
    if (!broker.enforcing)
        return PROCEED;
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    /* Programs pass on the name that getsockname gives, so it must lead to the socket. */
    size_t room = sizeof address->local.sun_path;
    bool in_full = strchr(address->local.sun_path, '/') && strlen(place.path) < room;
    if (strlen(place.name) >= room)
        return -ENAMETOOLONG;
    set_path(address, in_full ? place.path : place.name);
    adopt_umask(request);
    if ((error = bind_within(place.folder, fd, address)))
        return error;
    claim_if_shared(&place);
    claim_socket(&place);
    return 0;
}

/* Where the broker enforces, it never proceeds. Landlock judges no abstract name, and binding to a
 * link-local address would untie a socket from the loopback device. */
long on_bind(const struct request *request) {
    struct address address;
    long error = read_address(request, request->args[1], request->args[2], &address);
    if (!broker.enforcing) {
        if (!error && has_path(&address))
            bind_path(request, &address);
        return PROCEED;
    }
    if (error || has_path(&address))
        return error ?: bind_path(request, &address);
    if (address.any.sa_family == AF_UNSPEC)
        address.any.sa_family = AF_INET; /* As the kernel takes it. */
    if (is_ip(&address) && !is_loopback(&address))
        return -EADDRNOTAVAIL;
    /* With SO_REUSEPORT it could otherwise take over the connections of a server of the host's. */
    if (is_ip(&address) && address.v4.sin_port && who_listens(address.v4.sin_port) == THE_HOST)
        return -EADDRINUSE;
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    free_bound_ports();
    error = choose_abstract_name(fd, &address) ?: localise_abstract_name(&address)
                                               ?: or_errno(bind(fd, &address.any, address.length));
    if (is_ip(&address))
        keep_socket(fd, error ? SOCKET_NEW : SOCKET_BOUND);
    return error;
}

/* A race could only make the session claim another socket that it holds. */
long on_listen(const struct request *request) {
    char path[48], protocol[32] = "";
    struct stat status;
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, (int)request->args[0]);
    if (getxattr(path, "system.sockprotoname", protocol, sizeof protocol - 1) > 0 &&
        !strncmp(protocol, "TCP", 3) && stat(path, &status) == 0 && is_waiting(request))
        claim_number("listener", status.st_ino);
    release_socket(request);
    return PROCEED;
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
    long error = find_socket(request, address, FOLLOW, DENIED_CONNECT, &place);
    if (error || place.file < 0)
        return error ?: -ENOENT;
    enum zone zone = zone_of_place(&place);
    /* A program of the host's may have come to use a folder that the session made in /tmp. */
    bool open = is_shared(&place) ? owns_socket(&place) : is_writable(zone) || zone == ZONE_PROTECTED;
    if (!open && !is_listed_socket(place.path))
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
    long error = read_address(request, request->args[1], request->args[2], &address)
                     ?: has_path(&address) ? judge_path(request, &address, &pinned)
                      : is_ip(&address)    ? judge_ip(request, &address)
                                           : localise_abstract_name(&address);
    if (!broker.connecting)
        return PROCEED;
    if (error)
        return release_socket(request), error;
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    if (is_ip(&address))
        keep_socket(fd, SOCKET_CONNECTED);
    struct job job = {*request, connect_now, {fd, pinned}, (int)address.length, {0}, false, false};
    memcpy(job.bytes, address.bytes, address.length);
    /* Always aside, as the caller can make the socket blocking at any moment. */
    fd = pinned = -1;
    return run_aside(&job);
}

static long judge_recipient(const struct request *request, uint64_t at, uint64_t length) {
    struct address address;
    SCOPED_FD pinned = -1;
    if (!at || read_address(request, at, length, &address))
        return 0;
    if (has_path(&address))
        return judge_path(request, &address, &pinned);
    /* With no namespaces, the filter leaves no IP socket that heeds the address. */
    return is_ip(&address) && !broker.enforcing ? judge_ip(request, &address) : 0;
}

/* Only a trace sends these, to hear of datagrams. The kernel is what stops them. */
long on_send(const struct request *request) {
    const uint64_t *a = request->args;
    if (request->number == SYS_sendto)
        return judge_recipient(request, a[4], a[5]), PROCEED;
    unsigned count = request->number == SYS_sendmmsg ? (unsigned)a[2] : 1;
    struct msghdr message;
    for (unsigned i = 0; i < count && i < IOV_MAX; i++)
        if (read_memory(request, a[1] + i * sizeof(struct mmsghdr), &message, sizeof message) ||
            judge_recipient(request, (uintptr_t)message.msg_name, message.msg_namelen))
            break;
    return PROCEED;
}
