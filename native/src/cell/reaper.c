/* The reaper: ends process trees, whatever state their keepers are in. Any child of its own is
 * the orphan of a dead keeper, and is killed. */
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cell.h"

static void terminate(const char *proc, const struct message *request) {
    REQUIRE(request->fd_count == 1);
    /* While the keeper lives, its pid cannot have passed to a stranger. */
    if (syscall(SYS_pidfd_send_signal, request->fds[0], 0, NULL, 0) == 0)
        signal_descendants(proc, request->header.value[0], 0, request->header.value[1]);
    else if (errno != ESRCH)
        die();
}

/* Returns when the daemon has gone, or `spared`: the builder, where that is a child. */
void run_reaper(const char *proc, pid_t spared) {
    step("find the children of a process in /proc (CONFIG_PROC_CHILDREN)");
    MUST(chdir(proc));
    MUST(access("thread-self/children", R_OK));
    step("reap orphans");
    int child_signals = open_child_signals();
    answer((struct header){.type = MSG_DONE}, NULL, -1);

    for (int32_t ticket = 0;;) {
        for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG | __WALL)) > 0;)
            if (pid == spared)
                return; /* Brokers know the session's processes by their descent from it. */
        if (ticket && signal_descendants(proc, getpid(), spared, SIGKILL) == 0) {
            answer((struct header){.type = MSG_DONE, .value = {ticket}}, NULL, -1);
            ticket = 0;
        }
        if (!wait_for_message(child_signals, ticket ? SWEEP_MS : -1))
            continue;
        struct message request;
        if (!receive(&request))
            return;
        if (request.header.type == MSG_SWEEP) {
            ticket = request.header.value[0];
        } else {
            REQUIRE(request.header.type == MSG_TERMINATE);
            terminate(proc, &request);
        }
        discard(&request);
    }
}
