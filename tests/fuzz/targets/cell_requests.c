/* An input is a count of descriptors, a header and strings. It is sent as the daemon would send it,
 * and read as a keeper reads a command. Nothing is ever started. */
#include <assert.h>
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "cell/spawn.c"

enum { DAEMON = CHANNEL + 1, FIRST_FREE };

static jmp_buf refused;

noreturn void die(void) {
    assert(errno == EPROTO);
    longjmp(refused, 1);
}
void report_progress_to(int fd __attribute__((unused))) { abort(); }
int drop_keeper_capability(void) { abort(); }
noreturn void run_file_server(void) { abort(); }

static void send_packet(const uint8_t *packet, size_t size, const int *fds, size_t count) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int) * MAX_DESCRIPTORS)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)packet, size}, .msg_iovlen = 1};
    if (count) {
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(sizeof(int) * count);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_len = CMSG_LEN(sizeof(int) * count);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), fds, sizeof(int) * count);
    }
    assert(sendmsg(DAEMON, &message, 0) == (ssize_t)size);
}

static void send_request(const uint8_t *data, size_t size, size_t descriptors, bool in_file) {
    int fds[MAX_DESCRIPTORS];
    for (size_t i = 0; i < descriptors; i++)
        fds[i] = STDERR_FILENO;
    if (!in_file)
        return send_packet(data, size, fds, descriptors);
    int file = fds[descriptors] = memfd_create("strings", 0);
    size -= sizeof(struct header);
    assert(write(file, data + sizeof(struct header), size) == (ssize_t)size);
    send_packet(data, sizeof(struct header), fds, descriptors + 1);
    assert(close(file) == 0);
}

static const char *check_list(char **list, const char *strings, size_t count) {
    for (; count; count--, list++, strings += strlen(strings) + 1)
        assert(!strcmp(*list, strings));
    assert(!*list);
    return strings;
}

static void check_request(const uint8_t *data, size_t size, size_t descriptors) {
    static struct message message; /* Static, so that it has its value after the jump. */
    struct header header = {0};
    bool whole = size >= sizeof header;
    memcpy(&header, data, whole ? sizeof header : 0);
    const char *strings = (const char *)data + (whole ? sizeof header : size);
    size_t length = whole ? size - sizeof header : 0, argc = (size_t)header.value[1];
    volatile size_t count = 0;
    for (size_t at = 0; at < length; at++)
        count += !strings[at];
    volatile bool valid = length && !strings[length - 1] && argc >= 1 && argc < count;

    send_request(data, size, descriptors, header.strings_in_file);
    if (setjmp(refused)) {
        assert(!valid);
        if (header.strings_in_file && length)
            free(message.strings);
        return;
    }
    assert(receive(&message));
    assert(message.fd_count == descriptors && !memcmp(&message.header, &header, sizeof header));
    for (size_t i = 0; i < descriptors; i++)
        assert(fcntl(message.fds[i], F_GETFD) == FD_CLOEXEC);
    struct launch launch;
    read_launch(&message, &launch);
    assert(valid && !strcmp(launch.cwd, strings));
    const char *rest = check_list(launch.argv, strings + strlen(strings) + 1, argc);
    assert(check_list(launch.environment, rest, count - 1 - argc) == strings + length);
    free(launch.argv);

    discard(&message);
    for (size_t at = 0; !header.strings_in_file && at < length; at++)
        assert(!message.strings[at]);
    for (int fd = FIRST_FREE; fd <= FIRST_FREE + MAX_DESCRIPTORS; fd++)
        assert(fcntl(fd, F_GETFD) < 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int ends[2];
    if (size < 2)
        return 0;
    assert(close_range(CHANNEL, ~0U, 0) == 0);
    assert(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 && ends[0] == CHANNEL);
    check_request(data + 1, size - 1, data[0] % MAX_DESCRIPTORS);
    return 0;
}
