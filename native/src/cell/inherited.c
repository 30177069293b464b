/* What a command can change about its keeper, and the next command would inherit. */
#include <sched.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell.h"

enum { IOPRIO_WHO_PROCESS = 1 };

struct inherited remembered;

static void look(struct inherited *now) {
    memset(now, 0, sizeof *now);
    for (int resource = 0; resource < RLIM_NLIMITS; resource++)
        MUST(getrlimit(resource, &now->limits[resource]));
    MUST(syscall(SYS_sched_getaffinity, 0, sizeof now->processors, now->processors));
    now->nice = MUST(syscall(SYS_getpriority, PRIO_PROCESS, 0));
    now->policy = MUST(syscall(SYS_sched_getscheduler, 0));
    now->io_priority = MUST(syscall(SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0));
}

void remember_inherited(void) { look(&remembered); }

/* In a new keeper. Only this one value is noted anew: a command may have altered another. */
void limit_tasks(int most) {
    struct rlimit *limit = &remembered.limits[RLIMIT_NPROC];
    if (limit->rlim_cur > (rlim_t)most)
        limit->rlim_cur = (rlim_t)most;
    if (limit->rlim_max > (rlim_t)most)
        limit->rlim_max = (rlim_t)most;
    MUST(setrlimit(RLIMIT_NPROC, limit));
}

bool inherited_changed(void) {
    struct inherited now;
    look(&now);
    return memcmp(&now, &remembered, sizeof now) != 0;
}
