/* A keeper: runs one command at a time, and adopts all that the command leaves behind, so that
 * "no children" means "the whole tree has gone". */
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "keeper.h"

enum { BRIEF_SLICE_MS = 5, BRIEF_SLICES = 5, BRIEF_BYTES = 16384 };
/* Counts of shells that were started by exec, with no fork of a loaded one in between. */
enum {
    LOAD_AFTER = 2,    /* A session of one command would gain nothing */
    RETRY_EVERY = 64,  /* If that shell could not be loaded, a later one may be */
    RETIRE_AFTER = 16, /* The loaded shell has changed on disk, or another is in use now */
};
/* After so many commands in a row that were no shell, a preforked one would only be in the way. */
enum { PROGRAMS_IN_A_ROW = 4 };

struct usage {
    int64_t cpu_us;
    long peak_kib;
};

static void add_usage(struct usage *total, const struct rusage *used) {
    total->cpu_us += (int64_t)(used->ru_utime.tv_sec + used->ru_stime.tv_sec) * 1000000 +
                     used->ru_utime.tv_usec + used->ru_stime.tv_usec;
    if (used->ru_maxrss > total->peak_kib)
        total->peak_kib = used->ru_maxrss;
}

/* Reaps what has ended, and sets `code` if the command has. True if no child is left. */
static bool reap(const struct command *command, int *code, struct usage *usage) {
    for (;;) {
        int status;
        struct rusage used;
        pid_t pid = wait4(-1, &status, WNOHANG | WUNTRACED | __WALL, &used);
        if (pid == 0)
            return false;
        if (pid < 0 && errno == ECHILD)
            return true;
        MUST(pid);
        if (WIFSTOPPED(status)) {
            /* Ctrl-Z, with no shell above the command to bring it back. */
            if (pid == command->pid && WSTOPSIG(status) == SIGTSTP && kill(-pid, SIGCONT) < 0 &&
                errno != ESRCH)
                die();
            continue;
        }
        add_usage(usage, &used);
        if (pid == command->pid && *code < 0)
            *code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
}

/* `group` is 0 once the command's process group has gone. */
static void pass_signal(pid_t group) {
    struct message message;
    if (!receive(&message))
        _exit(0); /* The reaper ends the tree. */
    REQUIRE(message.header.type == MSG_SIGNAL);
    if (group && kill(-group, message.header.value[0]) < 0 && errno != ESRCH && errno != EPERM)
        die();
    discard(&message);
}

/* Waking the daemon costs more than starting a command does, so a brief one wakes it only once.
 * It reads no output until then, so a filling pipe cuts the wait short. */
static void announce_if_slow(struct command *command, int *slices) {
    int unread;
    MUST(ioctl(command->held[0], FIONREAD, &unread));
    if (++*slices == BRIEF_SLICES || unread > BRIEF_BYTES) {
        answer((struct header){.type = MSG_DONE}, NULL, -1);
        command->announced = true;
    }
}

static int32_t clamp(int64_t value) { return value < INT32_MAX ? (int32_t)value : INT32_MAX; }

static bool tmp_is_full(void) {
    struct statfs space;
    return statfs("/tmp", &space) == 0 && space.f_bavail == 0;
}

/* Where a broker guards git, it takes this call, and clears up after the commands that have ended.
 * Anywhere else the call just fails. */
static void let_guard_finish(void) {
    if (syncfs(-1) < 0 && errno != EBADF && errno != ENOSYS)
        die();
}

static void report(enum message_type type, int code, bool empty, const struct usage *usage) {
    struct header header = {
        .type = type,
        .value = {code, empty, clamp((usage->cpu_us + 500) / 1000), clamp(usage->peak_kib),
                  type == MSG_EXITED && code && tmp_is_full()},
    };
    let_guard_finish();
    answer(header, NULL, -1);
}

static void keep(struct command *command, int child_signals) {
    struct usage usage = {0};
    int code = -1, slices = 0;
    pid_t group = command->pid;
    for (bool empty = false, reported = false; !empty;) {
        if (wait_for_message(child_signals, command->announced ? -1 : BRIEF_SLICE_MS))
            pass_signal(group);
        empty = reap(command, &code, &usage);
        if (code >= 0 && !empty && group && kill(-group, 0) < 0 && errno == ESRCH)
            group = 0; /* Its number may pass to a stranger. */
        if (code >= 0 && !reported) {
            report(MSG_EXITED, code, empty, &usage);
            reported = command->announced = true;
        } else if (empty) {
            report(MSG_EMPTY, code, empty, &usage);
        } else if (!command->announced) {
            announce_if_slow(command, &slices);
        }
    }
    for (size_t i = 0; i < COUNT(command->held); i++)
        if (command->held[i] >= 0)
            MUST(close(command->held[i]));
}

/* `shell` is NULL until the keeper has loaded one, and then it enters here anew. */
noreturn void keep_commands(const struct loaded_shell *shell) {
    step("keep a command");
    int child_signals = open_child_signals();
    unsigned execs = 0, programs = 0;
    for (bool fit = true;;) {
        bool preforks = shell && fit && programs < PROGRAMS_IN_A_ROW;
        pid_t forked = preforks ? start_next_shell(shell) : 0;
        struct message message;
        enum receipt receipt = try_receive(&message, 0);
        if (receipt == CLOSED || (receipt == NO_ROOM && forked))
            break;
        if (message.header.type == MSG_SIGNAL) { /* It crossed with its command's exit. */
            discard(&message);
            continue;
        }
        REQUIRE(message.header.type == MSG_SPAWN);
        /* The daemon then tries another keeper, so this is never said of a command that runs. */
        if (!forked && (receipt == NO_ROOM || !fit || inherited_changed())) {
            answer((struct header){.type = MSG_ALTERED}, NULL, -1);
            break;
        }
        struct command command;
        bool started = spawn(&message, forked, &command);
        discard(&message);
        if (!started)
            continue;
        keep(&command, child_signals);

        programs = command.start == START_PROGRAM ? programs + 1 : 0;
        if (programs)
            continue;
        execs = command.start == START_SHELL_EXECED ? execs + 1 : 0;
        if (shell)
            fit = execs < RETIRE_AFTER;
        else if (execs % RETRY_EVERY == LOAD_AFTER)
            fit = load_shell(command.shell, child_signals);
    }
    _exit(0);
}

noreturn void run_keeper(void) {
    step("start a keeper");
    MUST(setsid());
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    let_guard_finish();
    int self = (int)MUST(syscall(SYS_pidfd_open, getpid(), 0));
    answer((struct header){.type = MSG_DONE, .value = {getpid()}}, NULL, self);
    MUST(close(self));
    keep_commands(NULL);
}
