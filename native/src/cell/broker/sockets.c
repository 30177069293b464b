/* Sockets. The filter leaves only those that cannot send without `connect`, and UDP, which is in
 * datagrams.c. The broker always performs `bind` and `connect` itself. */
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

#include "common/landlock.h"
#include "common/rights.h"
#include "sockets.h"

enum { SOCKET_TYPE = 0xf }; /* The rest are flags. */
enum { SUCCEEDED = 1 }; /* The call is done, and returns 0. */
enum { PATH_AT = offsetof(struct sockaddr_un, sun_path) };

long on_socket(const struct request *request) {
    int family = (int)request->args[0], type = (int)request->args[1];
    bool datagrams = family != AF_NETLINK && (type & SOCKET_TYPE) == SOCK_DGRAM;
    int fd = (datagrams ? open_datagram_socket : open_socket)(family, type, (int)request->args[2]);
    if (fd < 0)
        return fd;
    keep_socket(fd, SOCKET_NEW);
    return respond_with_file(request, fd, type & SOCK_CLOEXEC);
}

/* Below Landlock ABI 9, a Unix datagram socket could send to any of the host's, even as one of a
 * pair. Yet programs such as socat do not start without such a pair. They get a SOCK_SEQPACKET one,
 * which keeps messages apart in the same way, and reaches only its other end. */
long on_datagram_pair(const struct request *request) {
    int flags = (int)request->args[1] & ~SOCKET_TYPE, ends[2], numbers[2] = {-1, -1};
    if ((int)request->args[0] != AF_UNIX)
        return -EOPNOTSUPP;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, (int)request->args[2], ends) < 0)
        return -errno;
    SCOPED_FD one = ends[0];
    SCOPED_FD other = ends[1];
    /* A descriptor cannot be taken back, so a bad address must show before any is given. */
    if (!write_memory(request, request->args[3], numbers, sizeof numbers))
        return -EFAULT;
    if ((numbers[0] = (int)give_descriptor(request, one, flags & SOCK_CLOEXEC)) < 0)
        return numbers[0];
    if ((numbers[1] = (int)give_descriptor(request, other, flags & SOCK_CLOEXEC)) < 0)
        return numbers[1];
    return write_memory(request, request->args[3], numbers, sizeof numbers) ? 0 : -EFAULT;
}

long read_address(const struct request *request, uint64_t at, uint64_t length,
                  struct address *address) {
    *address = (struct address){.length = (socklen_t)length};
    if (address->length < sizeof(sa_family_t) || address->length > sizeof(struct sockaddr_storage))
        return -EINVAL;
    long error = read_memory(request, at, address->bytes, address->length);
    return address->any.sa_family == AF_UNIX && address->length > sizeof address->local ? -EINVAL
                                                                                        : error;
}

bool is_ip(const struct address *address) {
    return address->any.sa_family == AF_INET || address->any.sa_family == AF_INET6;
}

bool is_loopback(const struct address *address) {
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    if (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(v6))
        return IN6_IS_ADDR_LOOPBACK(v6) || IN6_IS_ADDR_UNSPECIFIED(v6);
    uint32_t v4 = ntohl(address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr
                                                          : v6->s6_addr32[3]);
    return v4 >> 24 == 127 || v4 == INADDR_ANY;
}

/* An IPv4 address in an IPv6 one comes back as IPv4. Any scope is dropped. */
struct address unmapped(const struct address *address) {
    struct sockaddr_in v4 = address->v4;
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    if (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(v6))
        return (struct address){.v6 = {AF_INET6, v4.sin_port, 0, *v6, 0}, .length = sizeof address->v6};
    if (address->any.sa_family == AF_INET6)
        v4 = (struct sockaddr_in){AF_INET, v4.sin_port, {v6->s6_addr32[3]}, {0}};
    return (struct address){.v4 = v4, .length = sizeof v4};
}

const char *name_address(address_text text, const char *prefix, const struct address *address) {
    char host[INET6_ADDRSTRLEN];
    bool v4 = address->any.sa_family == AF_INET;
    const void *number = v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
    if (!inet_ntop(address->any.sa_family, number, host, sizeof host))
        die();
    snprintf(text, sizeof(address_text), v4 ? "%s%s:%u" : "%s[%s]:%u", prefix, host,
             ntohs(address->v4.sin_port));
    return text;
}

/* IPPROTO_TCP, IPPROTO_UDP or 0, for the call's first argument. It may be another by now. */
int protocol_of(const struct request *request) {
    char path[48], name[32] = "";
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, (int)request->args[0]);
    if (getxattr(path, "system.sockprotoname", name, sizeof name - 1) < 0)
        return 0;
    return !strncmp(name, "TCP", 3) ? IPPROTO_TCP : !strncmp(name, "UDP", 3) ? IPPROTO_UDP : 0;
}

static int option_of(int fd, int name) {
    int value;
    return getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}) < 0 ? -1 : value;
}

bool has_type(int fd, int type) { return option_of(fd, SO_TYPE) == type; }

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

/* With SO_REUSEPORT it could otherwise take over the connections of a server of the host's. The
 * claim comes here too, so that no race in on_listen can pass it off as one of those. */
static long bind_port(int fd, const struct address *address) {
    struct stat status;
    if (has_type(fd, SOCK_DGRAM))
        return bind_datagram_socket(fd, address);
    if (who_listens(IPPROTO_TCP, address->v4.sin_port) == THE_HOST)
        return -EADDRINUSE;
    if (address->v4.sin_port && fstat(fd, &status) == 0)
        claim_number("listener", status.st_ino);
    return or_errno(bind(fd, &address->any, address->length));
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
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    free_bound_ports();
    if (!is_ip(&address))
        return choose_abstract_name(fd, &address) ?: localise_abstract_name(&address)
                                                  ?: or_errno(bind(fd, &address.any, address.length));
    error = bind_port(fd, &address);
    if (error || !has_type(fd, SOCK_DGRAM)) /* A copy would keep a UDP port taken. */
        keep_socket(fd, error ? SOCKET_NEW : SOCKET_BOUND);
    return error;
}

/* A race could only make the session claim another socket that it holds. */
long on_listen(const struct request *request) {
    char path[48];
    struct stat status;
    snprintf(path, sizeof path, "%d/fd/%d", request->tid, (int)request->args[0]);
    if (protocol_of(request) == IPPROTO_TCP && stat(path, &status) == 0 && is_waiting(request))
        claim_number("listener", status.st_ino);
    release_socket(request);
    return PROCEED;
}

static long deny_address(const struct request *request, const struct address *address, int error) {
    address_text target;
    return deny(request, DENIED_CONNECT, name_address(target, "", address), error);
}

/* The call's answer, or 0 if it is for one of the session's own servers. */
static long route_ip(const struct request *request, const struct address *address) {
    bool local = is_loopback(address);
    if (local && !broker.enforcing)
        return 0;
    int protocol = protocol_of(request);
    if (!local && protocol == IPPROTO_TCP && address->v4.sin_port)
        return hand_over_connection(request, address);
    if (protocol == IPPROTO_UDP && is_unserved_name_server(address))
        return hand_over_lookups(request) ?: SUCCEEDED;
    if (protocol == IPPROTO_UDP && broker.enforcing)
        return connect_datagram_socket(request, address);
    if (!local) /* With namespaces, the name server's address is the session's own. */
        return protocol == IPPROTO_UDP && has_route(address) ? 0 : deny_address(request, address, ENETUNREACH);
    enum listeners who = who_listens(IPPROTO_TCP, address->v4.sin_port);
    if (who != THE_HOST)
        return who == NOBODY ? -ECONNREFUSED : 0;
    char port[8];
    snprintf(port, sizeof port, ":%u", ntohs(address->v4.sin_port));
    return has_zone(ZONE_SOCKET, port) ? hand_over_connection(request, address)
                                       : deny_address(request, address, ECONNREFUSED);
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
    long error = read_address(request, request->args[1], request->args[2], &address);
    if (!error && is_ip(&address))
        error = route_ip(request, &address);
    else if (!error && (broker.connecting || broker.tracing))
        error = has_path(&address) ? judge_path(request, &address, &pinned)
                                   : localise_abstract_name(&address);
    if (error == SUCCEEDED || error == ANSWERED)
        return error == SUCCEEDED ? 0 : error;
    if (!broker.connecting && !(error && is_ip(&address)))
        return PROCEED;
    if (error)
        return release_socket(request), error;
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    /* To disconnect one would untie it from the loopback device. */
    if (broker.enforcing && option_of(fd, SO_PROTOCOL) == IPPROTO_UDP)
        return -EOPNOTSUPP;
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
    /* With no namespaces, only UDP sockets heed the address, and those do not come here. */
    bool outside = is_ip(&address) && !broker.enforcing && !is_loopback(&address) && !has_route(&address);
    return outside ? deny_address(request, &address, ENETUNREACH) : 0;
}

/* Any call may go on, as the kernel stops what must not be sent. A trace wants to hear of it. */
long on_send(const struct request *request) {
    const uint64_t *a = request->args;
    if (broker.enforcing && protocol_of(request) == IPPROTO_UDP)
        return send_datagram(request);
    if (!broker.tracing)
        return PROCEED;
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
