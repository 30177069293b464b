/* What the parts of a keeper share. preload/shell.c explains the loaded shell. */
#pragma once
#include <time.h>

#include "cell.h"

enum { MAX_SHELL_PATH = 64 };

/* preload/shell.c */
struct loaded_shell {
    /* Whether an exec of `path` would load exactly what is loaded. */
    bool (*is_at)(const char *path);
    /* In a fork of the keeper: copies the pages that the shell will write, also below `stack`. */
    void (*map_in)(char *stack);
    /* In a fork of the keeper, in place of that exec. Returns only if it could not begin. */
    void (*run)(char **argv, char **environment);
};

/* spawn.c */
enum start {
    START_PROGRAM,      /* Nothing that a loaded shell could have run */
    START_SHELL_EXECED, /* A shell that was not the loaded one */
    START_SHELL_FORKED,
};
struct command {
    pid_t pid;
    bool announced; /* Whether the daemon has been told that it started */
    int master;     /* The terminal's master, or -1 */
    int held[2];    /* Its output's write ends, kept open until the tree is empty */
    enum start start;
    char shell[MAX_SHELL_PATH]; /* As the command named it, unless it is START_PROGRAM */
};
struct launch {
    const char *cwd;
    char **argv, **environment;
    int streams[3]; /* -1 leaves the view's /dev/null */
    bool terminal;
    /* A vforked child shares this memory until it execs, and says here how far it got. */
    volatile struct failure {
        enum launch_stage stage;
        int error;
    } failure;
};
/* `started` is the pid of the command if it has been started already, and otherwise 0. */
bool spawn(struct message *request, pid_t started, struct command *command);
/* False unless a loaded shell could run it. */
bool read_shell_launch(struct message *request, struct launch *launch);
void adopt_request_umask(const struct message *request);
int enter_launch(struct launch *launch);
int exec_command(const struct launch *launch);

/* prefork.c */
/* Waits for the next request, and leaves it unread. If a fork of the loaded shell could run it,
 * gives that command's pid, and otherwise 0. */
pid_t start_next_shell(const struct loaded_shell *shell);

/* keeper.c */
noreturn void keep_commands(const struct loaded_shell *shell);

/* load_shell.c */
#define KEEPER_NAME "corral-cell"
enum { TRIAL_EXIT_CODE = 73 }; /* An exit code that no shell gives for `--version`. */
/* What outlasts the exec. It follows the library in their memory file. */
struct handover {
    struct inherited inherited;
    struct timespec began;
    bool has_capability;
    char shell[MAX_SHELL_PATH]; /* Its real path */
};
bool load_shell(const char *path, int child_signals);
