/* Messages to and from the daemon. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell.h"

union control {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(sizeof(int) * MAX_DESCRIPTORS)];
};

static char inline_strings[MAX_INLINE_STRINGS];

static void read_strings_from_file(struct message *message) {
    REQUIRE(message->fd_count > 0);
    int file = message->fds[--message->fd_count];
    struct stat status;
    MUST(fstat(file, &status));
    REQUIRE(status.st_size > 0 && status.st_size <= MAX_STRINGS);
    message->size = (size_t)status.st_size;
    if (!(message->strings = malloc(message->size)))
        die();
    REQUIRE(MUST(pread(file, message->strings, message->size, 0)) == status.st_size);
    MUST(close(file));
}

/* One message is held at a time. */
enum receipt try_receive(struct message *message, int flags) {
    *message = (struct message){.strings = inline_strings};
    union control control;
    struct iovec parts[] = {
        {&message->header, sizeof message->header},
        {inline_strings, sizeof inline_strings},
    };
    struct msghdr packet = {
        .msg_iov = parts,
        .msg_iovlen = COUNT(parts),
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    ssize_t size = TEMP_FAILURE_RETRY(recvmsg(CHANNEL, &packet, flags | MSG_CMSG_CLOEXEC));
    if (size == 0 || (size < 0 && errno == ECONNRESET))
        return CLOSED;
    MUST(size);
    if (packet.msg_flags & MSG_CTRUNC)
        return NO_ROOM;
    REQUIRE((size_t)size >= sizeof message->header && !(packet.msg_flags & MSG_TRUNC));
    message->size = (size_t)size - sizeof message->header;

    struct cmsghdr *rights = CMSG_FIRSTHDR(&packet);
    if (rights) {
        REQUIRE(rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS);
        message->fd_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(message->fds, CMSG_DATA(rights), message->fd_count * sizeof(int));
    }
    if (message->header.strings_in_file)
        read_strings_from_file(message);
    REQUIRE(message->size == 0 || message->strings[message->size - 1] == '\0');
    return RECEIVED;
}

/* False once the daemon has closed its end. */
bool receive(struct message *message) {
    enum receipt receipt = try_receive(message, 0);
    if (receipt == NO_ROOM) {
        answer((struct header){.type = MSG_ALTERED}, NULL, -1);
        _exit(1);
    }
    return receipt == RECEIVED;
}

char *next_string(struct message *message) {
    REQUIRE(message->cursor < message->size);
    char *string = message->strings + message->cursor;
    message->cursor += strlen(string) + 1;
    return string;
}

size_t count_strings(const struct message *message) {
    size_t count = 0;
    for (size_t at = message->cursor; at < message->size; at += strlen(message->strings + at) + 1)
        count++;
    return count;
}

/* The caller owns the descriptor from here on. */
int take_descriptor(struct message *message, size_t index) {
    REQUIRE(index < message->fd_count && message->fds[index] >= 0);
    int fd = message->fds[index];
    message->fds[index] = -1;
    return fd;
}

/* Wipes the strings too: they may be a command's secrets, and this process outlives it. */
void discard(struct message *message) {
    explicit_bzero(message->strings, message->size);
    if (message->strings != inline_strings)
        free(message->strings);
    for (size_t i = 0; i < message->fd_count; i++)
        if (message->fds[i] >= 0)
            MUST(close(message->fds[i]));
}

bool send_on(int socket, struct header header, const char *text, int fd, int flags) {
    union control control = {0};
    struct iovec parts[] = {{&header, sizeof header}, {(char *)text, text ? strlen(text) : 0}};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    if (fd >= 0) {
        packet.msg_control = &control;
        packet.msg_controllen = CMSG_SPACE(sizeof fd);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&packet);
        rights->cmsg_len = CMSG_LEN(sizeof fd);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    /* MSG_CMSG_CLOEXEC means nothing here but to a trace's filter, which lets the call by. The
     * message that gives the broker its listener could not wait for the broker. */
    flags |= MSG_NOSIGNAL | MSG_CMSG_CLOEXEC;
    return TEMP_FAILURE_RETRY(sendmsg(socket, &packet, flags)) >= 0;
}

/* A daemon that has gone is no error here: the next receive finds it, and cleans up. */
void answer(struct header header, const char *text, int fd) {
    if (!send_on(CHANNEL, header, text, fd, 0) && errno != EPIPE && errno != ECONNRESET)
        die();
}

/* For a new process: makes `fd` its channel, and closes all that it inherited above that. */
void become_channel(int fd) {
    report_progress_to(-1);
    if (fd != CHANNEL)
        MUST(dup3(fd, CHANNEL, O_CLOEXEC));
    MUST(syscall(SYS_close_range, CHANNEL + 1, ~0U, 0));
}

int open_child_signals(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    return MUST(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
}

/* Sleeps until a message comes (true), a child changes state or the time is up. */
bool wait_for_message(int child_signals, int timeout_ms) {
    struct pollfd watched[] = {{CHANNEL, POLLIN, 0}, {child_signals, POLLIN, 0}};
    int ready = TEMP_FAILURE_RETRY(poll(watched, COUNT(watched), timeout_ms));
    /* A command has lowered the descriptor limit to less than that count. It has started, so the
     * daemon must not hear of a failure to start it. */
    if (ready < 0 && errno == EINVAL)
        _exit(1);
    MUST(ready);
    struct signalfd_siginfo info;
    if (watched[1].revents && read(child_signals, &info, sizeof info) < 0 && errno != EAGAIN)
        die();
    return watched[0].revents != 0;
}
