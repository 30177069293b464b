/* Takes each system call to its handler, by the table in common/brokered_calls.h. */
#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/syscall.h>

#include "broker.h"

/* The table's words for a call's arguments. */
#define INT(index) ((int)a[index])
#define MODE(index) ((mode_t)a[index] & 0xffff)
#define OWNER(index) (uid_t)a[index], (gid_t)a[index + 1]
#define AT(folder, path) ((struct path_argument){INT(folder), a[path]})
#define PATH(index) ((struct path_argument){AT_FDCWD, a[index]})
#define DESCRIPTOR(index) ((struct path_argument){INT(index), 0})
#define CREAT (O_CREAT | O_WRONLY | O_TRUNC)

/* And for what a trace looks at. */
#define SEE(path, how, operation) look_for_mask(r, path, how, DENIED_##operation)
#define SEE_OPEN(path, flags) look_for_mask_at_open(r, path, flags)
#define NOTHING (void)0
#define UNLESS_NOFOLLOW(index) (a[index] & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW)
#define IF_MODE(index) (INT(index) == F_OK ? 0 : USES)

#define CALL(name, when, argument, handler, look) \
    case SYS_##name: \
        if (traces_masks) \
            look; \
        return handler;
#ifdef SYS_open
#define OLD_CALL(name, when, argument, handler, look) \
    case SYS_##name: \
        if (traces_masks) \
            look; \
        return handler;
#else
#define OLD_CALL(...)
#endif

static long dispatch(const struct request *r) {
    const uint64_t *a = r->args;
    bool traces_masks = broker.tracing && !broker.enforcing;
    switch (r->number) {
#include "common/brokered_calls.h"
    }
    /* Only a trace sends the calls that the filter would have refused by itself. */
    return deny(r, DENIED_SYSCALL, "", ENOSYS);
}

/* The filter's refusals come first, as they do in the kernel: the handlers rely on them. */
long handle(const struct request *r) {
    long answer = broker.tracing ? refuse_by_argument(r) : UNJUDGED;
    return answer == UNJUDGED ? dispatch(r) : answer;
}
