/* Which handler takes which system call. sandbox/notified.py lists the same calls. */
#include <fcntl.h>
#include <sys/syscall.h>

#include "broker.h"

#define INT(index) ((int)a[index])
#define MODE(index) ((mode_t)a[index] & 0xffff)
#define AT(folder, path) ((struct path_argument){INT(folder), a[path]})
#define PATH(index) ((struct path_argument){AT_FDCWD, a[index]})
#define DESCRIPTOR(index) ((struct path_argument){INT(index), 0})

/* Only a trace sends the calls that the filter would have refused by itself. */
static long unknown(const struct request *r) { return deny(r, DENIED_SYSCALL, "", ENOSYS); }

#ifdef SYS_open
/* Newer architectures have only the *at forms. */
static long handle_old_form(const struct request *r) {
    const uint64_t *a = r->args;
    switch (r->number) {
    case SYS_open: return on_open(r, AT_FDCWD, a[0], INT(1), MODE(2));
    case SYS_creat: return on_open(r, AT_FDCWD, a[0], O_CREAT | O_WRONLY | O_TRUNC, MODE(1));
    case SYS_mkdir: return on_mkdir(r, PATH(0), MODE(1));
    case SYS_mknod: return on_mknod(r, PATH(0), MODE(1));
    case SYS_symlink: return on_symlink(r, a[0], PATH(1));
    case SYS_link: return on_link(r, PATH(0), PATH(1), 0);
    case SYS_rename: return on_rename(r, PATH(0), PATH(1), 0);
    case SYS_unlink: return on_unlink(r, PATH(0), 0);
    case SYS_rmdir: return on_unlink(r, PATH(0), AT_REMOVEDIR);
    case SYS_chmod: return on_chmod(r, PATH(0), 0, MODE(1));
    case SYS_chown: return on_chown(r, PATH(0), 0, (uid_t)a[1], (gid_t)a[2]);
    case SYS_lchown: return on_chown(r, PATH(0), AT_SYMLINK_NOFOLLOW, (uid_t)a[1], (gid_t)a[2]);
    case SYS_utime: return on_times(r, PATH(0), 0, a[1], UTIMBUF);
    case SYS_utimes: return on_times(r, PATH(0), 0, a[1], TIMEVALS);
    case SYS_futimesat: return on_times(r, AT(0, 1), 0, a[2], TIMEVALS);
    }
    return unknown(r);
}
#else
#define handle_old_form unknown
#endif

static long dispatch(const struct request *r) {
    const uint64_t *a = r->args;
    switch (r->number) {
    case SYS_openat: return on_open(r, INT(0), a[1], INT(2), MODE(3));
    case SYS_execve: return on_exec(r, AT_FDCWD, a[0]);
    case SYS_execveat: return on_exec(r, INT(0), a[1]);
    case SYS_umask: return on_umask(r);
    case SYS_fallocate: return on_fallocate(r);

    case SYS_mkdirat: return on_mkdir(r, AT(0, 1), MODE(2));
    case SYS_mknodat: return on_mknod(r, AT(0, 1), MODE(2));
    case SYS_symlinkat: return on_symlink(r, a[0], AT(1, 2));
    case SYS_linkat: return on_link(r, AT(0, 1), AT(2, 3), INT(4));
    case SYS_renameat: return on_rename(r, AT(0, 1), AT(2, 3), 0);
    case SYS_renameat2: return on_rename(r, AT(0, 1), AT(2, 3), (unsigned)a[4]);
    case SYS_unlinkat: return on_unlink(r, AT(0, 1), INT(2));

    case SYS_fchmod: return on_chmod(r, DESCRIPTOR(0), 0, MODE(1));
    case SYS_fchmodat: return on_chmod(r, AT(0, 1), 0, MODE(2));
    case SYS_fchmodat2: return on_chmod(r, AT(0, 1), INT(3), MODE(2));
    case SYS_fchown: return on_chown(r, DESCRIPTOR(0), 0, (uid_t)a[1], (gid_t)a[2]);
    case SYS_fchownat: return on_chown(r, AT(0, 1), INT(4), (uid_t)a[2], (gid_t)a[3]);
    case SYS_utimensat: return on_times(r, AT(0, 1), INT(3), a[2], TIMESPECS);
    case SYS_truncate: return on_truncate(r, PATH(0), (off_t)a[1]);
    case SYS_setxattr: return on_xattr(r, PATH(0), 0, false);
    case SYS_lsetxattr: return on_xattr(r, PATH(0), AT_SYMLINK_NOFOLLOW, false);
    case SYS_fsetxattr: return on_xattr(r, DESCRIPTOR(0), 0, false);
    case SYS_removexattr: return on_xattr(r, PATH(0), 0, true);
    case SYS_lremovexattr: return on_xattr(r, PATH(0), AT_SYMLINK_NOFOLLOW, true);
    case SYS_fremovexattr: return on_xattr(r, DESCRIPTOR(0), 0, true);

    case SYS_socket: return on_socket(r);
    case SYS_bind: return on_bind(r);
    case SYS_listen: return on_listen(r);
    case SYS_connect: return on_connect(r);
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg: return on_send(r);

    case SYS_kill: return on_kill(r, INT(0));
    case SYS_fcntl: return on_kill(r, INT(2)); /* F_SETOWN */
    case SYS_setpgid: return on_join(r, INT(1));
    case SYS_tkill:
    case SYS_tgkill:
    case SYS_rt_sigqueueinfo:
    case SYS_rt_tgsigqueueinfo:
    case SYS_pidfd_open:
    case SYS_prlimit64:
    case SYS_sched_setaffinity:
    case SYS_sched_setattr:
    case SYS_sched_setparam:
    case SYS_sched_setscheduler: return on_process(r, INT(0));
    case SYS_setpriority:
    case SYS_ioprio_set: return on_process(r, INT(1));

    case SYS_shmget: return on_ipc_get(r, "shm");
    case SYS_semget: return on_ipc_get(r, "sem");
    case SYS_msgget: return on_ipc_get(r, "msg");
    case SYS_shmat: return on_ipc_use(r, "shm");
    case SYS_semop:
    case SYS_semtimedop: return on_ipc_use(r, "sem");
    case SYS_msgsnd:
    case SYS_msgrcv: return on_ipc_use(r, "msg");
    case SYS_shmctl: return on_ipc_control(r, "shm", INT(1));
    case SYS_semctl: return on_ipc_control(r, "sem", INT(2));
    case SYS_msgctl: return on_ipc_control(r, "msg", INT(1));
    }
    return handle_old_form(r);
}

/* The filter's refusals come first, as they do in the kernel: the handlers rely on them. */
long handle(const struct request *r) {
    long answer = broker.tracing ? refuse_by_argument(r) : UNJUDGED;
    if (answer == UNJUDGED && broker.tracing && !broker.enforcing)
        answer = watch_masks(r);
    return answer == UNJUDGED ? dispatch(r) : answer;
}
