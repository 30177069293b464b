/* System V objects, whose keys and ids are the whole machine's. The session uses only its own. */
#include <stdio.h>
#include <sys/ipc.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "broker.h"

static long refuse(const struct request *request, const char *kind, long id) {
    char target[48];
    snprintf(target, sizeof target, "%s %ld", kind, id);
    return deny(request, DENIED_IPC, target, EACCES);
}

long on_ipc_get(const struct request *request, const char *kind) {
    uint64_t args[3] = {request->args[0], request->args[1], request->args[2]};
    uint64_t *flags = &args[request->number == SYS_msgget ? 1 : 2], wanted = *flags;
    if ((key_t)args[0] == IPC_PRIVATE || wanted & IPC_CREAT) {
        *flags |= IPC_CREAT | IPC_EXCL; /* So as to know that it is new. */
        long id = or_errno(syscall(request->number, args[0], args[1], args[2]));
        if (id >= 0)
            claim_number(kind, (unsigned long long)id);
        if (id != -EEXIST || wanted & IPC_EXCL)
            return id;
    }
    *flags = wanted & ~(uint64_t)IPC_CREAT;
    long id = or_errno(syscall(request->number, args[0], args[1], args[2]));
    return id < 0 || is_number_claimed(kind, (unsigned long long)id) ? id : refuse(request, kind, id);
}

long on_ipc_use(const struct request *request, const char *kind) {
    int id = (int)request->args[0];
    return id >= 0 && is_number_claimed(kind, (unsigned)id) ? PROCEED : refuse(request, kind, id);
}

/* Ids are reused, so the claim must go with the object. */
long on_ipc_control(const struct request *request, const char *kind, int command) {
    long answer = on_ipc_use(request, kind);
    if (answer != PROCEED || command != IPC_RMID)
        return answer;
    unclaim_number(kind, (unsigned)request->args[0]);
    return or_errno(syscall(request->number, (int)request->args[0], 0, 0, 0)); /* IPC_RMID is 0. */
}
