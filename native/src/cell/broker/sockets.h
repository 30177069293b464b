/* What the broker's files about sockets share. */
#pragma once
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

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
typedef char address_text[INET6_ADDRSTRLEN + 16];

/* sockets.c */
long read_address(const struct request *request, uint64_t at, uint64_t length,
                  struct address *address);
bool is_ip(const struct address *address);
bool is_loopback(const struct address *address);
struct address unmapped(const struct address *address);
const char *name_address(address_text text, const char *prefix, const struct address *address);
int protocol_of(const struct request *request);
bool has_type(int fd, int type);

/* handover.c */
bool has_route(const struct address *address);
bool is_unserved_name_server(const struct address *address);
long hand_over_lookups(const struct request *request);
long hand_over_connection(const struct request *request, const struct address *address);

/* datagrams.c */
int open_datagram_socket(int family, int type, int protocol);
long bind_datagram_socket(int fd, const struct address *address);
long connect_datagram_socket(const struct request *request, const struct address *address);
long send_datagram(const struct request *request);

/* listeners.c. The broker's own UDP sockets have these addresses, where no datagram arrives. */
#define SENDER_V4 0x7fffffff /* 127.255.255.255 */
#define SENDER_V6 {{{0xff, 0x05, [15] = 1}}}
enum listeners { NOBODY, THE_SESSION, THE_HOST };
enum listeners who_listens(int protocol, uint16_t port);
bool find_datagram_socket(ino_t inode, struct address *bound);
