/* Signalling a tree of processes. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "cell.h"

struct pids {
    pid_t *at;
    size_t count, capacity;
};

static void append(struct pids *list, pid_t pid) {
    if (list->count == list->capacity) {
        list->capacity = list->capacity ? list->capacity * 2 : 64;
        if (!(list->at = reallocarray(list->at, list->capacity, sizeof pid)))
            die();
    }
    list->at[list->count++] = pid;
}

/* A process may end at any point of the walk, and then has no children to list. */
static void unless_gone(void) {
    if (errno != ENOENT && errno != ESRCH)
        die();
}

static void append_thread_children(const char *proc, pid_t process, pid_t thread, pid_t spared,
                                   struct pids *list) {
    char path[320];
    snprintf(path, sizeof path, "%s/%d/task/%d/children", proc, process, thread);
    FILE *children = fopen(path, "re");
    if (!children)
        return unless_gone();
    for (pid_t child; fscanf(children, "%d", &child) == 1;)
        if (child != spared)
            append(list, child);
    MUST(fclose(children));
}

static void append_children(const char *proc, pid_t parent, pid_t spared, struct pids *list) {
    char path[320];
    snprintf(path, sizeof path, "%s/%d/task", proc, parent);
    /* The folder has two links, and one for each thread. Asking is faster than listing it. */
    struct stat status;
    if (stat(path, &status) == 0 && status.st_nlink == 3)
        return append_thread_children(proc, parent, parent, spared, list);
    DIR *threads = opendir(path);
    if (!threads)
        return unless_gone();
    for (struct dirent *thread; (thread = readdir(threads));)
        if (thread->d_name[0] != '.')
            append_thread_children(proc, parent, atoi(thread->d_name), spared, list);
    MUST(closedir(threads));
}

static void send_signal(pid_t target, int signal) {
    /* EPERM: an unconfined command has changed its user, and is beyond this process. */
    if (kill(target, signal) < 0 && errno != ESRCH && errno != EPERM)
        die();
}

/* Signals all beneath `root`, but for the branch of `spared`, and returns how many there were.
 *
 * The tree is listed before any of it dies and is reparented. Signals go to whole process groups,
 * which a fork cannot outrun, and to parents first, so that a shell does not go on to its next
 * command. A command's groups hold only its own tree, as it has a session of its own. */
size_t signal_descendants(const char *proc, pid_t root, pid_t spared, int signal) {
    struct pids tree = {0}, targets = {0};
    append_children(proc, root, spared, &tree);
    pid_t own_group = getpgrp();
    for (size_t i = 0; i < tree.count; i++) {
        append_children(proc, tree.at[i], spared, &tree);
        pid_t group = getpgid(tree.at[i]);
        pid_t target = group > 1 && group != own_group ? -group : tree.at[i];
        size_t seen = 0;
        while (seen < targets.count && targets.at[seen] != target)
            seen++;
        if (seen == targets.count)
            append(&targets, target);
    }
    for (size_t i = 0; i < targets.count; i++) {
        send_signal(targets.at[i], signal);
        if (signal != SIGKILL)
            send_signal(targets.at[i], SIGCONT); /* A stopped process acts on nothing else. */
    }
    free(tree.at);
    free(targets.at);
    return tree.count;
}

/* How many of the cell's brokers guard a git folder. One that is killed cannot remove the locks
 * that commands have left there, so they get a moment to end by themselves. */
static _Atomic int *guard_count;

void share_guard_count(void) {
    guard_count = mmap(NULL, sizeof *guard_count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (guard_count == MAP_FAILED)
        die();
}

void count_guards(int change) { *guard_count += change; }

/* In a view, as a command can trace the file servers that descend from it. */
void hide_guard_count(void) { MUST(munmap((void *)guard_count, sizeof *guard_count)); }

static void wait_for_guards(void) {
    const struct timespec pause = {.tv_nsec = 200000};
    for (int pauses = 0; *guard_count > 0 && pauses < 5000; pauses++)
        if (nanosleep(&pause, NULL) < 0 && errno != EINTR)
            die();
}

/* For a process on its way out. */
void end_all_children(void) {
    wait_for_guards();
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    const struct timespec pause = {.tv_nsec = SWEEP_MS * 1000000};
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    for (;;) {
        pid_t pid = waitpid(-1, NULL, WNOHANG | __WALL);
        if (pid < 0)
            return;
        if (pid > 0)
            continue;
        signal_descendants("/proc", getpid(), 0, SIGKILL);
        if (sigtimedwait(&child_ended, NULL, &pause) < 0 && errno != EAGAIN && errno != EINTR)
            die();
    }
}
