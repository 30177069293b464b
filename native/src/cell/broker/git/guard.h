/* The git guard: lets commands change a git folder, but not what the user's own git executes.
 *
 * Commands never get to write there themselves. With namespaces the folder is a read-only mount,
 * and without them Landlock closes it. The broker makes each change for them, in the real folder
 * and at once, so git's own locks order a command's git and the user's as they always do.
 *
 * What is allowed depends on a file's name within the git folder (enum git_kind). The daemon sends
 * the table of names, and judges all contents but those that are plainly harmless. */
#pragma once
#include "cell/broker/broker.h"

struct git_folder {
    const char *path;
    unsigned flags; /* enum git_flag */
    /* The outermost git folder around it, as only the broker has it: writable. */
    int root;
    size_t root_length;
};

/* A name in a git folder, which need not exist. */
struct git_entry {
    const struct git_folder *folder;
    const char *path;
    const char *base; /* The last part of the path. */
    enum git_kind kind;
    bool may_be_folder;
    int parent; /* Writable. */
    bool exists;
    struct stat status;
};

static inline size_t hash_size_of(const struct git_folder *folder) {
    return folder->flags & GIT_SHA256 ? 32 : 20;
}

/* names.c */
void release_entry(struct git_entry *entry);
#define SCOPED_ENTRY(name) __attribute__((cleanup(release_entry))) struct git_entry name = {.parent = -1}
long find_entry(const char *path, struct git_entry *entry);
bool is_lock_name(const char *name);

/* drafts.c */
struct caller {
    pid_t process, keeper;
};
struct caller caller_of(const struct request *request);
const char *own_file_name(const char *suffix);
long create_draft(const struct request *request, const struct git_entry *entry, int flags, mode_t mode);
bool owns_draft(const char *path);
long remove_draft(const struct git_entry *entry);
long rename_draft(const struct git_entry *source, const struct git_entry *target, unsigned flags);
void remove_abandoned_drafts(pid_t keeper);
void remove_all_drafts(void);

/* install.c */
long ask_daemon(enum git_question question, pid_t keeper, const char *path, int file);
long install(const struct request *request, int source, const struct git_entry *target);
long open_pending(const struct request *request, const char *path, int current, int flags, bool is_new);
void install_pending(void);
long take_failure(pid_t process);
