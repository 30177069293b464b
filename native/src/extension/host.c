#include "extension/host.h"

#include <errno.h>
#include <unistd.h>

#include "common/landlock.h"

int landlock_abi(void) {
    long abi = syscall(SYSCALL_CREATE_RULESET, NULL, 0, CREATE_RULESET_VERSION);
    return abi < 0 ? -errno : (int)abi;
}

int landlock_try(uint64_t rights, uint64_t scopes) {
    struct ruleset_attr attributes = {.files = rights, .scopes = scopes};
    long fd = syscall(SYSCALL_CREATE_RULESET, &attributes, sizeof attributes, 0);
    return fd < 0 || close((int)fd) < 0 ? errno : 0;
}
