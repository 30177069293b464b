/* Running a program that the session made where Landlock allows no reading, such as /tmp.
 *
 * The broker can open such a file for a command, but cannot execute it for one, and a domain takes
 * no new rule. So the view makes a few nameless files that it may execute, before it confines
 * itself. To run a program, the broker copies it into one and puts that in its place. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "broker.h"
#include "common/rights.h"

enum { FOR_EACH_FOLDER = 24, MAX_STAND_INS = 4 * FOR_EACH_FOLDER };
enum { AT_ONCE = 16 << 20 }; /* The bytes that may be copied while other calls wait. */

static struct stand_in {
    int fd;
    bool used;
    struct stat status;
    struct place program;
} stand_ins[MAX_STAND_INS];
static size_t count;

/* Where the file system has no nameless files, there are none. */
void make_stand_ins(int ruleset, const char *folder) {
    for (int i = 0; i < FOR_EACH_FOLDER && count < MAX_STAND_INS; i++) {
        int fd = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
        if (fd < 0)
            return;
        stand_ins[count].fd = fd;
        MUST(fstat(fd, &stand_ins[count++].status));
        add_rule(ruleset, RIGHT_READ_FILE | RIGHT_EXECUTE, MUST(dup(fd)));
    }
}

static bool copy_into(const struct request *request, int fd, const struct place *place) {
    link_name name;
    SCOPED_FD source = open(name_descriptor(name, place->file), O_RDONLY | O_CLOEXEC);
    for (off_t at = 0, left; (left = place->status.st_size - at) > 0;)
        if (source < 0 || !is_waiting(request) ||
            sendfile(fd, source, &at, (size_t)(left < AT_ONCE ? left : AT_ONCE)) <= 0)
            return false;
    struct timespec times[] = {place->status.st_atim, place->status.st_mtim};
    return fchmod(fd, place->status.st_mode & 0777) == 0 && futimens(fd, times) == 0;
}

static void replace(const struct request *request, struct stand_in *stand_in) {
    static pthread_mutex_t renaming = PTHREAD_MUTEX_INITIALIZER;
    const struct place *place = &stand_in->program;
    link_name name;
    char temporary[48];
    snprintf(temporary, sizeof temporary, ".corral-%d-%lu", getpid(), stand_in->status.st_ino);
    /* A file that is open for writing cannot be executed, so only a name for it is kept. */
    int fd = stand_in->fd;
    stand_in->fd = MUST(open(name_descriptor(name, fd), O_PATH | O_CLOEXEC));
    bool copied = copy_into(request, fd, place);
    if (!copied)
        MUST(ftruncate(fd, 0));
    close_scoped(&fd);
    name_descriptor(name, stand_in->fd);
    if (!copied || linkat(AT_FDCWD, name, place->folder, temporary, AT_SYMLINK_FOLLOW) < 0)
        return;
    REQUIRE(pthread_mutex_lock(&renaming) == 0);
    if (is_still_there(place) && renameat(place->folder, temporary, place->folder, place->name) == 0)
        claim_if_shared(place);
    else if (unlinkat(place->folder, temporary, 0) < 0 && errno != ENOENT)
        die();
    REQUIRE(pthread_mutex_unlock(&renaming) == 0);
}

static long stand_in_and_proceed(struct job *job) {
    replace(&job->request, &stand_ins[job->number]);
    return PROCEED;
}

static long use(const struct request *request, struct stand_in *stand_in, struct place *place) {
    stand_in->used = true;
    stand_in->program = *place;
    if (place->status.st_size <= AT_ONCE)
        return replace(request, stand_in), PROCEED;
    struct job job = {*request, stand_in_and_proceed, {place->folder, place->file},
                      (int)(stand_in - stand_ins), {0}, false, false};
    place->folder = place->file = -1;
    return run_aside(&job);
}

/* A writable folder that holds a denied path has rules only for the entries that it had then. */
static bool is_newer_than_rules(const char *path) {
    char entry[PATH_MAX];
    strcpy(entry, path);
    for (char *slash; (slash = strrchr(entry, '/')) && slash != entry; *slash = '\0') {
        *slash = '\0';
        bool listed = has_zone(ZONE_LISTABLE, entry) && zone_by_name(entry) == ZONE_WRITABLE;
        *slash = '/';
        struct statx status;
        if (listed && statx(AT_FDCWD, entry, AT_SYMLINK_NOFOLLOW, STATX_BTIME, &status) == 0)
            return !(status.stx_mask & STATX_BTIME) || status.stx_btime.tv_sec >= broker.began - 1;
    }
    return false;
}

static bool needs_stand_in(const struct place *place) {
    if (place->folder < 0 || !S_ISREG(place->status.st_mode) || !(place->status.st_mode & 0111) ||
        zone_of_place(place) != ZONE_WRITABLE)
        return false;
    for (size_t i = 0; i < count; i++)
        if (stand_ins[i].status.st_ino == place->status.st_ino &&
            stand_ins[i].status.st_dev == place->status.st_dev)
            return false;
    return zone_by_name(place->path) == ZONE_SHARED || is_newer_than_rules(place->path);
}

/* It always proceeds, and Landlock judges it. */
long on_exec(const struct request *request, int folder, uint64_t path) {
    forget_umask(request->tid);
    SCOPED_PLACE(place);
    if (find_argument(request, folder, path, FOLLOW, &place) || place.file < 0)
        return PROCEED;
    if (zone_of_place(&place) == ZONE_CLOSED)
        deny(request, DENIED_READ, place.path, EACCES);
    if (!broker.enforcing || !needs_stand_in(&place))
        return PROCEED;
    size_t left = 0;
    struct stand_in *chosen = NULL;
    for (struct stand_in *each = stand_ins; each < stand_ins + count; each++)
        if (!each->used && each->status.st_dev == place.status.st_dev)
            chosen = each, left++;
    if (!chosen)
        deny(request, DENIED_EXECUTE, place.path, EACCES);
    if (left < FOR_EACH_FOLDER * 3 / 4) /* The next command then gets a new view. */
        answer((struct header){.type = MSG_ALTERED}, NULL, -1);
    return chosen ? use(request, chosen, &place) : PROCEED;
}
