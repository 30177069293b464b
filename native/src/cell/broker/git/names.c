/* The guarded git folders, and what each name in them is. local/workspace/git/names.py has the table. */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "guard.h"

static struct row {
    enum git_kind kind;
    int match_flags;
    char *pattern;
} *rows;
static size_t row_count;

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcasecmp(text + strlen(text) - strlen(end), end);
}

bool is_lock_name(const char *name) { return ends_with(name, ".lock"); }

/* Where a file system ignores case, `head` is `HEAD`. So every pattern does too. */
void add_git_name(enum git_kind kind, const char *pattern) {
    if (!(rows = reallocarray(rows, row_count + 1, sizeof *rows)))
        die();
    int flags = FNM_PATHNAME | FNM_CASEFOLD | (ends_with(pattern, "**") ? FNM_LEADING_DIR : 0);
    rows[row_count] = (struct row){kind, flags, strdup(pattern)};
    if (!rows[row_count++].pattern)
        die();
}

/* With no `root`, the folder lies in the last one that had one. */
void add_git_folder(unsigned flags, const char *path, int root) {
    static const struct git_folder *outermost;
    struct git_folder *folder = malloc(sizeof *folder);
    if (!folder || !(folder->path = strdup(path)))
        die();
    folder->flags = flags;
    if (root >= 0) {
        folder->root = root;
        folder->root_length = strlen(path);
        outermost = folder;
    } else {
        REQUIRE(outermost && is_within(path, outermost->path));
        folder->root = outermost->root;
        folder->root_length = outermost->root_length;
    }
    add_zone(ZONE_GIT, path, folder);
}

static enum git_kind look_up(const char *name, bool as_folder) {
    for (const struct row *row = rows; row < rows + row_count; row++)
        if ((row->kind == GIT_FOLDER) == as_folder && !fnmatch(row->pattern, name, row->match_flags))
            return row->kind;
    /* A linked worktree has a git folder of its own, which a command may just have made. */
    const char *inner = strncmp(name, "worktrees/", 10) ? NULL : strchr(name + 10, '/');
    return inner && strncmp(inner, "/worktrees", 10) ? look_up(inner + 1, as_folder) : GIT_CLOSED;
}

static enum git_kind kind_of(const char *name) {
    char locked[PATH_MAX];
    snprintf(locked, sizeof locked, "%s", name);
    while (is_lock_name(locked)) {
        char *suffix = strrchr(locked, '.');
        if (strcmp(suffix, ".lock")) /* It is a lock on some file systems, and a ref on others. */
            return GIT_CLOSED;
        *suffix = '\0';
    }
    enum git_kind kind = look_up(locked, false);
    return kind != GIT_CLOSED && is_lock_name(name) ? GIT_DRAFT : kind;
}

void release_entry(struct git_entry *entry) { close_scoped(&entry->parent); }

/* `path` is resolved, lies in a guarded folder, and outlives the entry. The way to it is taken
 * anew, through no link, so the name that is judged is the one that is changed. */
long find_entry(const char *path, struct git_entry *entry) {
    const struct git_folder *folder = entry->folder = git_folder_of(path);
    entry->path = path;
    entry->base = strrchr(path, '/') + 1;
    if (!path[strlen(folder->path)]) { /* The git folder itself. */
        entry->exists = true;
        return or_errno(fstat(folder->root, &entry->status));
    }
    const char *name = path + strlen(folder->path) + 1;
    entry->kind = kind_of(name);
    entry->may_be_folder = !is_lock_name(name) && look_up(name, true) == GIT_FOLDER;

    char parent[PATH_MAX];
    const char *beneath = path + folder->root_length;
    snprintf(parent, sizeof parent, ".%.*s", (int)(entry->base - beneath), beneath);
    if ((entry->parent = open_exactly(folder->root, parent, O_PATH | O_DIRECTORY)) < 0)
        return -errno;
    entry->exists = fstatat(entry->parent, entry->base, &entry->status, AT_SYMLINK_NOFOLLOW) == 0;
    return entry->exists || errno == ENOENT ? 0 : -errno;
}
