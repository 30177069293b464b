/* Turning an idle keeper into a loaded shell: it execs the shell, with a library preloaded that
 * takes over before `main` and goes on keeping commands (preload/shell.c).
 *
 * An exec makes a process dumpable, and other commands may be running meanwhile. Until the library
 * has hidden it again, something else must keep them from tracing the keeper, writing its memory
 * or taking its socket. With namespaces that is a capability which they lack, and without them it
 * is the broker. A keeper that has neither stays as it is.
 *
 * Nor can an exec be taken back. If the shell were static, or its loader ignored the library, the
 * keeper would be lost along with the command that was on its way. So a child tries it first. */
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "broker/broker.h"
#include "keeper.h"

enum { TRIAL_MS = 250 };
enum trial { PASSED, FAILED, LEFT_BEHIND /* The child was killed, and has not been reaped */ };
/* With less, the kernel might refuse arguments that the loaded shell would take. */
enum { MIN_STACK = 1 << 20 };

/* setup.py links the library into the program, so it is there whatever a view may read. */
extern const char shell_library[] __attribute__((weak)), shell_library_end[] __attribute__((weak));

static const char *const SHELL_FOLDERS[] = {"/usr/bin", "/bin", "/usr/local/bin"};
/* Whoever can write these chooses the code that a shell loads. */
static const char *const LOADER_PATHS[] = {
    "/etc", "/etc/ld.so.cache", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib",
};

static bool commands_can_write(const char *path, bool has_namespaces) {
    char real[PATH_MAX];
    if (!realpath(path, real))
        return errno != ENOENT;
    if (!has_namespaces)
        return zone_by_name(real) != ZONE_READABLE;
    struct statvfs mount;
    return statvfs(real, &mount) < 0 || !(mount.f_flag & ST_RDONLY);
}

/* The shell's code will run in the keeper, so no command may have had a say in it. */
static bool is_trusted(const char *shell, bool has_namespaces) {
    bool installed = false;
    for (size_t i = 0; i < COUNT(SHELL_FOLDERS); i++)
        installed |= is_within(shell, SHELL_FOLDERS[i]);
    if (!installed || commands_can_write(shell, has_namespaces))
        return false;
    for (size_t i = 0; i < COUNT(LOADER_PATHS); i++)
        if (commands_can_write(LOADER_PATHS[i], has_namespaces))
            return false;
    /* A library that is listed there could do anything as it starts, once and not each time. */
    return access("/etc/ld.so.preload", F_OK) < 0 && errno == ENOENT;
}

static bool prepare_handover(const char *path, struct handover *handover) {
    char shell[PATH_MAX];
    struct rlimit stack;
    MUST(getrlimit(RLIMIT_STACK, &stack));
    bool confined = MUST(prctl(PR_GET_DUMPABLE)) == 0;
    if (!shell_library || !confined || stack.rlim_cur < MIN_STACK || inherited_changed())
        return false;
    if (!realpath(path, shell) || strlen(shell) >= sizeof handover->shell)
        return false;
    memset(handover, 0, sizeof *handover);
    strcpy(handover->shell, shell);
    handover->inherited = remembered;
    handover->has_capability = has_keeper_capability();
    MUST(clock_gettime(CLOCK_REALTIME_COARSE, &handover->began));
    return is_trusted(shell, handover->has_capability);
}

/* A sealed memory file, or -1. */
static int store_library(const struct handover *handover) {
    int file = memfd_create("corral-shell", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return -1;
    size_t size = (size_t)(shell_library_end - shell_library);
    if (write(file, shell_library, size) == (ssize_t)size &&
        write(file, handover, sizeof *handover) == (ssize_t)sizeof *handover &&
        fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) == 0)
        return file;
    MUST(close(file));
    return -1;
}

/* `argument` marks the trial. Returns only if the exec failed. */
static void exec_shell(const struct handover *handover, int library, char *argument) {
    char preload[48];
    snprintf(preload, sizeof preload, "LD_PRELOAD=/proc/self/fd/%d", library);
    if (fcntl(library, F_SETFD, 0) == 0 && (!handover->has_capability || keep_capability_on_exec()))
        execve(handover->shell, (char *[]){KEEPER_NAME, argument, NULL}, (char *[]){preload, NULL});
}

/* With no namespaces, a command may trace the trial as it may any other command. It must not leave
 * a process of its own under this keeper, where nobody would look for it. */
static bool forbid_forks(void) {
#define REFUSE(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), \
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)
    struct sock_filter code[] = {
        /* The view's own filter checks the architecture, and refuses clone3. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(SYS_clone),
#ifdef SYS_fork
        REFUSE(SYS_fork),
        REFUSE(SYS_vfork),
#endif
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(code), code};
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) == 0;
}

static enum trial try_in_child(const struct handover *handover, int library, int child_signals) {
    struct signalfd_siginfo earlier;
    if (read(child_signals, &earlier, sizeof earlier) < 0 && errno != EAGAIN)
        die();
    pid_t keeper = getpid(), pid = fork();
    if (pid < 0)
        return FAILED;
    if (pid == 0) {
        /* Nobody else would end it, should the keeper be killed meanwhile. */
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == keeper && setsid() >= 0 && forbid_forks())
            exec_shell(handover, library, "--version");
        _exit(1);
    }
    /* A command may stop or trace the child, so this never waits for it without an end. */
    int status;
    if (poll(&(struct pollfd){child_signals, POLLIN, 0}, 1, TRIAL_MS) > 0 &&
        MUST(waitpid(pid, &status, WNOHANG)) == pid)
        return WIFEXITED(status) && WEXITSTATUS(status) == TRIAL_EXIT_CODE ? PASSED : FAILED;
    MUST(kill(pid, SIGKILL));
    return LEFT_BEHIND;
}

/* Returns only if the shell was not loaded, and then says whether the keeper is fit to go on. */
bool load_shell(const char *path, int child_signals) {
    struct handover handover;
    int library = prepare_handover(path, &handover) ? store_library(&handover) : -1;
    if (library < 0)
        return true;
    enum trial trial = try_in_child(&handover, library, child_signals);
    if (trial == PASSED) {
        MUST(fcntl(CHANNEL, F_SETFD, 0));
        exec_shell(&handover, library, NULL);
        MUST(fcntl(CHANNEL, F_SETFD, FD_CLOEXEC));
    }
    MUST(close(library));
    return trial != LEFT_BEHIND;
}
