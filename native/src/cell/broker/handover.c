/* Gives the daemon what a program that knows no proxy sends to the network.
 *
 * The command never gets a socket that leads outside, as it could connect that again to anywhere.
 * Its own socket is connected to a new one on loopback, which the daemon relays.
 * daemon/corral_daemon/local/proxy/direct.py is the other side. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "sockets.h"

enum { HANDSHAKE_MS = 2000 };

/* Returns one end of a new pair, whose other end the daemon now has. */
static int call_daemon(const struct request *request, const char *target) {
    int pair[2], depth;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
        return -errno;
    SCOPED_FD theirs = pair[1];
    pid_t keeper = as_the_cell_numbers(keeper_of(request->tid, &depth));
    if (send_on(CHANNEL, (struct header){.type = MSG_HANDOVER, .value = {keeper}}, target, theirs, 0))
        return pair[0];
    close_scoped(&pair[0]);
    return -ENETUNREACH;
}

static bool is_name_server(const struct address *address) {
    bool v4 = address->any.sa_family == AF_INET, any = false, found = false;
    const void *wanted = v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
    FILE *file = fopen("/etc/resolv.conf", "re");
    char line[256], word[64];
    struct in6_addr listed;
    while (file && !found && fgets(line, sizeof line, file)) {
        if (sscanf(line, "nameserver %63[^% \t\r\n]", word) != 1)
            continue;
        any = true;
        found = inet_pton(address->any.sa_family, word, &listed) == 1 &&
                !memcmp(&listed, wanted, v4 ? sizeof(struct in_addr) : sizeof listed);
    }
    if (file && fclose(file))
        return false;
    return any ? found : is_loopback(address); /* Where resolvers turn if none is listed. */
}

bool has_route(const struct address *address) {
    SCOPED_FD probe = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return probe >= 0 && connect(probe, &address->any, address->length) == 0;
}

/* With namespaces the daemon listens at the name server's address, unless that has changed. */
bool is_unserved_name_server(const struct address *address) {
    return address->v4.sin_port == htons(53) && (broker.enforcing || !has_route(address)) &&
           is_name_server(address);
}

/* The resolver's UDP socket becomes one that keeps messages apart too, and has no other peer. */
long hand_over_lookups(const struct request *request) {
    ino_t inode;
    int number = (int)request->args[0];
    long flags = flags_of_descriptor(request->tid, number, &inode);
    if (flags < 0)
        return flags;
    release_socket(request);
    SCOPED_FD fd = call_daemon(request, NULL);
    if (fd < 0 || fcntl(fd, F_SETFL, flags & O_NONBLOCK) < 0)
        return fd < 0 ? fd : -errno;
    long replaced = replace_descriptor(request, fd, number, flags & O_CLOEXEC);
    return replaced < 0 ? replaced : 0;
}

/* Connects `fd` to a listener of the moment, and sends the accepted end to the daemon. */
static long connect_to_daemon(int fd, int daemon, const struct address *wanted) {
    bool v4 = unmapped(wanted).any.sa_family == AF_INET;
    struct address near = {.v6 = {AF_INET6, 0, 0, IN6ADDR_LOOPBACK_INIT, 0}, .length = sizeof near.v6};
    if (v4)
        near = (struct address){.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}}, .length = sizeof near.v4};
    SCOPED_FD listener = open_socket(near.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (listener < 0)
        return listener;
    /* A host's BBR would pace it, and halve the throughput. */
    if (setsockopt(listener, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) < 0 ||
        bind(listener, &near.any, near.length) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, &near.any, &near.length) < 0)
        return -errno;
    if (v4 && wanted->any.sa_family == AF_INET6) {
        struct in6_addr mapped = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
        near = (struct address){.v6 = {AF_INET6, near.v4.sin_port, 0, mapped, 0}, .length = sizeof near.v6};
    }
    long result = or_errno(connect(fd, &near.any, near.length));
    if (result < 0 && result != -EINPROGRESS)
        return result;
    if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, HANDSHAKE_MS) <= 0)
        return -ETIMEDOUT;
    /* On the host's loopback, any local user could have connected first. */
    struct address peer = {.length = sizeof peer.v6}, own = {.length = sizeof own.v6};
    SCOPED_FD accepted = accept4(listener, &peer.any, &peer.length, SOCK_CLOEXEC);
    if (accepted < 0 || getsockname(fd, &own.any, &own.length) < 0)
        return -errno;
    address_text ours, theirs;
    peer = unmapped(&peer), own = unmapped(&own);
    if (strcmp(name_address(ours, "", &own), name_address(theirs, "", &peer)))
        return -ECONNABORTED;
    return send_on(daemon, (struct header){.type = MSG_DONE}, NULL, accepted, 0) ? result : -ECONNRESET;
}

/* The daemon answers once it has reached the host, so that a failure is the call's own. */
static long await_daemon(struct job *job) {
    struct header answer;
    ssize_t size = recv(job->fds[1], &answer, sizeof answer, 0);
    if (size != sizeof answer)
        return size < 0 && errno == EINTR ? -EINTR : -ENETUNREACH;
    if (answer.value[0])
        return -answer.value[0];
    struct address wanted = {.length = (socklen_t)job->number};
    memcpy(wanted.bytes, job->bytes, wanted.length);
    long result = connect_to_daemon(job->fds[0], job->fds[1], &wanted);
    return result == -EINTR ? -ECONNABORTED : result; /* It would be run again, with no answer. */
}

long hand_over_connection(const struct request *request, const struct address *address) {
    SCOPED_FD fd = take_socket(request);
    if (fd < 0 || !has_type(fd, SOCK_STREAM))
        return fd < 0 ? fd : -EBADF;
    /* Some programs call connect again to learn how it went. */
    struct address peer = {.length = sizeof peer.v6};
    if (getpeername(fd, &peer.any, &peer.length) == 0)
        return -EISCONN;
    address_text target;
    struct address plain = unmapped(address);
    int daemon = call_daemon(request, name_address(target, "", &plain));
    if (daemon < 0)
        return daemon;
    keep_socket(fd, SOCKET_CONNECTED);
    struct job job = {*request, await_daemon, {fd, daemon}, (int)address->length, {0}, false, false};
    memcpy(job.bytes, address->bytes, address->length);
    fd = -1;
    return run_aside(&job);
}
