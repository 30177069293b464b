/* Starting one command. The keeper is confined already, so this is only vfork and exec. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cell.h"

struct launch {
    const char *cwd;
    char **argv, **environment;
    int streams[3]; /* -1 leaves the view's /dev/null */
    bool terminal;
    /* The child shares this memory until it execs, and says here how far it got. */
    volatile enum launch_stage stage;
    volatile int error;
};

static int become_command(struct launch *launch) {
    /* On a terminal the keeper leads the session. If the command did, its exit would hang up
     * on whatever it left in the background. */
    if (launch->terminal ? setpgid(0, 0) < 0 || tcsetpgrp(launch->streams[0], getpid()) < 0
                         : setsid() < 0)
        return -1;
    for (int fd = 0; fd < 3; fd++)
        if (launch->streams[fd] >= 0 && dup2(launch->streams[fd], fd) < 0)
            return -1;
    launch->stage = STAGE_CWD;
    if (chdir(launch->cwd) < 0)
        return -1;
    launch->stage = STAGE_EXEC;
    sigset_t none;
    sigemptyset(&none);
    if (sigprocmask(SIG_SETMASK, &none, NULL) < 0)
        return -1;
    return execvp(launch->argv[0], launch->argv);
}

static __attribute__((noinline)) pid_t start(struct launch *launch) {
    environ = launch->environment; /* execvp searches the command's own PATH. */
    pid_t pid = vfork();
    if (pid == 0) {
        become_command(launch);
        launch->error = errno;
        _exit(127);
    }
    environ = NULL;
    if (pid < 0)
        launch->error = errno;
    else if (launch->error)
        MUST(waitpid(pid, NULL, 0));
    return pid;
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

static void start_program(struct message *request, struct command *command,
                          struct launch *launch) {
    read_launch(request, launch);
    launch->terminal = request->header.value[0] == SPAWN_TERMINAL;
    if (!launch->terminal) {
        launch->streams[0] = request->fd_count > 2 ? request->fds[2] : -1;
        launch->streams[1] = command->held[0] = take_descriptor(request, 0);
        launch->streams[2] = command->held[1] = take_descriptor(request, 1);
    } else if (open_terminal(request, command)) {
        launch->streams[0] = launch->streams[1] = launch->streams[2] = command->held[0];
    } else {
        launch->error = errno;
    }
    if (!launch->error)
        command->pid = start(launch);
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
        launch->error = errno;
}

/* False if nothing was started, which the daemon has then been told. */
bool spawn(struct message *request, struct command *command) {
    *command = (struct command){.master = -1, .held = {-1, -1}};
    struct launch launch = {.stage = STAGE_SETUP};
    umask((mode_t)request->header.value[2]);
    if (request->header.value[0] == SPAWN_FILE_SERVER)
        start_file_server(request, command, &launch);
    else
        start_program(request, command, &launch);

    if (launch.error) {
        struct header failed = {.type = MSG_FAILED, .value = {launch.error, launch.stage}};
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
    return !launch.error;
}
