/* The broker makes files under its caller's umask. It leaves the applying to the kernel, as a
 * default ACL takes the place of the umask. */
#include <string.h>

#include "broker.h"

/* Reading a caller's status would double the cost of creating a file. */
static struct {
    pid_t tid;
    mode_t umask;
} known[64];

/* The last call to `umask`, which the kernel carries out some time after the broker has seen it. */
static struct {
    pid_t tid;
    long umask;
} changing;

static bool is_settled(void) {
    long now = changing.tid ? read_status(changing.tid, "Umask", 8) : -1;
    if (now < 0 || now == changing.umask)
        changing.tid = 0;
    return !changing.tid;
}

static mode_t umask_of(pid_t tid) {
    __auto_type slot = &known[(size_t)tid % COUNT(known)];
    if (slot->tid != tid || !broker.enforcing) { /* Only then does it hear of changes. */
        bool lasts = is_settled();
        long umask = read_status(tid, "Umask", 8);
        slot->tid = umask >= 0 && lasts ? tid : 0;
        slot->umask = umask < 0 ? 0077 : (mode_t)umask;
    }
    return slot->umask;
}

void adopt_umask(const struct request *request) {
    static mode_t own = (mode_t)-1;
    mode_t wanted = umask_of(request->tid);
    if (wanted != own)
        umask(own = wanted);
}

void forget_umask(pid_t tid) { known[(size_t)tid % COUNT(known)].tid = 0; }

/* Everyone's is forgotten, as threads share theirs. */
long on_umask(const struct request *request) {
    memset(known, 0, sizeof known);
    changing.tid = request->tid;
    changing.umask = (long)(request->args[0] & 0777);
    return PROCEED;
}
