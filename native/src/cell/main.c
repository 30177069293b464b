/* The builder: makes the cell, then forks a view for each request. It runs no command, and no
 * command can see it. */
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cell.h"

/* Ignored signals would be inherited by commands. Blocked ones are unblocked before exec. */
static void reset_and_block_signals(void) {
    sigset_t all;
    sigfillset(&all);
    MUST(sigprocmask(SIG_SETMASK, &all, NULL));
    for (int number = 1; number < NSIG; number++)
        if (signal(number, SIG_DFL) == SIG_ERR && errno != EINVAL)
            die();
}

/* The daemon raised its own limit. Commands get the one that it began with. */
static void set_descriptor_limit(rlim_t soft) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = soft < limit.rlim_max ? soft : limit.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &limit));
}

/* The reaper is PID 1, so the kernel gives it the orphans of dead keepers. */
static void open_with_namespaces(int reaper_socket, const char *tmp_options) {
    enter_cell_namespaces(tmp_options);
    step("start the reaper");
    if (MUST(syscall(SYS_clone, CLONE_NEWPID | SIGCHLD, 0, 0, 0, 0)) == 0) {
        become_channel(reaper_socket);
        stage_pid_namespace();
        drop_privileges(1u << CAP_KILL); /* Nobody may renice a process that has more rights. */
        run_reaper(STAGE "/proc", 0);
        _exit(0); /* The kernel kills the rest. */
    }
}

/* With no PID namespace, the reaper gets the orphans by being everyone's ancestor. */
static void open_without_namespaces(int reaper_socket, const char *private_folder, int scopes) {
    step("start the reaper");
    pid_t builder = MUST(fork());
    if (builder != 0) {
        become_channel(reaper_socket);
        run_reaper("/proc", builder);
        end_all_children();
        if (*private_folder)
            remove_leftovers(private_folder);
        _exit(0);
    }
    if (scopes)
        enter_scopes((uint64_t)scopes);
}

static void start_view(struct message *request) {
    int socket = take_descriptor(request, 0);
    /* If fork fails, the daemon learns it from the socket closing. */
    if (fork() == 0) {
        become_channel(socket);
        run_view();
    }
    MUST(close(socket));
}

static void lend_socket(int family, int type, uint32_t name_server) {
    int fd = type == SOCK_RAW     ? open_refusals()
             : type == SOCK_DGRAM ? open_name_server(name_server)
                                  : socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        answer((struct header){.type = MSG_FAILED, .value = {errno}}, "open a socket", -1);
        return;
    }
    answer((struct header){.type = MSG_DONE}, NULL, fd);
    MUST(close(fd));
}

static void resize(const char *options) {
    if (resize_tmp(options) < 0)
        answer((struct header){.type = MSG_FAILED, .value = {errno}}, "resize /tmp", -1);
    else
        answer((struct header){.type = MSG_DONE}, NULL, -1);
}

int main(int argc, char **argv) {
    MUST(prctl(PR_SET_NAME, "corral-cell")); /* It was started by a descriptor's number. */
    if (argc == 2) { /* In the place of a reaper that was killed. */
        remove_leftovers(argv[1]);
        return 0;
    }
    become_channel(CHANNEL);
    MUST(fcntl(CHANNEL, F_SETFD, FD_CLOEXEC));
    reset_and_block_signals();
    MUST(setsid()); /* Not every Python's posix_spawn can. */

    struct message message;
    if (!receive(&message))
        return 0;
    REQUIRE(message.header.type == MSG_OPEN && message.fd_count == 2);
    report_progress_to(message.fds[1]);
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    share_guard_count();
    set_descriptor_limit((rlim_t)message.header.value[1]);
    if (message.header.value[0])
        open_with_namespaces(message.fds[0], next_string(&message));
    else
        open_without_namespaces(message.fds[0], next_string(&message), message.header.value[2]);
    report_progress_to(-1);
    discard(&message);

    step("serve the daemon");
    int child_signals = open_child_signals();
    for (;;) {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
        if (!wait_for_message(child_signals, -1))
            continue;
        if (!receive(&message))
            break;
        if (message.header.type == MSG_VIEW) {
            start_view(&message);
        } else if (message.header.type == MSG_RESIZE) {
            resize(next_string(&message));
        } else {
            REQUIRE(message.header.type == MSG_SOCKET);
            lend_socket(message.header.value[0], message.header.value[1], (uint32_t)message.header.value[2]);
        }
        discard(&message);
    }
    end_all_children();
    return 0;
}
