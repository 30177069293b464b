/* Calls that name another process. The pid is in a register, so these can proceed once judged. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "broker.h"

static int depth_of(pid_t pid) {
    int depth;
    keeper_of(pid, &depth);
    return depth;
}

/* The orphan of a dead keeper has no depth either, until it is swept. */
static bool is_cells_own(pid_t pid) {
    int depth = depth_of(pid);
    return depth > 0 && depth <= KEEPER_DEPTH;
}

static long refuse(const struct request *request, pid_t target) {
    char text[16];
    snprintf(text, sizeof text, "%d", target);
    return deny(request, DENIED_SIGNAL, text, EPERM);
}

long on_process(const struct request *request, pid_t target) {
    if (target <= 0 || target == request->tid)
        return PROCEED; /* Itself, or an error. */
    int depth = depth_of(target);
    if (depth == KEEPER_DEPTH + 1 && is_file_server(target))
        depth = KEEPER_DEPTH;
    if (depth > KEEPER_DEPTH || (depth == KEEPER_DEPTH && is_cells_own(request->tid)))
        return PROCEED;
    return getpgid(target) < 0 ? -ESRCH : refuse(request, target);
}

/* From within its keeper's group, a command could signal the keeper as its own group. */
long on_join(const struct request *request, pid_t group) {
    return group > 0 && depth_of(group) == KEEPER_DEPTH ? refuse(request, group) : PROCEED;
}

/* A group lies within one session, so any member speaks for the rest. Its leader may have gone. */
static pid_t member_of(pid_t group) {
    if (getpgid(group) == group)
        return group;
    DIR *processes = opendir(".");
    if (!processes)
        return 0;
    pid_t found = 0;
    for (struct dirent *entry; !found && (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        found = pid > 0 && getpgid(pid) == group ? pid : 0;
    }
    MUST(closedir(processes));
    return found;
}

/* As `kill` takes it: a process, the caller's group (0), everyone (-1) or a group. */
long on_kill(const struct request *request, pid_t target) {
    if (target >= 0)
        return on_process(request, target);
    if (target == -1 || target == INT_MIN)
        return refuse(request, target);
    pid_t member = member_of(-target);
    return !member ? -ESRCH : depth_of(member) > KEEPER_DEPTH ? PROCEED : refuse(request, target);
}
