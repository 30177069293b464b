/* Starting the broker, and its loop. */
#include "broker.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Linux 6.6: hand the processor straight over, as a function call would. */
#define NOTIF_SET_FLAGS _IOW('!', 4, uint64_t)
enum { SYNC_WAKE_UP = 1 };
enum { WAIT_KILLABLE = 1 << 5 }; /* Linux 5.19 */

struct broker broker = {.listener = -1, .registry = -1};

static int to_broker = -1;

static void configure(unsigned flags, const char *private_folder) {
    broker.enforcing = flags & BROKER_ENFORCES;
    broker.connecting = flags & BROKER_CONNECTS;
    broker.tracing = flags & BROKER_TRACES;
    broker.guarding = flags & BROKER_GUARDS_GIT;
    broker.began = time(NULL);
    broker.builder = getppid();
    struct rlimit descriptors; /* It holds some for each call that waits. */
    MUST(getrlimit(RLIMIT_NOFILE, &descriptors));
    descriptors.rlim_cur = descriptors.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &descriptors));
    if (broker.enforcing) {
        int folder = MUST(open_exactly(AT_FDCWD, private_folder, O_PATH));
        broker.registry = MUST(open_exactly(folder, "claims", O_PATH));
        MUST(close(folder));
        snprintf(broker.name, sizeof broker.name, "%s/", strrchr(private_folder, '/') + 1);
    }
}

static noreturn void serve(void) {
    struct seccomp_notif_sizes sizes;
    MUST(syscall(SYS_seccomp, SECCOMP_GET_NOTIF_SIZES, 0, &sizes));
    size_t size = sizeof(struct seccomp_notif) + sizes.seccomp_notif;
    struct seccomp_notif *call = malloc(size);
    if (!call)
        die();
    if (ioctl(broker.listener, NOTIF_SET_FLAGS, SYNC_WAKE_UP) < 0 && errno != EINVAL)
        die();
    for (;;) {
        memset(call, 0, size);
        if (ioctl(broker.listener, SECCOMP_IOCTL_NOTIF_RECV, call) < 0) {
            if (errno != EINTR && errno != ENOENT) /* ENOENT: the caller was killed. */
                die();
            continue;
        }
        struct request request = {.id = call->id, .tid = (pid_t)call->pid, .number = call->data.nr};
        memcpy(request.args, call->data.args, sizeof request.args);
        if (broker.guarding)
            begin_guarded_call();
        respond(&request, handle(&request));
        if (broker.guarding)
            end_guarded_call();
    }
}

/* Returns in a child, which goes on to become the view. The broker is thus the ancestor of every
 * command, as Yama requires of a process that reads another's memory. */
void fork_from_broker(unsigned flags, const char *private_folder, int proc, struct message *build) {
    step("start the broker");
    sort_zones(); /* Keepers look paths up too. */
    int pair[2];
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair));
    if ((broker.view = MUST(fork())) == 0) {
        to_broker = pair[1];
        MUST(close(pair[0]));
        return;
    }
    MUST(close(pair[1]));
    report_progress_to(-1);
    configure(flags, private_folder);
    MUST(fchdir(proc));
    broker.descriptors = MUST(open("self/fd", O_PATH | O_CLOEXEC));
    drop_privileges(0);
    int calls = take_descriptor(build, BUILD_CALLS), reports = take_descriptor(build, BUILD_REPORTS);
    load_filter(calls, 0);
    MUST(close(calls));
    discard(build);

    struct message handover;
    MUST(dup3(pair[0], CHANNEL, O_CLOEXEC));
    if (!receive(&handover))
        _exit(0);
    broker.listener = take_descriptor(&handover, 0);
    MUST(dup3(reports, CHANNEL, O_CLOEXEC));
    MUST(close(reports));
    MUST(close(pair[0]));
    step("broker a system call");
    count_guards(broker.guarding);
    start_minder();
    serve();
}

/* In the view. Once the broker has a call, no signal may restart it: it would be done twice. */
void load_notifying_filter(int program_fd) {
    int listener = load_filter(program_fd, SECCOMP_FILTER_FLAG_NEW_LISTENER | WAIT_KILLABLE);
    if (!send_on(to_broker, (struct header){.type = MSG_DONE}, NULL, listener, 0))
        die();
    MUST(close(listener));
}
