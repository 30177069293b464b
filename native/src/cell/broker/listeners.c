/* Asks the kernel who listens on a TCP port. */
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "broker.h"

static enum listeners ask(int fd, uint8_t family, uint16_t port) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 query;
    } question = {
        {sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0},
        {family, IPPROTO_TCP, 0, 0, 1 << TCP_LISTEN, {.idiag_sport = port}},
    };
    if (send(fd, &question, sizeof question, 0) < 0)
        return THE_HOST;
    enum listeners who = NOBODY;
    for (;;) {
        struct nlmsghdr answers[1024];
        ssize_t size = recv(fd, answers, sizeof answers, 0);
        if (size <= 0)
            return THE_HOST;
        for (struct nlmsghdr *part = answers; NLMSG_OK(part, size); part = NLMSG_NEXT(part, size)) {
            if (part->nlmsg_type == NLMSG_DONE)
                return *(int *)NLMSG_DATA(part) < 0 ? THE_HOST : who;
            const struct inet_diag_msg *socket = NLMSG_DATA(part);
            if (part->nlmsg_type == NLMSG_ERROR)
                return THE_HOST;
            if (socket->id.idiag_sport != port)
                continue;
            if (!is_number_claimed("listener", socket->idiag_inode))
                return THE_HOST;
            who = THE_SESSION;
        }
    }
}

/* The host, if any listener is not the session's or if there is no telling. */
enum listeners who_listens(uint16_t port) {
    SCOPED_FD fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    enum listeners v4 = fd < 0 ? THE_HOST : ask(fd, AF_INET, port);
    enum listeners v6 = v4 == THE_HOST ? THE_HOST : ask(fd, AF_INET6, port);
    return v4 > v6 ? v4 : v6;
}
