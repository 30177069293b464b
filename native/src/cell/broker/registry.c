/* What the session has made in places that it shares with the host.
 *
 * All its brokers must agree, and the reaper must clean up after them, so this is kept in a folder
 * that no command can reach: a link named KIND/NAME, which points to the thing's identity. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "broker.h"

typedef char entry_name[NAME_MAX + 32];
typedef char identity_text[64];

/* A claim that cannot be written only leaves the thing closed to the session. */
void claim(const char *kind, const char *name, const char *identity) {
    entry_name entry;
    snprintf(entry, sizeof entry, "%s/%s", kind, name);
    if (unlinkat(broker.registry, entry, 0) < 0 && errno != ENOENT)
        return;
    if (symlinkat(identity, broker.registry, entry) < 0)
        return;
}

bool is_claimed(const char *kind, const char *name, const char *identity) {
    entry_name entry;
    identity_text found;
    snprintf(entry, sizeof entry, "%s/%s", kind, name);
    ssize_t length = readlinkat(broker.registry, entry, found, sizeof found);
    return length == (ssize_t)strlen(identity) && !memcmp(found, identity, (size_t)length);
}

void claim_number(const char *kind, unsigned long long number) {
    identity_text text;
    snprintf(text, sizeof text, "%llu", number);
    claim(kind, text, "-");
}

bool is_number_claimed(const char *kind, unsigned long long number) {
    identity_text text;
    snprintf(text, sizeof text, "%llu", number);
    return is_claimed(kind, text, "-");
}

/* If this fails, any claim that is left names a thing that has gone. */
bool unclaim(const char *kind, const char *name) {
    entry_name entry;
    snprintf(entry, sizeof entry, "%s/%s", kind, name);
    return unlinkat(broker.registry, entry, 0) == 0;
}

void unclaim_number(const char *kind, unsigned long long number) {
    identity_text text;
    snprintf(text, sizeof text, "%llu", number);
    unclaim(kind, text);
}

static const char *shared_kind(const char *path) {
    return is_within(path, "/dev/shm") ? "shm-file" : "tmp-file";
}

void claim_if_shared(const struct place *place) {
    const char *name = shared_entry(place->path);
    identity_text identity;
    if (name && identify_file(place->folder, name, identity, sizeof identity))
        claim(shared_kind(place->path), name, identity);
}

void unclaim_if_shared(const struct place *place) {
    const char *name = shared_entry(place->path);
    if (name)
        unclaim(shared_kind(place->path), name);
}

/* True also for a name that nobody has taken. */
bool owns_shared_entry(const char *path, size_t folder_length) {
    char top[PATH_MAX];
    identity_text identity;
    snprintf(top, sizeof top, "%s", path);
    const char *name = top + folder_length + 1;
    *strchrnul(name, '/') = '\0';
    if (!identify_file(AT_FDCWD, top, identity, sizeof identity))
        return errno == ENOENT && !strcmp(top, path);
    return is_claimed(shared_kind(path), name, identity);
}

static void claim_file(const char *kind, int folder, const char *name) {
    identity_text identity;
    if (identify_file(folder, name, identity, sizeof identity))
        claim(kind, identity, "-");
}

static bool owns_file(const char *kind, int file) {
    identity_text identity;
    return identify_file(file, "", identity, sizeof identity) && is_claimed(kind, identity, "-");
}

void claim_socket(const struct place *place) { claim_file("socket", place->folder, place->name); }

bool owns_socket(const struct place *place) { return owns_file("socket", place->file); }

/* Numbers are reused, so a terminal is also known by when it was made. */
static void identify_terminal(const struct stat *status, identity_text identity) {
    snprintf(identity, sizeof(identity_text), "%lld",
             (long long)status->st_ctim.tv_sec * 1000000000 + status->st_ctim.tv_nsec);
}

void claim_terminal(int master) {
    unsigned number;
    char path[32];
    struct stat status;
    identity_text identity;
    if (ioctl(master, TIOCGPTN, &number) < 0)
        return;
    snprintf(path, sizeof path, "/dev/pts/%u", number);
    if (stat(path, &status) < 0)
        return;
    identify_terminal(&status, identity);
    claim("terminal", strrchr(path, '/') + 1, identity);
}

bool owns_terminal(const struct place *place) {
    if (place->file < 0 || !is_within(place->path, "/dev/pts"))
        return false;
    identity_text identity;
    identify_terminal(&place->status, identity);
    return is_claimed("terminal", strrchr(place->path, '/') + 1, identity);
}
