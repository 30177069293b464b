"""The system calls that a confined command may make. Any other gives ENOSYS.

Names that an architecture lacks are skipped there. sandbox/refusals.py narrows some by argument.
"""

_GROUPS = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
        faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync
        fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat
        getcwd getdents getdents64 getxattr ioctl lchown lgetxattr link linkat listxattr llistxattr
        lremovexattr lseek lsetxattr lstat memfd_create mkdir mkdirat mknod mknodat newfstatat open
        openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
        readlink readlinkat readv removexattr rename renameat renameat2 rmdir sendfile setxattr
        splice stat statfs statx symlink symlinkat sync sync_file_range syncfs tee truncate umask
        unlink unlinkat utime utimensat utimes vmsplice write writev cachestat fchmodat2
    """,
    "waiting": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        futex futex_waitv futex_wait futex_wake futex_requeue get_robust_list set_robust_list
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy
        io_getevents io_pgetevents io_setup io_submit pause poll ppoll pselect6 select
    """,
    "memory": """
        brk get_mempolicy madvise map_shadow_stack mbind membarrier mincore mlock mlock2 mlockall
        mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
        pkey_mprotect remap_file_pages set_mempolicy
    """,
    "processes": """
        arch_prctl capget capset clone execve execveat exit exit_group fork getcpu getpgid getpgrp
        getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set
        personality pidfd_open prctl prlimit64 restart_syscall rseq sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler
        sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler
        sched_yield set_tid_address setpgid setpriority setrlimit setsid unshare vfork wait4 waitid
    """,
    "debugging, which Landlock keeps to the view's own processes": """
        kcmp pidfd_getfd process_vm_readv process_vm_writev ptrace
    """,
    "confining oneself further": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp
    """,
    "identity": """
        getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid
        setgroups setregid setresgid setresuid setreuid setuid
    """,
    "signals": """
        kill pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
        rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4
        tgkill tkill
    """,
    "time and the machine": """
        alarm clock_getres clock_gettime clock_nanosleep getitimer getrandom gettimeofday nanosleep
        setitimer sysinfo time timer_create timer_delete timer_getoverrun timer_gettime
        timer_settime timerfd_create timerfd_gettime timerfd_settime times uname
    """,
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown socket socketpair
    """,
    "System V and POSIX IPC": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
        msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget
    """,
}
ALLOWED = {group: tuple(names.split()) for group, names in _GROUPS.items()}

# Newer than libseccomp 2.5.0. From 424 on, every architecture shares one numbering.
NUMBERS = {
    "close_range": 436,
    "epoll_pwait2": 441,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "futex_waitv": 449,
    "cachestat": 451,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "mseal": 462,
}
