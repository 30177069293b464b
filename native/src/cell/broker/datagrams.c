/* UDP, for a session that shares the host's loopback.
 *
 * Each datagram names its own recipient, in memory. The broker cannot judge that and let the call go
 * on: another thread could change the address, or swap the descriptor for another, in between. So a
 * command's UDP socket is shut down for sending, which cannot be undone. It only receives, and the
 * broker sends for it, from a second socket with the same port. */
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>

#include "sockets.h"

static const int YES = 1, NO = 0;
static char payload[1 << 16];

int open_datagram_socket(int family, int type, int protocol) {
    if (protocol && protocol != IPPROTO_UDP)
        return -EPROTONOSUPPORT;
    int fd = open_socket(family, type, protocol);
    /* It takes effect although it fails, as the socket is not connected. */
    if (fd >= 0 && shutdown(fd, SHUT_WR) < 0 && errno != ENOTCONN)
        die();
    return fd;
}

/* The port is shared only once it is the socket's, or the kernel might choose one of the host's. */
long bind_datagram_socket(int fd, const struct address *address) {
    struct stat status;
    if (who_listens(IPPROTO_UDP, address->v4.sin_port) == THE_HOST)
        return -EADDRINUSE;
    if (fstat(fd, &status) < 0)
        return -errno;
    claim_number("listener", status.st_ino);
    if (!address->v4.sin_port && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &NO, sizeof NO) < 0)
        return -errno;
    return or_errno(bind(fd, &address->any, address->length))
               ?: or_errno(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &YES, sizeof YES));
}

static long deny_recipient(const struct request *request, const struct address *to, int error) {
    address_text target;
    const char *prefix = is_loopback(to) ? "udp://" : ""; /* Or a grant for TCP would be proposed. */
    return deny(request, DENIED_CONNECT, name_address(target, prefix, to), error);
}

/* A connected socket is written to with calls that are too common to send to the broker. */
long connect_datagram_socket(const struct request *request, const struct address *address) {
    if (!is_loopback(address))
        return deny_recipient(request, address, ENETUNREACH);
    /* The C library connects only to rank a name's addresses, and does without. */
    enum listeners who = who_listens(IPPROTO_UDP, address->v4.sin_port);
    return who == NOBODY ? -ECONNREFUSED
                         : deny_recipient(request, address, who == THE_HOST ? ECONNREFUSED : EOPNOTSUPP);
}

/* The address of the caller's socket, which gets one now if it has none. */
static long find_source(const struct request *request, struct address *from) {
    ino_t inode;
    long flags = flags_of_descriptor(request->tid, (int)request->args[0], &inode);
    if (flags < 0)
        return flags;
    if (find_datagram_socket(inode, from))
        return is_number_claimed("listener", inode) ? 0 : -EACCES;
    SCOPED_FD fd = take_socket(request);
    if (fd < 0)
        return fd;
    from->length = sizeof from->v6;
    if (!has_type(fd, SOCK_DGRAM) || getsockname(fd, &from->any, &from->length) < 0 || !is_ip(from))
        return -EBADF;
    return bind_datagram_socket(fd, from) ?: or_errno(getsockname(fd, &from->any, &from->length));
}

static long send_from(const struct address *from, struct address *to, size_t size) {
    bool v4 = to->any.sa_family == AF_INET;
    struct address own = {.v6 = {AF_INET6, from->v4.sin_port, 0, SENDER_V6, 0}};
    if (v4)
        own.v4 = (struct sockaddr_in){AF_INET, from->v4.sin_port, {htonl(SENDER_V4)}, {0}};
    SCOPED_FD fd = open_socket(to->any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return fd;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &YES, sizeof YES) < 0 ||
        bind(fd, &own.any, to->length) < 0)
        return -errno;
    struct iovec data = {payload, size};
    struct msghdr message = {to, to->length, &data, 1, NULL, 0, 0};
    /* IPv4 has many loopback addresses, and a reply must find the one that the caller bound. */
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct in_pktinfo))];
    } source = {{CMSG_LEN(sizeof(struct in_pktinfo)), IPPROTO_IP, IP_PKTINFO}};
    if (v4 && from->any.sa_family == AF_INET) {
        struct in_pktinfo info = {.ipi_spec_dst = from->v4.sin_addr};
        memcpy(source.bytes + CMSG_LEN(0), &info, sizeof info);
        message.msg_control = &source;
        message.msg_controllen = sizeof source;
    }
    return or_errno(sendmsg(fd, &message, 0));
}

static long send_payload(const struct request *request, uint64_t at, uint64_t length, size_t size) {
    struct address given, from;
    long error = read_address(request, at, length, &given);
    if (error || !is_ip(&given))
        return error ?: -EAFNOSUPPORT;
    struct address to = unmapped(&given);
    if (!is_loopback(&to))
        return deny_recipient(request, &to, ENETUNREACH);
    if ((error = find_source(request, &from)) || !is_waiting(request))
        return error ?: -ESRCH;
    from = unmapped(&from);
    enum listeners who = who_listens(IPPROTO_UDP, to.v4.sin_port);
    if (who == THE_HOST)
        return deny_recipient(request, &to, ECONNREFUSED);
    return who == NOBODY ? (long)size : send_from(&from, &to, size);
}

/* Adds a part to the `size` bytes of the payload, and returns the new size. */
static long gather(const struct request *request, uint64_t at, size_t length, long size) {
    if (length > sizeof payload - (size_t)size)
        return -EMSGSIZE;
    return read_memory(request, at, payload + size, length) ?: size + (long)length;
}

static long send_message(const struct request *request, uint64_t at) {
    struct msghdr message;
    long size = read_memory(request, at, &message, sizeof message);
    if (size < 0 || !message.msg_name || message.msg_iovlen > IOV_MAX)
        return size ?: message.msg_name ? -EMSGSIZE : -EDESTADDRREQ;
    for (size_t i = 0; i < message.msg_iovlen && size >= 0; i++) {
        struct iovec part;
        size = read_memory(request, (uintptr_t)message.msg_iov + i * sizeof part, &part, sizeof part)
                   ?: gather(request, (uintptr_t)part.iov_base, part.iov_len, size);
    }
    if (size < 0)
        return size;
    return send_payload(request, (uintptr_t)message.msg_name, message.msg_namelen, (size_t)size);
}

long send_datagram(const struct request *request) {
    const uint64_t *a = request->args;
    if (request->number == SYS_sendto) {
        long size = gather(request, a[1], a[2], 0);
        return size < 0 ? size : send_payload(request, a[4], a[5], (size_t)size);
    }
    if (request->number == SYS_sendmsg)
        return send_message(request, a[1]);
    /* sendmmsg may send fewer than it is given, and its caller then goes on with the rest. */
    long sent = (unsigned)a[2] ? send_message(request, a[1]) : 0;
    if (sent < 0 || !(unsigned)a[2])
        return sent;
    unsigned length = (unsigned)sent;
    struct iovec here = {&length, sizeof length};
    struct iovec there = {(void *)(uintptr_t)(a[1] + offsetof(struct mmsghdr, msg_len)), sizeof length};
    return is_waiting(request) && process_vm_writev(request->tid, &here, 1, &there, 1, 0) > 0 ? 1 : -EFAULT;
}
