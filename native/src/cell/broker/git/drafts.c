/* Drafts: the locks and temporary files that commands make in a git folder.
 *
 * The user's git renames its own drafts into place unchecked, so a command may touch only those
 * that it made. And a lock that a killed command leaves would stop every later git, so the broker
 * removes what is left when the command has gone, or when the broker itself ends.
 *
 * If the broker is killed too, the daemon does that later (local/workspace/git/locks.py). It needs
 * to tell these locks from the host's, and so each is first noted in a journal in the git folder,
 * and is then created with the sticky bit, which git never sets and Linux ignores on a file. */
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>

#include "guard.h"

struct draft {
    const char *path; /* The key, which must come first. */
    struct draft *next, **link;
    struct caller maker;
    char identity[64];
    char text[];
};
static struct draft *drafts;
static void *drafts_by_path;

/* One for each outermost git folder. Its flock shows that this broker lives. */
static struct journal {
    struct journal *next;
    int root, fd;
} *journals;

static pid_t known_tid; /* Finding a keeper takes several reads, and git makes many calls. */
static struct caller known_caller;

struct caller caller_of(const struct request *request) {
    if (request->tid == known_tid)
        return known_caller;
    known_tid = request->tid;
    known_caller = (struct caller){.process = (pid_t)read_status(request->tid, "Tgid", 10)};
    pid_t at = known_caller.process;
    for (int steps = 0; at > 1 && !known_caller.keeper && steps < 4096; steps++) {
        pid_t parent = (pid_t)read_status(at, "PPid", 10);
        if (parent == broker.view)
            known_caller.keeper = at;
        at = parent;
    }
    return known_caller;
}

/* A name in a git folder that is this broker's alone. It lasts until the next call. */
const char *own_file_name(const char *suffix) {
    static unsigned long long id;
    static char name[48];
    if (!id)
        MUST(getrandom(&id, sizeof id, 0));
    snprintf(name, sizeof name, "corral-%016llx.%s", id, suffix);
    return name;
}

static int open_journal(int root) {
    for (struct journal *journal = journals; journal; journal = journal->next)
        if (journal->root == root)
            return journal->fd;
    int flags = O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC;
    int fd = openat(root, own_file_name("locks"), flags, 0644);
    if (fd < 0)
        return -1;
    struct journal *journal = malloc(sizeof *journal);
    if (!journal)
        die();
    *journal = (struct journal){journals, root, fd};
    journals = journal;
    return flock(fd, LOCK_EX | LOCK_NB) < 0 ? -1 : fd;
}

/* False on a full disk. Git goes on even then, as it would outside. */
static bool note_lock(const struct git_entry *entry) {
    int journal = open_journal(entry->folder->root);
    const char *name = entry->path + entry->folder->root_length + 1;
    return journal >= 0 && write(journal, name, strlen(name) + 1) > 0;
}

static void remove_journals(void) {
    for (struct journal *journal; (journal = journals); free(journal)) {
        journals = journal->next;
        if (unlinkat(journal->root, own_file_name("locks"), 0) < 0 && errno == EBADF)
            die(); /* For any other error, the daemon removes it later. */
        close_scoped(&journal->fd);
    }
}

static int by_path(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

static struct draft *find_draft(const char *path) {
    struct draft **found = tfind(&path, &drafts_by_path, by_path);
    return found ? *found : NULL;
}

static void forget(struct draft *draft) {
    if (!draft)
        return;
    tdelete(draft, &drafts_by_path, by_path);
    *draft->link = draft->next;
    if (draft->next)
        draft->next->link = draft->link;
    free(draft);
    /* A shell may live for days. A name that stays in the journal does no harm. */
    for (struct journal *journal = journals; journal && !drafts; journal = journal->next)
        if (ftruncate(journal->fd, 0) < 0 && errno == EBADF)
            die();
}

static void remember(const char *path, struct caller maker, const char *identity) {
    struct draft *draft = find_draft(path);
    if (!draft) {
        if (!(draft = malloc(sizeof *draft + strlen(path) + 1)))
            die();
        draft->path = strcpy(draft->text, path);
        if (!tsearch(draft, &drafts_by_path, by_path))
            die();
        draft->link = &drafts;
        if ((draft->next = drafts))
            drafts->link = &draft->next;
        drafts = draft;
    }
    draft->maker = maker;
    snprintf(draft->identity, sizeof draft->identity, "%s", identity);
}

long create_draft(const struct request *request, const struct git_entry *entry, int flags, mode_t mode) {
    if (is_lock_name(entry->base) && note_lock(entry))
        mode |= S_ISVTX;
    int fd = openat(entry->parent, entry->base, flags | O_CREAT | O_EXCL, mode);
    if (fd < 0)
        return -errno;
    char identity[64];
    if (identify_file(fd, "", identity, sizeof identity))
        remember(entry->path, caller_of(request), identity);
    return fd;
}

/* The user may have removed it by hand, and their own git may have taken the name since. */
bool owns_draft(const char *path) {
    const struct draft *draft = find_draft(path);
    char identity[64];
    return draft && identify_file(AT_FDCWD, path, identity, sizeof identity) &&
           !strcmp(identity, draft->identity);
}

long remove_draft(const struct git_entry *entry) {
    if (unlinkat(entry->parent, entry->base, 0) < 0)
        return -errno;
    forget(find_draft(entry->path));
    return 0;
}

/* If the target is a draft too, it is absent or the broker's own. */
long rename_draft(const struct git_entry *source, const struct git_entry *target, unsigned flags) {
    bool stays_draft = target->kind == GIT_DRAFT;
    bool marked = stays_draft && is_lock_name(target->base) && note_lock(target);
    if (renameat2(source->parent, source->base, target->parent, target->base, flags) < 0) {
        /* NFS lacks the flag. By now the kernel has seen no target. */
        if (errno != EINVAL || renameat(source->parent, source->base, target->parent, target->base) < 0)
            return -errno;
    }
    struct draft *draft = find_draft(source->path);
    if (stays_draft) {
        /* A hook's `git add` replaces the lock of the `git commit` that runs it. */
        const struct draft *replaced = target->exists ? find_draft(target->path) : NULL;
        remember(target->path, (replaced ?: draft)->maker, draft->identity);
    }
    forget(draft);
    if (marked || !(source->status.st_mode & S_ISVTX))
        return 0;
    return or_errno(fchmodat(target->parent, target->base, source->status.st_mode & 0777, 0));
}

static void discard_draft(struct draft *draft) {
    SCOPED_ENTRY(entry);
    if (!owns_draft(draft->path) || find_entry(draft->path, &entry) || remove_draft(&entry))
        forget(draft);
}

/* A zombie has a status, but no memory. */
static bool is_alive(pid_t pid) { return pid > 0 && read_status(pid, "VmSize", 10) >= 0; }

/* Those of `keeper`'s command, which has ended, and of commands whose keeper was killed. */
void remove_abandoned_drafts(pid_t keeper) {
    for (struct draft *draft = drafts, *next; draft; draft = next) {
        next = draft->next;
        bool has_ended = draft->maker.keeper == keeper || !is_alive(draft->maker.keeper);
        if (!has_ended || is_alive(draft->maker.process))
            continue;
        /* A newer git may have meant it to last. */
        if (strstr(draft->path, "/rebase-") && !is_lock_name(draft->path))
            report_denial(draft->maker.keeper, DENIED_WRITE, draft->path, SYS_openat, true);
        discard_draft(draft);
    }
    if (!drafts)
        remove_journals();
    known_tid = 0; /* Its number may be used again. */
}

void remove_all_drafts(void) {
    while (drafts)
        discard_draft(drafts);
    remove_journals();
}
