/* The state of a rebase, `am`, a series of picks or a bisection.
 *
 * It names commands to run and files to write, so nothing that a command puts there may reach the
 * user's own git. But git looks for these files with `stat`, which the broker never sees. So the git
 * folder gets a placeholder with a fixed text, and whoever opens that from the sandbox gets its
 * shadow: a file in the registry. A file of the host's gets a shadow when it is first written. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>

#include "broker.h"

/* To git this is no command, ref, object, option or path, and no comment either. */
static const char PLACEHOLDER[] = "Corral keeps this private to the session that wrote it\n";

typedef char shadow_name[128];

/* With the file's time in the name, a change by the host ends the shadow. */
static long name_shadow(int file, shadow_name name) {
    char identity[64];
    struct stat status;
    if (!identify_file(file, "", identity, sizeof identity) || fstat(file, &status) < 0)
        return -errno;
    snprintf(name, sizeof(shadow_name), "shadow/%s-%lld.%ld", identity,
             (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    return 0;
}

/* The session's own entries of the git folder itself go when it ends, with all that they hold. */
static void claim_state(const struct place *place) {
    char folder[PATH_MAX], identity[64];
    strcpy(folder, place->path);
    *strrchr(folder, '/') = '\0';
    if (zone_by_name(folder) != ZONE_SHADOWED &&
        identify_file(place->folder, place->name, identity, sizeof identity))
        claim("git-state", identity, place->path);
}

static long make_placeholder(const struct request *request, const struct place *place,
                             shadow_name name) {
    adopt_umask(request);
    SCOPED_FD fd = openat(place->folder, place->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return -errno;
    if (write(fd, PLACEHOLDER, strlen(PLACEHOLDER)) != (ssize_t)strlen(PLACEHOLDER))
        return unlinkat(place->folder, place->name, 0) < 0 ? -errno : -ENOSPC;
    claim_state(place);
    return name_shadow(fd, name);
}

/* With the contents of `original`, unless that is -1. */
static long make_shadow(const char *name, int original) {
    SCOPED_FD fd = openat(broker.registry, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return -errno;
    long result = or_errno(fchmod(fd, 0600)); /* The umask is a caller's. */
    if (!result && original >= 0) {
        link_name link;
        SCOPED_FD source = open(name_descriptor(link, original), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        do
            result = or_errno(source < 0 ? source : sendfile(fd, source, NULL, INT_MAX));
        while (result > 0);
    }
    return result && unlinkat(broker.registry, name, 0) < 0 ? -errno : result;
}

/* UNJUDGED where the call is an ordinary one that changes nothing. */
long open_shadowed(const struct request *request, const struct place *place, int flags) {
    bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC, exists = place->file >= 0;
    if (exists ? flags & O_CREAT && flags & O_EXCL : !(flags & O_CREAT))
        return exists ? -EEXIST : -ENOENT;
    if (exists && (!S_ISREG(place->status.st_mode) || strchr(place->name, '/')))
        return writes ? -EISDIR : UNJUDGED;
    shadow_name name;
    long error = exists ? name_shadow(place->file, name) : make_placeholder(request, place, name);
    if (!error && (!exists || faccessat(broker.registry, name, F_OK, 0) < 0)) {
        if (exists && !writes)
            return UNJUDGED;
        error = make_shadow(name, place->file);
    }
    int kept = flags & (O_ACCMODE | O_APPEND | O_TRUNC | O_DIRECTORY);
    long fd = error ?: or_errno(openat(broker.registry, name, kept | O_CLOEXEC));
    return fd < 0 ? fd : respond_with_file(request, (int)fd, flags & O_CLOEXEC);
}

/* The daemon hears of it, to tell the model if the operation outlasts the command. */
long make_shadowed_folder(const struct request *request, const struct place *place) {
    adopt_umask(request);
    if (mkdirat(place->folder, place->name, 0777) < 0)
        return -errno;
    claim_state(place);
    return ask_daemon(request, "", place->path, false);
}

long remove_shadowed(const struct place *place, int flags) {
    char identity[64];
    shadow_name name;
    long error = name_shadow(place->file, name);
    if (error || !identify_file(place->file, "", identity, sizeof identity) ||
        unlinkat(place->folder, place->name, flags) < 0)
        return error ?: -errno;
    unclaim("git-state", identity);
    return unlinkat(broker.registry, name, 0) < 0 && errno != ENOENT ? -errno : 0;
}

/* Only the shadow moves. The real file may be one that the host's git filled with a command's own
 * words, such as a commit message, and must not become a todo list. */
long rename_shadowed(const struct request *request, const struct place *source,
                     const struct place *target) {
    shadow_name from, to;
    if (name_shadow(source->file, from) || faccessat(broker.registry, from, F_OK, 0) < 0)
        return -EXDEV;
    if (strchr(source->name, '/') || strchr(target->name, '/'))
        return -ENOTDIR;
    if (target->file >= 0 && target->status.st_ino == source->status.st_ino)
        return 0;
    return (target->file < 0 ? 0 : remove_shadowed(target, 0))
               ?: make_placeholder(request, target, to)
               ?: or_errno(renameat(broker.registry, from, broker.registry, to))
               ?: remove_shadowed(source, 0)
               ?: ask_daemon(request, "", target->path, false);
}
