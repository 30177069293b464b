/* Asks the kernel who listens on a TCP or UDP port. */
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <string.h>

#include "sockets.h"

typedef void visitor(const struct inet_diag_msg *socket, void *result);

static bool ask(int fd, uint8_t family, int protocol, uint16_t port, visitor *visit, void *result) {
    uint32_t states = protocol == IPPROTO_TCP ? 1 << TCP_LISTEN : ~0U;
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 query;
    } question = {
        {sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0},
        {family, (uint8_t)protocol, 0, 0, states, {.idiag_sport = port}},
    };
    if (send(fd, &question, sizeof question, 0) < 0)
        return false;
    for (;;) {
        struct nlmsghdr answers[1024];
        ssize_t size = recv(fd, answers, sizeof answers, 0);
        if (size <= 0)
            return false;
        for (struct nlmsghdr *part = answers; NLMSG_OK(part, size); part = NLMSG_NEXT(part, size)) {
            if (part->nlmsg_type == NLMSG_DONE || part->nlmsg_type == NLMSG_ERROR)
                return part->nlmsg_type == NLMSG_DONE && *(int *)NLMSG_DATA(part) >= 0;
            const struct inet_diag_msg *socket = NLMSG_DATA(part);
            if (!port || socket->id.idiag_sport == port)
                visit(socket, result);
        }
    }
}

/* False if there is no telling. Port 0 stands for all. */
static bool visit_sockets(int protocol, uint16_t port, visitor *visit, void *result) {
    SCOPED_FD fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    return fd >= 0 && ask(fd, AF_INET, protocol, port, visit, result) &&
           ask(fd, AF_INET6, protocol, port, visit, result);
}

static bool is_a_brokers(const struct inet_diag_msg *socket) {
    static const struct in6_addr sender = SENDER_V6;
    if (socket->idiag_state == TCP_LISTEN)
        return false;
    return socket->idiag_family == AF_INET ? socket->id.idiag_src[0] == htonl(SENDER_V4)
                                           : !memcmp(socket->id.idiag_src, &sender, sizeof sender);
}

static void note_owner(const struct inet_diag_msg *socket, void *result) {
    enum listeners *who = result;
    if (*who != THE_HOST && !is_a_brokers(socket))
        *who = is_number_claimed("listener", socket->idiag_inode) ? THE_SESSION : THE_HOST;
}

/* The host, if any listener is not the session's or if there is no telling. */
enum listeners who_listens(int protocol, uint16_t port) {
    enum listeners who = NOBODY;
    return !port || visit_sockets(protocol, port, note_owner, &who) ? who : THE_HOST;
}

struct search {
    ino_t inode;
    struct address *bound;
};

static void note_address(const struct inet_diag_msg *socket, void *result) {
    struct search *search = result;
    if (socket->idiag_inode != search->inode)
        return;
    struct address *bound = search->bound;
    bound->any.sa_family = socket->idiag_family;
    bound->v4.sin_port = socket->id.idiag_sport;
    if (socket->idiag_family == AF_INET)
        bound->v4.sin_addr.s_addr = socket->id.idiag_src[0];
    else
        memcpy(&bound->v6.sin6_addr, socket->id.idiag_src, sizeof bound->v6.sin6_addr);
}

/* False if it is not bound. In a container the broker cannot hold the socket, to ask it. */
bool find_datagram_socket(ino_t inode, struct address *bound) {
    *bound = (struct address){0};
    return visit_sockets(IPPROTO_UDP, 0, note_address, &(struct search){inode, bound}) &&
           bound->v4.sin_port;
}
