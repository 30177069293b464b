/* Making, removing and renaming the entries of folders. Landlock judges all of these, so one that
 * the broker cannot follow is left to it. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "broker.h"

enum presence { ABSENT, PRESENT, EITHER };

enum { IN_GIT = -10002 }; /* The git guard is to answer. */

static long find_entry_argument(const struct request *request, struct path_argument path,
                                struct place *place) {
    char written[PATH_MAX];
    if (read_string(request, path.address, written, sizeof written))
        return PROCEED;
    long lost = find(request, path.folder, written, 0, place);
    return lost || place->folder < 0 ? if_missing(lost, written) ?: PROCEED : 0;
}

/* 0 if the broker may change the entry at `place`. Otherwise the answer to the call. */
static long judge(const struct request *request, const struct place *place, enum presence wanted) {
    /* `mkdir -p` and the like try folders that they have no wish to change. */
    if (wanted != EITHER && (place->file >= 0) != (wanted == PRESENT))
        return !broker.enforcing ? PROCEED : wanted == ABSENT ? -EEXIST : -ENOENT;
    if (is_writable(zone_of_place(place)) && !(place->file >= 0 && is_pinned(place->path)))
        return broker.enforcing ? 0 : PROCEED;
    long error = deny(request, DENIED_REPLACE, place->path, EACCES);
    return broker.enforcing ? error : PROCEED;
}

static bool is_in_git(const struct place *place) { return broker.guarding && git_folder_of(place->path); }

static long reach(const struct request *request, struct path_argument path, enum presence wanted,
                  struct place *place) {
    return find_entry_argument(request, path, place) ?: is_in_git(place) ? IN_GIT
                                                                         : judge(request, place, wanted);
}

static long made(long result, const struct place *place) {
    if (result < 0)
        return -errno;
    claim_if_shared(place);
    return 0;
}

long on_mkdir(const struct request *request, struct path_argument path, mode_t mode) {
    SCOPED_PLACE(place);
    long answer = reach(request, path, ABSENT, &place);
    if (answer)
        return answer == IN_GIT ? make_folder_in_git(request, &place, mode) : answer;
    adopt_umask(request);
    return made(mkdirat(place.folder, place.name, mode), &place);
}

/* A link or a FIFO in a git folder would lead the user's own git astray. */
static long reach_for_special(const struct request *request, struct path_argument path,
                              struct place *place) {
    long answer = reach(request, path, ABSENT, place);
    return answer == IN_GIT ? deny(request, DENIED_REPLACE, place->path, EPERM) : answer;
}

long on_mknod(const struct request *request, struct path_argument path, mode_t mode) {
    SCOPED_PLACE(place);
    if (S_ISCHR(mode) || S_ISBLK(mode))
        return PROCEED;
    long answer = reach_for_special(request, path, &place);
    if (answer)
        return answer;
    adopt_umask(request);
    return made(mknodat(place.folder, place.name, mode, 0), &place);
}

long on_symlink(const struct request *request, uint64_t address, struct path_argument path) {
    SCOPED_PLACE(place);
    char contents[PATH_MAX];
    if (read_string(request, address, contents, sizeof contents))
        return PROCEED;
    return reach_for_special(request, path, &place)
               ?: made(symlinkat(contents, place.folder, place.name), &place);
}

long on_unlink(const struct request *request, struct path_argument path, int flags) {
    SCOPED_PLACE(place);
    long answer = reach(request, path, PRESENT, &place);
    if (answer)
        return answer == IN_GIT ? remove_in_git(request, &place, flags) : answer;
    if (unlinkat(place.folder, place.name, flags) < 0)
        return -errno;
    unclaim_if_shared(&place);
    return 0;
}

/* Out of a shared folder comes nothing, as it could bring a socket of the host's. */
static bool leaves_shared_folder(const struct place *source, const struct place *target) {
    return is_shared(source) && !is_shared(target);
}

/* Where the source may not be changed the answer is EXDEV, as between mounts, and tools copy. */
long on_link(const struct request *request, struct path_argument from, struct path_argument to,
             int flags) {
    SCOPED_PLACE(source);
    SCOPED_PLACE(target);
    unsigned how = (flags & AT_SYMLINK_FOLLOW ? FOLLOW : 0) |
                   (flags & AT_EMPTY_PATH ? EMPTY_IS_FOLDER : 0);
    long lost = find_argument(request, from.folder, from.address, how, &source);
    if (lost || source.file < 0)
        return if_missing(lost ?: -ENOENT, "") ?: PROCEED;
    long answer = reach(request, to, ABSENT, &target);
    if (answer)
        return answer == IN_GIT ? link_in_git(request, &source, &target) : answer;
    if (!is_writable(zone_of_place(&source)) || is_pinned(source.path) ||
        leaves_shared_folder(&source, &target))
        return -EXDEV;
    link_name name;
    return made(linkat(AT_FDCWD, name_descriptor(name, source.file), target.folder, target.name,
                       AT_SYMLINK_FOLLOW), &target);
}

long on_rename(const struct request *request, struct path_argument from, struct path_argument to,
               unsigned flags) {
    SCOPED_PLACE(source);
    SCOPED_PLACE(target);
    long answer = find_entry_argument(request, from, &source);
    if (answer)
        return answer;
    long lost = find_entry_argument(request, to, &target);
    if (is_in_git(&source) || (!lost && is_in_git(&target)))
        return lost ?: rename_in_git(request, &source, &target, flags);
    answer = judge(request, &source, PRESENT);
    if (answer && broker.enforcing)
        return answer;
    if ((answer = lost ?: judge(request, &target, EITHER)))
        return answer;
    if (flags & ~(unsigned)(RENAME_NOREPLACE | RENAME_EXCHANGE))
        return -EINVAL;
    if (leaves_shared_folder(&source, &target) ||
        (flags & RENAME_EXCHANGE && target.file >= 0 && leaves_shared_folder(&target, &source)))
        return -EXDEV;
    /* The host may have taken the name since it was judged free. */
    if (target.file < 0 && shared_entry(target.path) && !(flags & RENAME_EXCHANGE))
        flags |= RENAME_NOREPLACE;
    if (renameat2(source.folder, source.name, target.folder, target.name, flags) < 0)
        return -errno;
    if (flags & RENAME_EXCHANGE)
        claim_if_shared(&source);
    else if (target.file < 0 || source.status.st_ino != target.status.st_ino)
        unclaim_if_shared(&source);
    claim_if_shared(&target);
    return 0;
}
