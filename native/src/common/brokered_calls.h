/* The one table of the system calls that can go to the broker. It is included once for the broker's
 * dispatch (cell/broker/calls.c), and once for the daemon, which builds the seccomp filter from it.
 *
 * CALL(name, when it is sent, the argument that decides that, its handler, what a trace looks at)
 *
 * local/sandbox/seccomp_rules.py says what each `when` means. The last column is for a trace with
 * namespaces, where a mask may stop the call (cell/broker/masks.c). Newer architectures lack the
 * OLD_CALLs. */

CALL(openat, OPENS, 2, on_open(r, INT(0), a[1], INT(2), MODE(3)), SEE_OPEN(AT(0, 1), INT(2)))
OLD_CALL(open, OPENS, 1, on_open(r, AT_FDCWD, a[0], INT(1), MODE(2)), SEE_OPEN(PATH(0), INT(1)))
OLD_CALL(creat, CHANGES_PATH, 0, on_open(r, AT_FDCWD, a[0], CREAT, MODE(1)), SEE_OPEN(PATH(0), CREAT))
CALL(openat2, LOOKS, 0, trace_openat2(r), NOTHING)
CALL(execve, USES_FILE, 0, on_exec(r, AT_FDCWD, a[0]), SEE(PATH(0), FOLLOW, READ))
CALL(execveat, USES_FILE, 0, on_exec(r, INT(0), a[1]), SEE(AT(0, 1), UNLESS_NOFOLLOW(4), READ))
CALL(umask, SHARES_HOST, 0, on_umask(r), NOTHING)
CALL(fallocate, ALLOCATES, 1, on_fallocate(r), NOTHING)
CALL(fsync, SYNCS, 0, on_fsync(r), NOTHING)
CALL(syncfs, ENDS_COMMAND, 0, on_command_end(r), NOTHING)

CALL(mkdirat, CHANGES_PATH, 0, on_mkdir(r, AT(0, 1), MODE(2)), SEE(AT(0, 1), 0, REPLACE))
OLD_CALL(mkdir, CHANGES_PATH, 0, on_mkdir(r, PATH(0), MODE(1)), SEE(PATH(0), 0, REPLACE))
CALL(mknodat, CHANGES_PATH, 0, on_mknod(r, AT(0, 1), MODE(2)), SEE(AT(0, 1), 0, REPLACE))
OLD_CALL(mknod, CHANGES_PATH, 0, on_mknod(r, PATH(0), MODE(1)), SEE(PATH(0), 0, REPLACE))
CALL(symlinkat, CHANGES_PATH, 0, on_symlink(r, a[0], AT(1, 2)), SEE(AT(1, 2), 0, REPLACE))
OLD_CALL(symlink, CHANGES_PATH, 0, on_symlink(r, a[0], PATH(1)), SEE(PATH(1), 0, REPLACE))
CALL(linkat, CHANGES_PATH, 0, on_link(r, AT(0, 1), AT(2, 3), INT(4)),
     (SEE(AT(0, 1), a[4] & AT_SYMLINK_FOLLOW ? FOLLOW : 0, READ), SEE(AT(2, 3), 0, REPLACE)))
OLD_CALL(link, CHANGES_PATH, 0, on_link(r, PATH(0), PATH(1), 0),
         (SEE(PATH(0), 0, READ), SEE(PATH(1), 0, REPLACE)))
CALL(renameat2, CHANGES_PATH, 0, on_rename(r, AT(0, 1), AT(2, 3), (unsigned)a[4]),
     (SEE(AT(0, 1), 0, REPLACE), SEE(AT(2, 3), 0, REPLACE)))
CALL(renameat, CHANGES_PATH, 0, on_rename(r, AT(0, 1), AT(2, 3), 0),
     (SEE(AT(0, 1), 0, REPLACE), SEE(AT(2, 3), 0, REPLACE)))
OLD_CALL(rename, CHANGES_PATH, 0, on_rename(r, PATH(0), PATH(1), 0),
         (SEE(PATH(0), 0, REPLACE), SEE(PATH(1), 0, REPLACE)))
CALL(unlinkat, CHANGES_PATH, 0, on_unlink(r, AT(0, 1), INT(2)), SEE(AT(0, 1), 0, REPLACE))
OLD_CALL(unlink, CHANGES_PATH, 0, on_unlink(r, PATH(0), 0), SEE(PATH(0), 0, REPLACE))
OLD_CALL(rmdir, CHANGES_PATH, 0, on_unlink(r, PATH(0), AT_REMOVEDIR), SEE(PATH(0), 0, REPLACE))

CALL(fchmod, USES_FILE, 0, on_chmod(r, DESCRIPTOR(0), 0, MODE(1)), NOTHING)
CALL(fchmodat, CHANGES_PATH, 0, on_chmod(r, AT(0, 1), 0, MODE(2)), SEE(AT(0, 1), FOLLOW, WRITE))
CALL(fchmodat2, CHANGES_PATH, 0, on_chmod(r, AT(0, 1), INT(3), MODE(2)),
     SEE(AT(0, 1), UNLESS_NOFOLLOW(3), WRITE))
OLD_CALL(chmod, CHANGES_PATH, 0, on_chmod(r, PATH(0), 0, MODE(1)), SEE(PATH(0), FOLLOW, WRITE))
CALL(fchown, USES_FILE, 0, on_chown(r, DESCRIPTOR(0), 0, OWNER(1)), NOTHING)
CALL(fchownat, USES_FILE, 0, on_chown(r, AT(0, 1), INT(4), OWNER(2)),
     SEE(AT(0, 1), UNLESS_NOFOLLOW(4), WRITE))
OLD_CALL(chown, USES_FILE, 0, on_chown(r, PATH(0), 0, OWNER(1)), SEE(PATH(0), FOLLOW, WRITE))
OLD_CALL(lchown, USES_FILE, 0, on_chown(r, PATH(0), AT_SYMLINK_NOFOLLOW, OWNER(1)),
         SEE(PATH(0), 0, WRITE))
CALL(utimensat, SETS_TIMES, 1, on_times(r, AT(0, 1), INT(3), a[2], TIMESPECS),
     SEE(AT(0, 1), UNLESS_NOFOLLOW(3), WRITE))
OLD_CALL(utime, CHANGES_PATH, 0, on_times(r, PATH(0), 0, a[1], UTIMBUF), SEE(PATH(0), FOLLOW, WRITE))
OLD_CALL(utimes, CHANGES_PATH, 0, on_times(r, PATH(0), 0, a[1], TIMEVALS), SEE(PATH(0), FOLLOW, WRITE))
OLD_CALL(futimesat, SETS_TIMES, 1, on_times(r, AT(0, 1), 0, a[2], TIMEVALS), SEE(AT(0, 1), FOLLOW, WRITE))
CALL(truncate, USES_FILE, 0, on_truncate(r, PATH(0), (off_t)a[1]), SEE(PATH(0), FOLLOW, WRITE))
CALL(setxattr, USES_FILE, 0, on_xattr(r, PATH(0), 0, false), SEE(PATH(0), FOLLOW, WRITE))
CALL(lsetxattr, USES_FILE, 0, on_xattr(r, PATH(0), AT_SYMLINK_NOFOLLOW, false), SEE(PATH(0), 0, WRITE))
CALL(fsetxattr, USES_FILE, 0, on_xattr(r, DESCRIPTOR(0), 0, false), NOTHING)
CALL(removexattr, USES_FILE, 0, on_xattr(r, PATH(0), 0, true), SEE(PATH(0), FOLLOW, WRITE))
CALL(lremovexattr, USES_FILE, 0, on_xattr(r, PATH(0), AT_SYMLINK_NOFOLLOW, true), SEE(PATH(0), 0, WRITE))
CALL(fremovexattr, USES_FILE, 0, on_xattr(r, DESCRIPTOR(0), 0, true), NOTHING)

CALL(fstat, STATS_COPY, 0, on_stat(r, DESCRIPTOR(0), a[1], false), NOTHING)
CALL(newfstatat, STATS, 0, on_stat(r, AT(0, 1), a[2], false), SEE(AT(0, 1), UNLESS_NOFOLLOW(3), READ))
CALL(statx, STATS, 0, on_stat(r, AT(0, 1), a[4], true), SEE(AT(0, 1), UNLESS_NOFOLLOW(2), READ))
OLD_CALL(stat, LOOKS, 0, PROCEED, SEE(PATH(0), FOLLOW, READ))
OLD_CALL(lstat, LOOKS, 0, PROCEED, SEE(PATH(0), 0, READ))
CALL(statfs, LOOKS, 0, PROCEED, SEE(PATH(0), FOLLOW, READ))
CALL(faccessat, TESTS_ACCESS, 2, on_access(r, AT(0, 1), INT(2)), SEE(AT(0, 1), FOLLOW | IF_MODE(2), READ))
CALL(faccessat2, TESTS_ACCESS, 2, on_access(r, AT(0, 1), INT(2)),
     SEE(AT(0, 1), UNLESS_NOFOLLOW(3) | IF_MODE(2), READ))
OLD_CALL(access, TESTS_ACCESS, 1, on_access(r, PATH(0), INT(1)), SEE(PATH(0), FOLLOW | IF_MODE(1), READ))
CALL(readlinkat, LOOKS, 0, PROCEED, SEE(AT(0, 1), 0, READ))
OLD_CALL(readlink, LOOKS, 0, PROCEED, SEE(PATH(0), 0, READ))
CALL(chdir, LOOKS, 0, PROCEED, SEE(PATH(0), FOLLOW | USES, READ))
CALL(getxattr, LOOKS, 0, PROCEED, SEE(PATH(0), FOLLOW, READ))
CALL(lgetxattr, LOOKS, 0, PROCEED, SEE(PATH(0), 0, READ))
CALL(listxattr, LOOKS, 0, PROCEED, SEE(PATH(0), FOLLOW, READ))
CALL(llistxattr, LOOKS, 0, PROCEED, SEE(PATH(0), 0, READ))
CALL(inotify_add_watch, LOOKS, 0, PROCEED, SEE(PATH(1), USES | (a[2] & IN_DONT_FOLLOW ? 0 : FOLLOW), READ))

CALL(socket, MAKES_SOCKET, 0, on_socket(r), NOTHING)
CALL(socketpair, MAKES_PAIR, 1, on_datagram_pair(r), NOTHING)
CALL(bind, BINDS, 0, on_bind(r), NOTHING)
CALL(listen, SHARES_HOST, 0, on_listen(r), NOTHING)
CALL(connect, CONNECTS, 0, on_connect(r), NOTHING)
CALL(sendto, SENDS_TO, 4, on_send(r), NOTHING)
CALL(sendmsg, SENDS_MESSAGE, 2, on_send(r), NOTHING)
CALL(sendmmsg, SENDS, 0, on_send(r), NOTHING)

CALL(kill, SHARES_HOST, 0, on_kill(r, INT(0)), NOTHING)
CALL(fcntl, SETS_OWNER, 1, on_kill(r, INT(2)), NOTHING)
CALL(tkill, SIGNALS, 1, on_process(r, INT(0)), NOTHING)
CALL(tgkill, SIGNALS, 2, on_process(r, INT(0)), NOTHING)
CALL(rt_sigqueueinfo, SIGNALS, 1, on_process(r, INT(0)), NOTHING)
CALL(rt_tgsigqueueinfo, SIGNALS, 2, on_process(r, INT(0)), NOTHING)
CALL(pidfd_open, SHARES_HOST, 0, on_process(r, INT(0)), NOTHING)
CALL(prlimit64, ALTERS_PROCESS, 0, on_process(r, INT(0)), NOTHING)
CALL(sched_setaffinity, ALTERS_PROCESS, 0, on_process(r, INT(0)), NOTHING)
CALL(sched_setattr, ALTERS_PROCESS, 0, on_process(r, INT(0)), NOTHING)
CALL(sched_setparam, ALTERS_PROCESS, 0, on_process(r, INT(0)), NOTHING)
CALL(sched_setscheduler, ALTERS_PROCESS, 0, on_process(r, INT(0)), NOTHING)
CALL(setpriority, ALTERS_PROCESS, 1, on_process(r, INT(1)), NOTHING)
CALL(ioprio_set, ALTERS_PROCESS, 1, on_process(r, INT(1)), NOTHING)
CALL(setpgid, ALTERS_PROCESS, 1, on_join(r, INT(1)), NOTHING)
/* Landlock lets these reach a keeper, which is dumpable for a moment (cell/load_shell.c). */
CALL(ptrace, ATTACHES, 0, on_process(r, INT(1)), NOTHING)
CALL(process_vm_writev, SHARES_HOST, 0, on_process(r, INT(0)), NOTHING)

CALL(shmget, SHARES_HOST, 0, on_ipc_get(r, "shm"), NOTHING)
CALL(shmat, SHARES_HOST, 0, on_ipc_use(r, "shm"), NOTHING)
CALL(shmctl, SHARES_HOST, 0, on_ipc_control(r, "shm", INT(1)), NOTHING)
CALL(semget, SHARES_HOST, 0, on_ipc_get(r, "sem"), NOTHING)
CALL(semop, SHARES_HOST, 0, on_ipc_use(r, "sem"), NOTHING)
CALL(semtimedop, SHARES_HOST, 0, on_ipc_use(r, "sem"), NOTHING)
CALL(semctl, SHARES_HOST, 0, on_ipc_control(r, "sem", INT(2)), NOTHING)
CALL(msgget, SHARES_HOST, 0, on_ipc_get(r, "msg"), NOTHING)
CALL(msgsnd, SHARES_HOST, 0, on_ipc_use(r, "msg"), NOTHING)
CALL(msgrcv, SHARES_HOST, 0, on_ipc_use(r, "msg"), NOTHING)
CALL(msgctl, SHARES_HOST, 0, on_ipc_control(r, "msg", INT(1)), NOTHING)
