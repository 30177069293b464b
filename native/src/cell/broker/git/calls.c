/* The calls that change a guarded git folder. Each does the change itself, or refuses it. */
#include <ctype.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "guard.h"

enum { NOTED_DIGITS = 16 };

/* Held while a call is handled, so that the broker does not end in the middle of a change. */
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

void begin_guarded_call(void) {
    REQUIRE(pthread_mutex_lock(&changing) == 0);
    install_pending();
}

void end_guarded_call(void) { REQUIRE(pthread_mutex_unlock(&changing) == 0); }

/* From any thread. No call is handled afterwards, so a git that still runs can change nothing. */
void stop_guarding(void) {
    REQUIRE(pthread_mutex_lock(&changing) == 0);
    remove_all_drafts();
}

/* A keeper makes this call when it starts, and before it reports that a command has ended. */
long on_command_end(const struct request *request) {
    remove_abandoned_drafts(request->tid);
    return -EBADF;
}

static long begin_change(const struct request *request, const struct place *place,
                         struct git_entry *entry) {
    long error = take_failure(caller_of(request).process) ?: find_entry(place->path, entry);
    if (!error && entry->exists && strchr(place->name, '/') && !S_ISDIR(entry->status.st_mode))
        return -ENOTDIR;
    return error;
}

static bool is_regular(const struct git_entry *entry) {
    return entry->exists && S_ISREG(entry->status.st_mode);
}

static long open_entry(const struct git_entry *entry, int flags, mode_t mode) {
    return or_errno(openat(entry->parent, entry->base, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, mode));
}

static long give(const struct request *request, long fd, int flags) {
    return fd < 0 ? fd : respond_with_file(request, (int)fd, flags & O_CLOEXEC);
}

/* The real file is made empty at once, as git looks for it with `stat`. */
static long open_state(const struct request *request, const struct git_entry *entry, int flags,
                       mode_t mode) {
    SCOPED_FD current = (int)open_entry(entry, O_RDONLY | O_CREAT, mode);
    return current < 0 ? current : open_pending(request, entry->path, current, flags, !entry->exists);
}

long write_in_git(const struct request *request, const struct place *place, int flags, mode_t mode) {
    SCOPED_ENTRY(entry);
    long error = begin_change(request, place, &entry);
    if (error)
        return error;
    if (entry.exists && flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if (entry.exists && S_ISDIR(entry.status.st_mode))
        return -EISDIR;
    if (!entry.exists && (!(flags & O_CREAT) || flags & O_DIRECTORY || strchr(place->name, '/')))
        return -ENOENT;
    /* With namespaces, the descriptor of a folder would lead around the read-only mount. */
    bool is_file = !entry.exists || is_regular(&entry);
    int kept = (flags & (O_ACCMODE | O_APPEND | O_TRUNC)) | O_CLOEXEC;
    mode &= 0666;
    adopt_umask(request);
    switch (is_file ? entry.kind : GIT_CLOSED) {
    case GIT_DRAFT:
        if (!entry.exists)
            return give(request, create_draft(request, &entry, kept, mode), flags);
        if (owns_draft(entry.path))
            return give(request, open_entry(&entry, kept, 0), flags);
        break;
    case GIT_PLAIN:
    case GIT_LOG:
        return give(request, open_entry(&entry, kept | (flags & (O_CREAT | O_EXCL)), mode), flags);
    case GIT_STATE:
    case GIT_TODO:
        return give(request, open_state(request, &entry, kept, mode), flags);
    default:
        break;
    }
    return deny(request, DENIED_WRITE, place->path, EACCES);
}

long write_git_pointer(const struct request *request, const struct place *place, int flags) {
    if (!(flags & O_TRUNC) || flags & O_EXCL)
        return deny(request, DENIED_WRITE, place->path, EACCES);
    return give(request, open_pending(request, place->path, -1, (flags & O_ACCMODE) | O_CLOEXEC, false), flags);
}

/* A cheap first test, as it is made on every file that is read. */
bool may_differ_for_commands(const char *path) {
    const char *slash = strrchr(path, '/'), *base = slash ? slash + 1 : path;
    return !strcmp(base, "index") || !strcmp(base, "git-rebase-todo");
}

/* UNJUDGED if a command is to read the file as it is. */
long read_in_git(const struct request *request, const struct place *place, int flags) {
    SCOPED_ENTRY(entry);
    if (!may_differ_for_commands(place->path) || flags & O_CLOEXEC || find_entry(place->path, &entry) ||
        !is_regular(&entry))
        return UNJUDGED;
    if (strcmp(entry.base, "index") ? entry.kind != GIT_TODO : !(entry.folder->flags & GIT_HIDES))
        return UNJUDGED;
    int file = memfd_create("git", MFD_CLOEXEC);
    if (file < 0)
        return -errno;
    long answer = ask_daemon(GIT_READ, caller_of(request).keeper, entry.path, file);
    if (answer == GIT_ACCEPTED)
        return respond_with_file(request, file, false);
    close_scoped(&file);
    return answer == GIT_UNCHANGED ? UNJUDGED : answer;
}

long make_folder_in_git(const struct request *request, const struct place *place, mode_t mode) {
    SCOPED_ENTRY(entry);
    long error = begin_change(request, place, &entry);
    if (error || entry.exists)
        return error ?: -EEXIST;
    if (!entry.may_be_folder)
        return deny(request, DENIED_REPLACE, place->path, EACCES);
    adopt_umask(request);
    return or_errno(mkdirat(entry.parent, entry.base, (mode & 0775) | S_IRWXU));
}

/* Git holds a ref's lock when it removes the ref or its log. `rm -r .git` does not. */
static bool holds_lock_for(const struct git_entry *entry) {
    char lock[PATH_MAX + 8];
    const char *name = entry->path + strlen(entry->folder->path);
    if (entry->kind == GIT_LOG && is_within(name, "/logs"))
        name += strlen("/logs");
    snprintf(lock, sizeof lock, "%s%s.lock", entry->folder->path, name);
    return owns_draft(lock);
}

long remove_in_git(const struct request *request, const struct place *place, int flags) {
    SCOPED_ENTRY(entry);
    long error = find_entry(place->path, &entry); /* No earlier failure: git must clean up. */
    if (error || !entry.exists)
        return error ?: -ENOENT;
    if (!S_ISDIR(entry.status.st_mode) && (flags & AT_REMOVEDIR || strchr(place->name, '/')))
        return -ENOTDIR;
    if (S_ISDIR(entry.status.st_mode) && !(flags & AT_REMOVEDIR))
        return -EISDIR;
    if (flags & AT_REMOVEDIR ? !entry.may_be_folder || is_pinned(entry.path) : !entry.kind)
        return deny(request, DENIED_REPLACE, place->path, EACCES);
    if (owns_draft(entry.path))
        return remove_draft(&entry);
    bool is_routine = flags & AT_REMOVEDIR || entry.kind == GIT_PLAIN ||
                      ((entry.kind == GIT_REF || entry.kind == GIT_LOG) && holds_lock_for(&entry));
    if (!is_routine && (error = ask_daemon(GIT_MAY_REMOVE, caller_of(request).keeper, entry.path, -1)) < 0)
        return error;
    return or_errno(unlinkat(entry.parent, entry.base, flags & AT_REMOVEDIR));
}

/* Into a git folder may come only a plain file from there. Any other could be changed later under
 * a second name. The answer is then EXDEV, as between mounts, and tools copy. */
static long find_both(const struct request *request, const struct place *from, const struct place *to,
                      struct git_entry *source, struct git_entry *target) {
    const struct git_folder *folder = git_folder_of(from->path);
    if (folder && !git_folder_of(to->path) && is_within(to->path, folder->path) && !is_writable(zone_of(to->path)))
        return deny(request, DENIED_REPLACE, to->path, EACCES); /* A rule outranks the grant. */
    if (!folder || !git_folder_of(to->path))
        return -EXDEV;
    long error = begin_change(request, from, source) ?: begin_change(request, to, target);
    if (error || !source->exists)
        return error ?: -ENOENT;
    if (strchr(to->name, '/'))
        return -ENOTDIR;
    if (!target->kind)
        return deny(request, DENIED_REPLACE, to->path, EACCES);
    return is_regular(source) ? 0 : -EXDEV;
}

/* A loose object needs no copy, as nothing verifies it against its id. But its id is noted first,
 * which tells a command's commits from the user's (local/workspace/git/history.py). */
static long note_object(const struct git_entry *object) {
    const struct git_folder *folder = object->folder;
    const char *name = object->path + strlen(folder->path), *digits = name + strlen("/objects/");
    if (object->exists || strncasecmp(name, "/objects/", strlen("/objects/")) || digits[2] != '/')
        return 0;
    char record[PATH_MAX], line[NOTED_DIGITS + 2];
    snprintf(record, sizeof record, ".%s/corral-objects-%u", folder->path + folder->root_length, geteuid());
    int length = snprintf(line, sizeof line, "%.2s%.*s\n", digits, NOTED_DIGITS - 2, digits + 3);
    for (char *at = line; *at; at++) /* The file system may ignore case. */
        *at = (char)tolower((unsigned char)*at);
    SCOPED_FD file = openat(folder->root, record, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0644);
    ssize_t count = file < 0 ? -1 : write(file, line, (size_t)length);
    return count < 0 ? -errno : count < length ? -ENOSPC : 0;
}

long link_in_git(const struct request *request, const struct place *from, const struct place *to) {
    SCOPED_ENTRY(source);
    SCOPED_ENTRY(target);
    long error = find_both(request, from, to, &source, &target);
    if (error || target.exists)
        return error ?: -EEXIST;
    if (target.kind != GIT_OBJECT || !owns_draft(source.path))
        return -EXDEV;
    return note_object(&target)
               ?: or_errno(linkat(source.parent, source.base, target.parent, target.base, 0));
}

static long install_and_remove(const struct request *request, const struct git_entry *source,
                               const struct git_entry *target) {
    SCOPED_FD file = (int)open_entry(source, O_RDONLY, 0);
    return file < 0 ? file : install(request, file, target) ?: remove_draft(source);
}

long rename_in_git(const struct request *request, const struct place *from, const struct place *to,
                   unsigned flags) {
    SCOPED_ENTRY(source);
    SCOPED_ENTRY(target);
    long error = find_both(request, from, to, &source, &target);
    if (error || flags & ~(unsigned)RENAME_NOREPLACE)
        return error ?: -EINVAL;
    if (target.exists && flags)
        return -EEXIST;
    if (target.exists && S_ISDIR(target.status.st_mode))
        return -EISDIR;
    if (!strcmp(source.path, target.path))
        return 0;
    bool from_draft = owns_draft(source.path);
    if (!from_draft && source.kind != GIT_PLAIN && !(source.kind == GIT_LOG && target.kind == GIT_LOG))
        return -EXDEV;
    switch (target.kind) {
    case GIT_PLAIN:
    case GIT_LOG:
        if (from_draft)
            return rename_draft(&source, &target, flags);
        return or_errno(renameat(source.parent, source.base, target.parent, target.base));
    case GIT_DRAFT:
        if (!from_draft || (target.exists && !owns_draft(target.path)))
            return -EXDEV;
        return rename_draft(&source, &target, target.exists ? 0 : RENAME_NOREPLACE);
    case GIT_OBJECT:
        error = from_draft ? note_object(&target) ?: rename_draft(&source, &target, RENAME_NOREPLACE) : -EXDEV;
        /* An object's name comes from its contents, so the one that is there will do. */
        return error == -EEXIST ? remove_draft(&source) : error;
    default:
        return install_and_remove(request, &source, &target);
    }
}

/* Git sets modes in a repository that a group shares, and renews the time of an object that it
 * means to use. `mode` is NULL for a change of times. */
long pin_for_metadata_in_git(const struct request *request, struct place *place, mode_t *mode) {
    SCOPED_ENTRY(entry);
    long error = find_entry(place->path, &entry);
    if (error || !entry.exists)
        return error ?: -ENOENT;
    bool is_own = entry.kind == GIT_DRAFT && owns_draft(entry.path);
    bool is_folder = S_ISDIR(entry.status.st_mode);
    bool is_covered = is_folder ? entry.may_be_folder
                                : is_regular(&entry) && entry.kind && (entry.kind != GIT_DRAFT || is_own);
    if (!is_covered || (mode && !is_own && (*mode ^ entry.status.st_mode) & S_IRWXU))
        return deny(request, DENIED_WRITE, place->path, EACCES);
    if (mode)
        *mode = (*mode & (is_folder ? 02775 : 0775)) | (entry.status.st_mode & S_ISVTX);
    close_scoped(&place->file);
    place->file = openat(entry.parent, entry.base, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return place->file < 0 ? -errno : 0;
}
