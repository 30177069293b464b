/* The broker: answers the system calls that a view's seccomp filter sends it.
 *
 * A command can change its memory and its descriptors at any moment. So the broker judges its own
 * copy of each argument, pins what a path leads to, and does the operation itself. It lets a call
 * go on only where that is safe whatever the arguments have become: Landlock will judge it, or the
 * decision rested on registers alone. */
#pragma once
#include <limits.h>
#include <linux/seccomp.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell/cell.h"

#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif

/* The broker's working folder is the host's /proc, and paths such as "self/fd/3" rely on it. */

struct request {
    uint64_t id;
    pid_t tid;
    int number;
    uint64_t args[6];
};

/* What a handler returns: a result, a negative errno, or one of these. */
enum { PROCEED = -10000, ANSWERED = -10001, UNJUDGED = -10004 };

struct broker {
    int listener;
    /* Without this, namespaces and mounts confine the view. The broker then only performs
     * `connect`, and reports what the kernel is about to refuse. */
    bool enforcing;
    bool connecting;
    bool tracing;
    bool guarding; /* Git folders, on either tier: see git/guard.h. */
    time_t began;
    int descriptors; /* Its own, in /proc. */
    int registry;    /* The session's, if enforcing. */
    pid_t builder, view;
    char name[32]; /* Unique to the session. */
};
extern struct broker broker;

static inline long or_errno(long result) { return result < 0 ? -errno : result; }

static inline void close_scoped(int *fd) {
    if (*fd >= 0 && close(*fd) < 0 && errno == EBADF) /* Any other error has closed it. */
        die();
}
#define SCOPED_FD __attribute__((cleanup(close_scoped))) int

/* request.c */
long read_memory(const struct request *request, uint64_t address, void *into, size_t size);
long read_string(const struct request *request, uint64_t address, char *into, size_t size);
bool write_memory(const struct request *request, uint64_t address, void *from, size_t size);
bool is_waiting(const struct request *request);
void respond(const struct request *request, long result);
long respond_with_file(const struct request *request, int fd, bool close_on_exec);
long give_descriptor(const struct request *request, int fd, bool close_on_exec);
long replace_descriptor(const struct request *request, int fd, int number, bool close_on_exec);
void report_denial(pid_t keeper, enum denied operation, const char *target, int call, bool by_git);
long deny(const struct request *request, enum denied operation, const char *target, int error);

/* tasks.c */
enum { KEEPER_DEPTH = 3 };
long read_status(pid_t tid, const char *field, int base);
pid_t keeper_of(pid_t pid, int *depth);
pid_t as_the_cell_numbers(pid_t pid);
bool is_git(pid_t tid);
bool is_file_server(pid_t pid);
long flags_of_descriptor(pid_t tid, int number, ino_t *inode);
bool may_borrow(void);
int borrow_descriptor(const struct request *request, int number);

/* umasks.c */
void adopt_umask(const struct request *request);
void forget_umask(pid_t tid);
long on_umask(const struct request *request);

/* zones.c */
void sort_zones(void);
const struct git_folder *git_folder_of(const char *path);
bool has_zone(enum zone zone, const char *path);
enum zone zone_of(const char *path);
enum zone zone_by_name(const char *path);
bool is_listed_socket(const char *path);
bool lies_in_split_folder(const char *path);
bool is_pinned(const char *path);
bool is_within(const char *path, const char *folder);
const char *shared_entry(const char *path);

/* places.c */
struct place {
    int folder; /* -1 if the path led straight to a file, as a descriptor's does. */
    int file;   /* O_PATH. -1 if it does not exist, or was not asked for. */
    char name[NAME_MAX + 2];
    char path[PATH_MAX];
    struct stat status; /* Of the file. */
    bool unlinked;
    bool held; /* It is unlinked, and the caller has it open for reading or writing. */
    bool borrowed; /* `file` is the caller's own open file, and it has no path. */
};
enum { FOLLOW = 1, EMPTY_IS_FOLDER = 2 };
void release_place(struct place *place);
#define SCOPED_PLACE(name) \
    __attribute__((cleanup(release_place))) struct place name; \
    name.folder = name.file = -1, name.borrowed = false
long find(const struct request *request, int folder, const char *path, unsigned how,
          struct place *place);
long find_argument(const struct request *request, int folder, uint64_t address, unsigned how,
                   struct place *place);
long if_missing(long error, const char *path);
enum zone zone_of_place(const struct place *place);
bool is_shared(const struct place *place);
bool is_still_there(const struct place *place);
bool is_writable(enum zone zone);
typedef char link_name[32];
const char *name_descriptor(link_name name, int fd);

/* registry.c */
void claim(const char *kind, const char *name, const char *identity);
bool is_claimed(const char *kind, const char *name, const char *identity);
bool unclaim(const char *kind, const char *name);
void claim_number(const char *kind, unsigned long long number);
bool is_number_claimed(const char *kind, unsigned long long number);
void unclaim_number(const char *kind, unsigned long long number);
void claim_if_shared(const struct place *place);
void unclaim_if_shared(const struct place *place);
bool owns_shared_entry(const char *path, size_t folder_length);
void claim_socket(const struct place *place);
bool owns_socket(const struct place *place);
void claim_terminal(int master);
bool owns_terminal(const struct place *place);

/* workers.c */
struct job {
    struct request request;
    long (*run)(struct job *job);
    int fds[2]; /* Closed afterwards. */
    int number;
    unsigned char bytes[128];
    bool gives_file, close_on_exec; /* Its result is a descriptor for the caller. */
};
long run_aside(const struct job *job);
void start_minder(void);

/* standins.c */
long on_exec(const struct request *request, int folder, uint64_t path);

/* proc.c */
enum { NOT_OF_A_PROCESS = -10003 };
bool names_broker(const char *path, const struct place *place);
int find_in_proc(const struct request *request, const struct place *place, bool writing);

/* open.c */
long on_open(const struct request *request, int folder, uint64_t path, int flags, mode_t mode);

/* entries.c */
struct path_argument {
    int folder;
    uint64_t address;
};
long on_mkdir(const struct request *request, struct path_argument path, mode_t mode);
long on_mknod(const struct request *request, struct path_argument path, mode_t mode);
long on_symlink(const struct request *request, uint64_t contents, struct path_argument path);
long on_unlink(const struct request *request, struct path_argument path, int flags);
long on_link(const struct request *request, struct path_argument from, struct path_argument to,
             int flags);
long on_rename(const struct request *request, struct path_argument from, struct path_argument to,
               unsigned flags);

/* metadata.c. A path whose address is 0 stands for the descriptor `folder` itself. */
enum times_format { TIMESPECS, TIMEVALS, UTIMBUF };
long on_chmod(const struct request *request, struct path_argument path, int flags, mode_t mode);
long on_chown(const struct request *request, struct path_argument path, int flags, uid_t user,
              gid_t group);
long on_times(const struct request *request, struct path_argument path, int flags, uint64_t times,
              enum times_format format);
long on_access(const struct request *request, struct path_argument path, int mode);
long on_truncate(const struct request *request, struct path_argument path, off_t length);
long on_xattr(const struct request *request, struct path_argument path, int flags, bool removing);

/* copies.c */
struct copy;
const struct copy *copy_of(const char *path);
long open_copy(const struct request *request, const struct copy *copy, int flags);
long on_stat(const struct request *request, struct path_argument at, uint64_t into, bool extended);

/* git/calls.c. Each place lies in ZONE_GIT, or at least one of the two does. */
void begin_guarded_call(void);
void end_guarded_call(void);
void stop_guarding(void);
long on_command_end(const struct request *request);
bool may_differ_for_commands(const char *path);
long read_in_git(const struct request *request, const struct place *place, int flags);
long write_in_git(const struct request *request, const struct place *place, int flags, mode_t mode);
long write_git_pointer(const struct request *request, const struct place *place, int flags);
long make_folder_in_git(const struct request *request, const struct place *place, mode_t mode);
long remove_in_git(const struct request *request, const struct place *place, int flags);
long link_in_git(const struct request *request, const struct place *from, const struct place *to);
long rename_in_git(const struct request *request, const struct place *from, const struct place *to,
                   unsigned flags);
long pin_for_metadata_in_git(const struct request *request, struct place *place, mode_t *mode);

/* git/install.c */
long on_fsync(const struct request *request);

/* handles.c */
enum socket_state { SOCKET_NONE, SOCKET_NEW, SOCKET_BOUND, SOCKET_CONNECTED };
int open_socket(int family, int type, int protocol);
int take_socket(const struct request *request);
void keep_socket(int fd, enum socket_state state);
void release_socket(const struct request *request);
void free_bound_ports(void);

/* sockets.c */
long on_socket(const struct request *request);
long on_datagram_pair(const struct request *request);
long on_bind(const struct request *request);
long on_listen(const struct request *request);
long on_connect(const struct request *request);
long on_send(const struct request *request);

/* processes.c */
long on_join(const struct request *request, pid_t group);
long on_kill(const struct request *request, pid_t target);
long on_process(const struct request *request, pid_t target);

/* ipc.c */
long on_ipc_get(const struct request *request, const char *kind);
long on_ipc_use(const struct request *request, const char *kind);
long on_ipc_control(const struct request *request, const char *kind, int command);

/* space.c */
long on_fallocate(const struct request *request);

/* refusals.c */
long refuse_by_argument(const struct request *request);

/* masks.c */
void report_masked(const struct request *request, int folder, const char *written,
                   enum denied operation);
enum { USES = 4 }; /* Beside FOLLOW: the call also fails on the mask itself. */
void look_for_mask(const struct request *request, struct path_argument at, unsigned how,
                   enum denied operation);
void look_for_mask_at_open(const struct request *request, struct path_argument at, int flags);
long trace_openat2(const struct request *request);

/* calls.c */
long handle(const struct request *request);
