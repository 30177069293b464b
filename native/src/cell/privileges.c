/* Capabilities and the seccomp filter. */
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell.h"

void drop_privileges(uint32_t kept_capabilities) {
    step("drop capabilities");
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    if (kept_capabilities) { /* One can be made inheritable only while the bounding set has it. */
        MUST(syscall(SYS_capget, &header, sets));
        sets[0].inheritable = kept_capabilities;
        MUST(syscall(SYS_capset, &header, sets));
    }
    /* EINVAL ends the list. EPERM: an ordinary user may not shrink the bounding set, and
     * no_new_privs keeps it out of reach all the same. */
    for (unsigned long capability = 0; prctl(PR_CAPBSET_DROP, capability) == 0; capability++)
        continue;
    if (errno != EINVAL && errno != EPERM)
        die();
    sets[0].effective = sets[0].permitted = sets[0].inheritable = kept_capabilities;
    sets[1].effective = sets[1].permitted = sets[1].inheritable = 0;
    MUST(syscall(SYS_capset, &header, sets));
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_DUMPABLE, 0));
}

/* That one alone: an unconfined keeper of root's has them all, and passes them on. */
bool has_keeper_capability(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    MUST(syscall(SYS_capget, &header, sets));
    return sets[0].permitted == 1u << KEEPER_CAPABILITY && !sets[1].permitted;
}

bool keep_capability_on_exec(void) {
    return prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, KEEPER_CAPABILITY, 0, 0) == 0;
}

/* For a keeper's child, before it becomes a command. */
int drop_keeper_capability(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    return has_keeper_capability() ? (int)syscall(SYS_capset, &header, none) : 0;
}

/* Returns what the flags ask for, such as a listener. */
int load_filter(int program_fd, unsigned flags) {
    step("load the seccomp filter");
    struct sock_filter code[BPF_MAXINSNS];
    size_t size = (size_t)MUST(pread(program_fd, code, sizeof code, 0));
    REQUIRE(size % sizeof code[0] == 0);
    struct sock_fprog program = {.len = (unsigned short)(size / sizeof code[0]), .filter = code};
    return (int)MUST(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program));
}
