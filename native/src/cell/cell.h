/* The cell program. docs/internals/architecture.md draws its processes and says what each may do. */
#pragma once
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdnoreturn.h>
#include <sys/resource.h>
#include <sys/types.h>

#include "common/protocol.h"

/* In every process of a cell, this descriptor is its socket to the daemon. */
enum { CHANNEL = 3 };

/* Where the builder keeps the mounts that views share. Every view covers it with its own /proc. */
#define STAGE "/proc/fs"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* fail.c */
void report_progress_to(int fd);
void step(const char *format, ...) __attribute__((format(printf, 1, 2)));
noreturn void die(void);
/* The result of a call that must work. Otherwise the daemon hears the step and errno. */
#define MUST(call) ({ __auto_type result_ = (call); if (result_ < 0) die(); result_; })
#define REQUIRE(condition) do { if (!(condition)) { errno = EPROTO; die(); } } while (0)

/* message.c */
struct message {
    struct header header;
    char *strings;
    size_t size, cursor;
    int fds[MAX_DESCRIPTORS];
    size_t fd_count;
};
enum receipt {
    RECEIVED,
    CLOSED,  /* The daemon has closed its end */
    NO_ROOM, /* For its descriptors: a command has lowered this process's limit */
};
enum receipt try_receive(struct message *message, int flags);
bool receive(struct message *message);
char *next_string(struct message *message);
size_t count_strings(const struct message *message);
int take_descriptor(struct message *message, size_t index);
void discard(struct message *message);
bool send_on(int socket, struct header header, const char *text, int fd, int flags);
void answer(struct header header, const char *text, int fd);
void become_channel(int fd);
int open_child_signals(void);
bool wait_for_message(int child_signals, int timeout_ms);

/* namespaces.c */
void enter_user_namespace(int proc, int other_namespaces);
void enter_cell_namespaces(const char *tmp_options);
int open_name_server(uint32_t address);
int open_refusals(void);
int resize_tmp(const char *options);
void stage_pid_namespace(void);
int open_pid_namespace(void);

/* privileges.c */
/* CAP_SYS_PACCT, which allows nothing in a user namespace. But a process cannot be traced or
 * reniced by one that has fewer capabilities, even while it is dumpable. */
enum { KEEPER_CAPABILITY = 20 };
#define FILE_SERVER_NAME "corral-files"
void drop_privileges(uint32_t kept_capabilities);
bool has_keeper_capability(void);
bool keep_capability_on_exec(void);
int drop_keeper_capability(void);
int load_filter(int program_fd, unsigned flags);

/* mounts.c */
int take_source(const char *path, unsigned flags);
int create_target(const char *path, bool is_folder);
void bind_source(int source, const char *target, unsigned flags);
void restrict_mount(const char *path, unsigned flags);
void make_mount_writable(const char *path);
int open_exactly(int folder, const char *path, int flags);

/* outline.c */
#define OUTLINES STAGE "/own/outlines"
int take_copy(const char *path, const char *contents, size_t size);
void outline_folder(const char *folder);

/* landlock.c */
int create_ruleset(uint64_t rights, uint64_t scopes);
void add_rule(int ruleset, uint64_t rights, int fd);
void allow_path(int ruleset, uint64_t rights, const char *path);
void allow_children(int ruleset, uint64_t rights, const char *folder, const char *except);
void enforce_ruleset(int ruleset);
void enter_scopes(uint64_t scopes);

/* tree.c */
enum { SWEEP_MS = 20 }; /* An orphan is adopted in silence, so a sweep looks again this often. */
size_t signal_descendants(const char *proc, pid_t root, pid_t spared, int signal);
void share_guard_count(void);
void count_guards(int change);
void hide_guard_count(void);
void end_all_children(void);

/* inherited.c */
struct inherited {
    struct rlimit limits[RLIM_NLIMITS];
    unsigned long processors[128];
    long nice, policy, io_priority;
};
extern struct inherited remembered;
void remember_inherited(void);
void limit_tasks(int most);
bool inherited_changed(void);

/* leftovers.c */
bool identify_file(int folder, const char *name, char *identity, size_t size);
void remove_leftovers(const char *private_folder);

/* broker/ */
void adopt_refusals(int program_fd);
struct git_folder;
void add_zone(enum zone zone, const char *path, const struct git_folder *git);
void add_git_folder(unsigned flags, const char *path, int root);
void add_git_name(enum git_kind kind, const char *pattern);
void add_copy(const char *path, char *contents, size_t size);
void make_stand_ins(int ruleset, const char *folder);
void fork_from_broker(unsigned flags, const char *private_folder, int proc, struct message *build);
void load_notifying_filter(int program_fd);

/* The main loops, one a file. */
void run_reaper(const char *proc, pid_t spared);
noreturn void run_view(void);
noreturn void run_keeper(void);
noreturn void run_file_server(void);
