/* The files that decide what the user's own git does: HEAD, refs, the index and the objects.
 *
 * Git writes each as a draft, then renames or links that into place. The daemon does this last
 * step (sandbox/git/guard.py). It checks what the draft holds and writes a new file, as the command
 * may still have the draft open. */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "broker.h"

static long await_daemon(struct job *job) {
    struct header verdict;
    ssize_t size = TEMP_FAILURE_RETRY(recv(job->fds[0], &verdict, sizeof verdict, 0));
    return size == sizeof verdict ? -verdict.value[0] : -EIO;
}

/* With no draft, `target` is to be removed. If it is shadowed, the daemon only takes note. */
long ask_daemon(const struct request *request, const char *draft, const char *target, bool moving) {
    char paths[2 * PATH_MAX];
    snprintf(paths, sizeof paths, "%s%s", draft, target);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
        return -errno;
    SCOPED_FD far = pair[1];
    long answer = run_aside(&(struct job){*request, await_daemon, {pair[0], -1}, 0, {0}, false, false});
    struct header question = {.type = MSG_GUARDED, .value = {(int32_t)strlen(draft), moving}};
    if (answer == ANSWERED)
        send_on(CHANNEL, question, paths, far, 0); /* If this fails, the worker reads the end. */
    return answer;
}
