/* Building and entering a Landlock domain. */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cell.h"
#include "common/landlock.h"
#include "common/rights.h"

/* The kernel refuses any other right on what is not a folder. */
enum {
    FILE_RIGHTS = RIGHT_EXECUTE | RIGHT_WRITE_FILE | RIGHT_READ_FILE | RIGHT_TRUNCATE |
                  RIGHT_IOCTL_DEV | RIGHT_RESOLVE_UNIX,
};

int create_ruleset(uint64_t rights, uint64_t scopes) {
    struct ruleset_attr attributes = {.files = rights, .scopes = scopes};
    return (int)MUST(syscall(SYSCALL_CREATE_RULESET, &attributes, sizeof attributes, 0));
}

/* A path that has gone, is out of reach or is a dead mount gets no rule: it stays denied. */
static int open_for_rule(int folder, const char *path, int flags) {
    int fd = open_exactly(folder, path, flags);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        die();
    return fd;
}

/* Closes `fd`. */
void add_rule(int ruleset, uint64_t rights, int fd) {
    struct path_beneath_attr rule = {.rights = rights, .fd = fd};
    /* EBADFD: a mounted namespace or the like, which Landlock does not judge. */
    if (rights && syscall(SYSCALL_ADD_RULE, ruleset, RULE_PATH_BENEATH, &rule, 0) < 0 &&
        errno != EBADFD)
        die();
    MUST(close(fd));
}

static void allow_entry(int ruleset, uint64_t rights, int folder, const char *path, int type) {
    int fd = open_for_rule(folder, path, O_PATH);
    struct stat status;
    if (fd < 0)
        return;
    if (type == DT_UNKNOWN) {
        MUST(fstat(fd, &status));
        type = IFTODT(status.st_mode);
    }
    add_rule(ruleset, type == DT_DIR ? rights : rights & FILE_RIGHTS, fd);
}

void allow_path(int ruleset, uint64_t rights, const char *path) {
    allow_entry(ruleset, rights, AT_FDCWD, path, DT_UNKNOWN);
}

static bool is_listed(const char *name, const char *names) {
    size_t length = strlen(name);
    for (const char *at = names; *at;) {
        size_t next = strcspn(at, "/");
        if (next == length && !memcmp(at, name, length))
            return true;
        at += next + (at[next] == '/');
    }
    return false;
}

/* Landlock cannot take a right away beneath a folder, so the siblings of a denied path are
 * allowed one by one. Nothing is examined beyond its name: an automount stays asleep. */
void allow_children(int ruleset, uint64_t rights, const char *folder, const char *except) {
    int fd = open_for_rule(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
    if (fd < 0)
        return;
    DIR *listing = fdopendir(fd);
    if (!listing)
        die();
    for (struct dirent *entry; errno = 0, entry = readdir(listing);) {
        const char *name = entry->d_name;
        if (entry->d_type == DT_LNK || is_listed(name, "./..") || is_listed(name, except))
            continue;
        allow_entry(ruleset, rights, fd, name, entry->d_type);
    }
    if (errno)
        die();
    MUST(closedir(listing));
}

/* Closes `ruleset`. */
void enforce_ruleset(int ruleset) {
    MUST(syscall(SYSCALL_RESTRICT_SELF, ruleset, 0));
    MUST(close(ruleset));
}

/* A domain around all of a session's views, so that signals pass between them and no further. */
void enter_scopes(uint64_t scopes) {
    step("enter a Landlock domain");
    /* Every layer denies moves between folders unless it allows them. */
    int ruleset = create_ruleset(RIGHT_REFER, scopes);
    allow_path(ruleset, RIGHT_REFER, "/");
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    enforce_ruleset(ruleset);
}
