/* The folders of processes in the host's /proc. Landlock cannot tell the session's from the host's,
 * so it closes them all, and the broker opens the session's. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "broker.h"

/* As `ps` does, going through every number, rather than by way of /proc/self. */
bool names_broker(const char *path, const struct place *place) {
    char own[32];
    if (!broker.enforcing || !is_within(place->path, "/proc"))
        return false;
    snprintf(own, sizeof own, "/proc/%d", getpid());
    return is_within(place->path, own) && strstr(path, own + strlen("/proc/"));
}

/* `place` lies in /proc, and was found with the broker as `self`. This pins what the caller meant
 * by it. ELOOP: that is a link, which leads to an ordinary file. */
int find_in_proc(const struct request *request, const struct place *place, bool writing) {
    const char *whole = place->path + strlen("/proc"), *rest = "";
    char *end, name[PATH_MAX + 64];
    pid_t pid = 0;
    if (!strcmp(whole, "/self") || !strcmp(whole, "/thread-self"))
        pid = getpid();
    else if (!strcmp(whole, "/mounts") || !strcmp(whole, "/net"))
        pid = getpid(), rest = whole;
    else if (*whole)
        pid = (pid_t)strtol(whole + 1, &end, 10), rest = end;
    if (pid <= 0 || (*rest && *rest != '/'))
        return NOT_OF_A_PROCESS;

    int depth = 0;
    if (pid == getpid()) {
        pid = (pid_t)read_status(request->tid, "Tgid", 10);
        int length = snprintf(name, sizeof name, "/task/%d", getpid());
        if (is_within(rest, name))
            pid = request->tid, rest += length;
        depth = KEEPER_DEPTH + 1;
    }
    snprintf(name, sizeof name, "%d", pid);
    /* Pinned before it is judged, so that its number cannot pass to another. */
    SCOPED_FD process = open(name, O_PATH | O_CLOEXEC);
    if (!depth)
        keeper_of(pid, &depth);
    if (depth == KEEPER_DEPTH + 1 && is_file_server(pid))
        depth = KEEPER_DEPTH;
    /* The open folder of a process serves as a pidfd, and would let a command signal its keeper. */
    if (process < 0 || depth < KEEPER_DEPTH + (writing || !*rest) || !is_waiting(request))
        return -ENOENT;
    /* The host's network settings are not the process's own. */
    if (writing && strstr(rest, "/net/"))
        return -EACCES;
    snprintf(name, sizeof name, ".%s", rest);
    int file = open_exactly(process, name, O_PATH);
    struct stat status;
    if (file < 0 || (fstat(file, &status) == 0 && !S_ISLNK(status.st_mode)))
        return (int)or_errno(file);
    close_scoped(&file);
    return -ELOOP;
}
