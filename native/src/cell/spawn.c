/* Starting one command. The keeper is confined already, so this is only vfork and exec, or a fork
 * where the command is the shell that the keeper has loaded. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "keeper.h"

/* With their pointers, strings within these bounds are never too many for an exec. */
enum { MAX_SHELL_BYTES = 65536, MAX_SHELL_STRINGS = 4096 };

static const char *const SHELLS[] = {"bash", "dash", "sh", "zsh"};
/* The loader and the C library read the variables that begin so before a program's `main`, or as
 * they first load a locale. */
static const char *const LOADER_VARIABLES[] = {
    "LD_", "GLIBC_TUNABLES=", "MALLOC_", "LOCPATH=", "GCONV_PATH=",
};

struct failure {
    enum launch_stage stage;
    int error;
};

struct launch {
    const char *cwd;
    char **argv, **environment;
    int streams[3]; /* -1 leaves the view's /dev/null */
    bool terminal;
    /* A vforked child shares this memory until it execs, and says here how far it got. */
    volatile struct failure failure;
};

/* In the child. With no `shell`, or if that cannot begin, it execs. */
static int become_command(struct launch *launch, const struct loaded_shell *shell) {
    /* On a terminal the keeper leads the session. If the command did, its exit would hang up
     * on whatever it left in the background. */
    if (launch->terminal ? setpgid(0, 0) < 0 || tcsetpgrp(launch->streams[0], getpid()) < 0
                         : setsid() < 0)
        return -1;
    for (int fd = 0; fd < 3; fd++)
        if (launch->streams[fd] >= 0 && dup2(launch->streams[fd], fd) < 0)
            return -1;
    if (drop_keeper_capability() < 0)
        return -1;
    launch->failure.stage = STAGE_CWD;
    if (chdir(launch->cwd) < 0)
        return -1;
    launch->failure.stage = STAGE_EXEC;
    if (shell)
        shell->run(launch->argv, launch->environment);
    sigset_t none;
    sigemptyset(&none);
    if (sigprocmask(SIG_SETMASK, &none, NULL) < 0)
        return -1;
    return execvp(launch->argv[0], launch->argv);
}

static __attribute__((noinline)) pid_t start_by_exec(struct launch *launch) {
    environ = launch->environment; /* execvp searches the command's own PATH. */
    pid_t pid = vfork();
    if (pid == 0) {
        become_command(launch, NULL);
        launch->failure.error = errno;
        _exit(127);
    }
    environ = NULL;
    if (pid < 0)
        launch->failure.error = errno;
    return pid;
}

/* Like vfork, this returns once the child has its process group and its terminal, so that no
 * signal for the command is lost. The child tells that by closing a pipe. */
static pid_t start_by_fork(struct launch *launch, const struct loaded_shell *shell) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return start_by_exec(launch);
    pid_t pid = fork();
    if (pid == 0) {
        environ = launch->environment;
        become_command(launch, shell);
        struct failure failure = {launch->failure.stage, errno};
        _exit(write(ends[1], &failure, sizeof failure) < 0 ? 126 : 127);
    }
    struct failure failure = {STAGE_SETUP, pid < 0 ? errno : 0};
    MUST(close(ends[1]));
    MUST(TEMP_FAILURE_RETRY(read(ends[0], &failure, sizeof failure)));
    MUST(close(ends[0]));
    launch->failure = failure;
    return pid;
}

/* Whether it is a shell, and what an exec would load depends on nothing but files. */
static bool suits_loaded_shell(const struct launch *launch, size_t bytes) {
    const char *path = launch->argv[0];
    if (*path != '/' || strlen(path) >= MAX_SHELL_PATH || bytes > MAX_SHELL_BYTES)
        return false;
    bool known = false;
    for (size_t i = 0; i < COUNT(SHELLS); i++)
        known |= !strcmp(strrchr(path, '/') + 1, SHELLS[i]);
    if (!known)
        return false;
    char **variable = launch->environment;
    for (; *variable; variable++)
        for (size_t i = 0; i < COUNT(LOADER_VARIABLES); i++)
            if (!strncmp(*variable, LOADER_VARIABLES[i], strlen(LOADER_VARIABLES[i])))
                return false;
    return variable - launch->argv <= MAX_SHELL_STRINGS;
}

/* From the cell's own devpts, so that the name of the terminal means something inside. */
static bool open_own_terminal(struct command *command) {
    int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    return (command->master = open("/dev/ptmx", flags)) >= 0 && unlockpt(command->master) == 0 &&
           (command->held[0] = ioctl(command->master, TIOCGPTPEER, flags)) >= 0;
}

static bool open_terminal(struct message *request, struct command *command) {
    struct winsize size = {
        .ws_row = (unsigned short)request->header.value[3],
        .ws_col = (unsigned short)request->header.value[4],
    };
    if (request->fd_count)
        command->held[0] = take_descriptor(request, 0);
    return (request->fd_count || open_own_terminal(command)) &&
           ioctl(command->held[0], TIOCSWINSZ, &size) == 0 &&
           ioctl(command->held[0], TIOCSCTTY, 0) == 0;
}

/* One allocation holds argv, a NULL, the environment and a NULL. */
static void read_launch(struct message *request, struct launch *launch) {
    launch->cwd = next_string(request);
    size_t count = count_strings(request), argc = (size_t)request->header.value[1];
    REQUIRE(argc >= 1 && argc <= count);
    if (!(launch->argv = calloc(count + 2, sizeof *launch->argv)))
        die();
    for (size_t i = 0; i < count; i++)
        launch->argv[i + (i >= argc)] = next_string(request);
    launch->environment = launch->argv + argc + 1;
}

static void start_program(struct message *request, const struct loaded_shell *shell,
                          struct command *command, struct launch *launch) {
    read_launch(request, launch);
    launch->terminal = request->header.value[0] == SPAWN_TERMINAL;
    if (!launch->terminal) {
        launch->streams[0] = request->fd_count > 2 ? request->fds[2] : -1;
        launch->streams[1] = command->held[0] = take_descriptor(request, 0);
        launch->streams[2] = command->held[1] = take_descriptor(request, 1);
    } else if (open_terminal(request, command)) {
        launch->streams[0] = launch->streams[1] = launch->streams[2] = command->held[0];
    } else {
        launch->failure.error = errno;
    }
    if (suits_loaded_shell(launch, request->size)) {
        strcpy(command->shell, launch->argv[0]);
        command->start = shell && shell->is_at(command->shell) ? START_SHELL_FORKED
                                                               : START_SHELL_EXECED;
    }
    if (!launch->failure.error)
        command->pid = command->start == START_SHELL_FORKED ? start_by_fork(launch, shell)
                                                            : start_by_exec(launch);
    if (launch->failure.error && command->pid > 0)
        MUST(waitpid(command->pid, NULL, 0));
    free(launch->argv);
}

static void start_file_server(struct message *request, struct command *command,
                              struct launch *launch) {
    REQUIRE(request->fd_count == 1);
    if ((command->pid = fork()) == 0) {
        become_channel(request->fds[0]);
        MUST(drop_keeper_capability());
        run_file_server();
    }
    if (command->pid < 0)
        launch->failure.error = errno;
}

/* False if nothing was started, which the daemon has then been told. */
bool spawn(struct message *request, const struct loaded_shell *shell, struct command *command) {
    *command = (struct command){.master = -1, .held = {-1, -1}};
    struct launch launch = {.failure.stage = STAGE_SETUP};
    umask((mode_t)request->header.value[2]);
    if (request->header.value[0] == SPAWN_FILE_SERVER)
        start_file_server(request, command, &launch);
    else
        start_program(request, shell, command, &launch);

    struct failure failure = launch.failure;
    if (failure.error) {
        struct header failed = {.type = MSG_FAILED, .value = {failure.error, failure.stage}};
        answer(failed, "start the command", -1);
        for (size_t i = 0; i < COUNT(command->held); i++)
            if (command->held[i] >= 0)
                MUST(close(command->held[i]));
    } else if (request->header.value[0] != SPAWN_BRIEFLY) {
        answer((struct header){.type = MSG_DONE}, NULL, command->master);
        command->announced = true;
    }
    if (command->master >= 0)
        MUST(close(command->master));
    return !failure.error;
}
