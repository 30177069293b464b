/* Starting one command. The keeper is confined already, so this is only vfork and exec. */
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

/* In the child: its streams and its folder. */
int enter_launch(struct launch *launch) {
    for (int fd = 0; fd < 3; fd++)
        if (launch->streams[fd] >= 0 && dup2(launch->streams[fd], fd) < 0)
            return -1;
    launch->failure.stage = STAGE_CWD;
    return chdir(launch->cwd);
}

int exec_command(const struct launch *launch) {
    sigset_t none;
    sigemptyset(&none);
    if (sigprocmask(SIG_SETMASK, &none, NULL) < 0)
        return -1;
    return execvp(launch->argv[0], launch->argv);
}

static int become_command(struct launch *launch) {
    /* On a terminal the keeper leads the session. If the command did, its exit would hang up
     * on whatever it left in the background. */
    if (launch->terminal ? setpgid(0, 0) < 0 || tcsetpgrp(launch->streams[0], getpid()) < 0
                         : setsid() < 0)
        return -1;
    if (drop_keeper_capability() < 0 || enter_launch(launch) < 0)
        return -1;
    launch->failure.stage = STAGE_EXEC;
    return exec_command(launch);
}

static __attribute__((noinline)) pid_t start_by_exec(struct launch *launch) {
    environ = launch->environment; /* execvp searches the command's own PATH. */
    pid_t pid = vfork();
    if (pid == 0) {
        become_command(launch);
        launch->failure.error = errno;
        _exit(127);
    }
    environ = NULL;
    if (pid < 0)
        launch->failure.error = errno;
    return pid;
}

/* Whether it is a shell, and what an exec would load depends on nothing but files. */
static bool suits_loaded_shell(const struct launch *launch, size_t bytes) {
    const char *path = launch->argv[0];
    if (launch->terminal || *path != '/' || strlen(path) >= MAX_SHELL_PATH)
        return false;
    if (bytes > MAX_SHELL_BYTES)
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

static void read_streams(const struct message *request, struct launch *launch) {
    launch->terminal = request->header.value[0] == SPAWN_TERMINAL;
    if (!launch->terminal) {
        REQUIRE(request->fd_count >= 2);
        launch->streams[0] = request->fd_count > 2 ? request->fds[2] : -1;
        launch->streams[1] = request->fds[0];
        launch->streams[2] = request->fds[1];
    }
}

bool read_shell_launch(struct message *request, struct launch *launch) {
    if (request->header.value[0] == SPAWN_FILE_SERVER)
        return false;
    read_launch(request, launch);
    read_streams(request, launch);
    return suits_loaded_shell(launch, request->size);
}

/* Only a change, as a broker is told of each call. */
void adopt_request_umask(const struct message *request) {
    static int current = -1;
    if (request->header.value[2] != current)
        umask((mode_t)(current = request->header.value[2]));
}

static void hold_outputs(struct message *request, struct command *command) {
    command->held[0] = take_descriptor(request, 0);
    command->held[1] = take_descriptor(request, 1);
}

static void start_program(struct message *request, struct command *command, struct launch *launch) {
    read_launch(request, launch);
    read_streams(request, launch);
    if (!launch->terminal)
        hold_outputs(request, command);
    else if (open_terminal(request, command))
        launch->streams[0] = launch->streams[1] = launch->streams[2] = command->held[0];
    else
        launch->failure.error = errno;
    if (suits_loaded_shell(launch, request->size)) {
        strcpy(command->shell, launch->argv[0]);
        command->start = START_SHELL_EXECED;
    }
    if (!launch->failure.error)
        command->pid = start_by_exec(launch);
    if (launch->failure.error && command->pid > 0)
        MUST(waitpid(command->pid, NULL, 0));
    free(launch->argv);
}

static void start_file_server(struct message *request, struct command *command,
                              struct launch *launch) {
    REQUIRE(request->fd_count == 1);
    if ((command->pid = fork()) == 0) {
        become_channel(request->fds[0]);
        run_file_server();
    }
    if (command->pid < 0)
        launch->failure.error = errno;
}

/* False if nothing was started, which the daemon has then been told. */
bool spawn(struct message *request, pid_t started, struct command *command) {
    *command = (struct command){.pid = started, .master = -1, .held = {-1, -1}};
    struct launch launch = {.failure.stage = STAGE_SETUP};
    adopt_request_umask(request);
    if (started) {
        command->start = START_SHELL_FORKED;
        hold_outputs(request, command);
    } else if (request->header.value[0] == SPAWN_FILE_SERVER) {
        start_file_server(request, command, &launch);
    } else {
        start_program(request, command, &launch);
    }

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
