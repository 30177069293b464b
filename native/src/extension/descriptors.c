#include "extension/descriptors.h"

#include <errno.h>
#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

static int or_errno(long result) { return result < 0 ? -errno : (int)result; }

int open_memory_file(const char *name) {
    return or_errno(syscall(SYS_memfd_create, name, MFD_CLOEXEC));
}

int open_pidfd(int pid) { return or_errno(syscall(SYS_pidfd_open, pid, 0)); }

int signal_pidfd(int pidfd, int signal) {
    return or_errno(syscall(SYS_pidfd_send_signal, pidfd, signal, NULL, 0));
}
