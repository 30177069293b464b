/* Making, removing and renaming the entries of folders. Landlock judges all of these, so one that
 * the broker cannot follow is left to it. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "broker.h"

enum presence { ABSENT, PRESENT, EITHER };

static bool is_in_git(enum zone zone) { return zone >= ZONE_COMMIT && zone <= ZONE_SHADOWED; }

/* 0 if the broker may change the entry at `path`. Otherwise the answer to the call. */
static long reach(const struct request *request, struct path_argument path, enum presence wanted,
                  struct place *place, enum zone *zone) {
    long lost = find_argument(request, path.folder, path.address, 0, place);
    if (lost || place->folder < 0)
        return if_missing(lost) ?: PROCEED;
    /* `mkdir -p` and the like try folders that they have no wish to change. */
    if (wanted != EITHER && (place->file >= 0) != (wanted == PRESENT))
        return !broker.enforcing ? PROCEED : wanted == ABSENT ? -EEXIST : -ENOENT;
    *zone = zone_of_place(place);
    if ((is_writable(*zone) || is_in_git(*zone)) && !(place->file >= 0 && is_pinned(place->path)))
        return broker.enforcing ? 0 : PROCEED;
    long error = deny(request, DENIED_REPLACE, place->path, EACCES);
    return broker.enforcing ? error : PROCEED;
}

static long made(long result, const struct place *place) {
    if (result < 0)
        return -errno;
    claim_if_shared(place);
    return 0;
}

long on_mkdir(const struct request *request, struct path_argument path, mode_t mode) {
    SCOPED_PLACE(place);
    enum zone zone;
    long answer = reach(request, path, ABSENT, &place, &zone);
    if (answer || zone == ZONE_DRAFT)
        return answer ?: deny(request, DENIED_REPLACE, place.path, EPERM);
    if (zone == ZONE_SHADOWED)
        return make_shadowed_folder(request, &place);
    adopt_umask(request);
    return made(mkdirat(place.folder, place.name, mode), &place);
}

/* A link or a FIFO in a git folder would lead the user's own git astray. */
static long reach_for_special(const struct request *request, struct path_argument path,
                              struct place *place) {
    enum zone zone;
    return reach(request, path, ABSENT, place, &zone)
               ?: is_in_git(zone) ? deny(request, DENIED_REPLACE, place->path, EPERM) : 0;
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
    enum zone zone;
    long answer = reach(request, path, PRESENT, &place, &zone);
    if (answer)
        return answer;
    if (zone == ZONE_SHADOWED)
        return remove_shadowed(&place, flags);
    if (zone == ZONE_GUARDED && !(flags & AT_REMOVEDIR))
        return ask_daemon(request, "", place.path, false);
    if (zone == ZONE_DRAFT && (flags || strchr(place.name, '/')))
        return -ENOTDIR;
    if (zone == ZONE_DRAFT && !give_up_draft(place.file))
        return -ENOENT;
    if (unlinkat(place.folder, place.name, flags) < 0)
        return -errno;
    unclaim_if_shared(&place);
    return 0;
}

/* Into a git folder may come only a plain draft from that folder: anything else could be changed
 * under another name, or could bring forbidden names with it. Out of a shared folder comes nothing,
 * as it could bring a socket of the host's. */
static bool crosses(const struct place *source, enum zone from, const struct place *target,
                    enum zone to) {
    if (is_in_git(from) || is_in_git(to))
        return !is_in_git(from) || from == ZONE_GUARDED || !is_in_git(to) ||
               (from == ZONE_SHADOWED) != (to == ZONE_SHADOWED) || !S_ISREG(source->status.st_mode);
    return is_shared(source) && !is_shared(target);
}

/* Where the source may not be changed the answer is EXDEV, as between mounts, and tools copy. */
long on_link(const struct request *request, struct path_argument from, struct path_argument to,
             int flags) {
    SCOPED_PLACE(source);
    SCOPED_PLACE(target);
    unsigned how = (flags & AT_SYMLINK_FOLLOW ? FOLLOW : 0) |
                   (flags & AT_EMPTY_PATH ? EMPTY_IS_FOLDER : 0);
    enum zone zone;
    long lost = find_argument(request, from.folder, from.address, how, &source);
    if (lost || source.file < 0)
        return if_missing(lost ?: -ENOENT) ?: PROCEED;
    long answer = reach(request, to, ABSENT, &target, &zone);
    if (answer)
        return answer;
    enum zone origin = zone_of_place(&source);
    if (!is_writable(origin) || is_pinned(source.path) || crosses(&source, origin, &target, zone))
        return -EXDEV;
    if (zone == ZONE_GUARDED)
        return ask_daemon(request, source.path, target.path, false);
    if (is_in_git(zone)) /* A draft has one name. */
        return -EXDEV;
    link_name name;
    return made(linkat(AT_FDCWD, name_descriptor(name, source.file), target.folder, target.name,
                       AT_SYMLINK_FOLLOW), &target);
}

static long rename_in_git(const struct request *request, const struct place *source, enum zone from,
                          const struct place *target, enum zone to) {
    if (from == ZONE_SHADOWED)
        return rename_shadowed(request, source, target);
    if (from == ZONE_DRAFT && !give_up_draft(source->file))
        return -ENOENT;
    long answer;
    if (to == ZONE_GUARDED) {
        answer = ask_daemon(request, source->path, target->path, true);
    } else {
        bool replaces = to != ZONE_DRAFT || (target->file >= 0 && give_up_draft(target->file));
        answer = or_errno(renameat2(source->folder, source->name, target->folder, target->name,
                                    replaces ? 0 : RENAME_NOREPLACE));
    }
    if (answer != ANSWERED && (answer ? from : to) == ZONE_DRAFT)
        claim_draft(source->file);
    return answer;
}

long on_rename(const struct request *request, struct path_argument from, struct path_argument to,
               unsigned flags) {
    SCOPED_PLACE(source);
    SCOPED_PLACE(target);
    enum zone origin, zone;
    long answer = reach(request, from, PRESENT, &source, &origin);
    if (answer && broker.enforcing)
        return answer;
    if ((answer = reach(request, to, EITHER, &target, &zone)))
        return answer;
    if (flags & ~(unsigned)(RENAME_NOREPLACE | RENAME_EXCHANGE))
        return -EINVAL;
    if (crosses(&source, origin, &target, zone) ||
        (flags & RENAME_EXCHANGE && target.file >= 0 && crosses(&target, zone, &source, origin)))
        return -EXDEV;
    if (is_in_git(zone))
        return flags ? -EINVAL : rename_in_git(request, &source, origin, &target, zone);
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
