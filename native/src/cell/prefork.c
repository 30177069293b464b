/* Forking the loaded shell before its command comes.
 *
 * The fork, and the page faults that follow it, are half of what a shell's start still costs. So an
 * idle keeper has a preforked child, whose memory is mapped in already. That child is the one that
 * waits for the daemon, as passing the request on would take another wake-up. It only peeks: the
 * keeper reads the same request once the child has ended, and so none is lost if the child is killed.
 *
 * The child does not become the command itself, which `ps` would then show as started when the last
 * command ended, and which would get any signal that was sent meanwhile. It hands its memory to a
 * new process, which copies nothing. */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "keeper.h"

/* The command's stack begins this far below that of the child, which needs a little to exit. */
enum { STACK_GAP = 8192 };
/* The last command's result is still on its way, and may need this very processor. */
static const struct timespec STAND_BACK = {.tv_nsec = 400000};

struct start_shell {
    const struct loaded_shell *shell;
    struct launch launch;
    int started; /* The pipe that takes the command's pid */
};

/* The pid is told only once it has its process group, so that no signal for the command is lost. */
static int become_shell(void *argument) {
    const struct start_shell *start = argument;
    pid_t pid = setsid();
    if (pid < 0 || write(start->started, &pid, sizeof pid) < 0)
        _exit(1);
    environ = start->launch.environment;
    start->shell->run(start->launch.argv, environ);
    exec_command(&start->launch);
    _exit(127);
}

/* Whatever fails here is left to the keeper, which tries an exec and tells the daemon the cause. */
static void wait_and_start(const struct loaded_shell *shell, int started, pid_t keeper) {
    static struct start_shell start;
    /* The daemon learns of a keeper's death by its socket, which this process holds too. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != keeper || drop_keeper_capability() < 0)
        return;
    /* Or the exit of this process would clear the C library's thread id, in the command's memory. */
    if (syscall(SYS_set_tid_address, NULL) < 0)
        return;
    char *stack = (char *)(((uintptr_t)__builtin_frame_address(0) - STACK_GAP) & ~(uintptr_t)15);
    shell->map_in(stack);

    struct message request;
    if (try_receive(&request, MSG_PEEK) != RECEIVED || request.header.type != MSG_SPAWN)
        return;
    start = (struct start_shell){shell, .started = started};
    if (!read_shell_launch(&request, &start.launch) || !shell->is_at(start.launch.argv[0]))
        return;
    adopt_request_umask(&request);
    if (inherited_changed() || enter_launch(&start.launch) < 0)
        return;
    if (clone(become_shell, stack, CLONE_VM | CLONE_FILES | CLONE_FS | CLONE_PARENT | SIGCHLD, &start) < 0)
        return;
}

static void wait_until_gone(pid_t child) {
    int status;
    MUST(TEMP_FAILURE_RETRY(waitpid(child, &status, WUNTRACED)));
    if (WIFSTOPPED(status)) { /* By another command */
        MUST(kill(child, SIGKILL));
        MUST(TEMP_FAILURE_RETRY(waitpid(child, NULL, 0)));
    }
}

pid_t start_next_shell(const struct loaded_shell *shell) {
    int ends[2];
    if (ppoll(&(struct pollfd){CHANNEL, POLLIN, 0}, 1, &STAND_BACK, NULL) < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return 0;
    pid_t keeper = getpid(), child = fork(), command = 0;
    if (child == 0) {
        wait_and_start(shell, ends[1], keeper);
        syscall(SYS_exit, 0);
    }
    MUST(close(ends[1]));
    if (child > 0)
        wait_until_gone(child);
    MUST(TEMP_FAILURE_RETRY(read(ends[0], &command, sizeof command)));
    MUST(close(ends[0]));
    return command;
}
