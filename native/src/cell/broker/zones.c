/* The profile, as the broker knows it: which zone each path lies in. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "broker.h"

static struct rule {
    enum zone zone;
    size_t length;
    char *path;
} *rules;
static size_t rule_count;

/* The daemon sends the most specific first. */
void add_zone(enum zone zone, const char *path) {
    if (!(rules = reallocarray(rules, rule_count + 1, sizeof *rules)))
        die();
    rules[rule_count] = (struct rule){zone, strlen(path), strdup(path)};
    if (!rules[rule_count++].path)
        die();
}

bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (length == 1 || !path[length] || path[length] == '/');
}

/* Where a file system ignores case, `.GIT` is `.git`. So a rule that closes does too. */
static bool covers(const struct rule *rule, const char *path, size_t length) {
    if (rule->zone >= ZONE_COMMIT && rule->zone <= ZONE_NOT_COMMIT)
        return !fnmatch(rule->path, path, rule->zone == ZONE_NOT_COMMIT ? FNM_CASEFOLD : 0);
    if (rule->zone > ZONE_NOT_COMMIT || rule->length > length ||
        (rule->length > 1 && path[rule->length] && path[rule->length] != '/'))
        return false;
    bool closes = rule->zone == ZONE_CLOSED || rule->zone == ZONE_PROTECTED;
    return !(closes ? strncasecmp : strncmp)(path, rule->path, rule->length);
}

static const struct rule *rule_for(const char *path) {
    size_t length = strlen(path);
    for (const struct rule *rule = rules; rule < rules + rule_count; rule++)
        if (covers(rule, path, length))
            return rule;
    return NULL;
}

/* Without looking at the disk. */
enum zone zone_by_name(const char *path) {
    const struct rule *rule = rule_for(path);
    return !rule ? ZONE_CLOSED : rule->zone == ZONE_NOT_COMMIT ? ZONE_PROTECTED : rule->zone;
}

/* `path` is resolved. In a shared folder, it is writable if the session made the entry that it
 * lies under or nobody has, and closed if the host did. */
enum zone zone_of(const char *path) {
    const struct rule *rule = rule_for(path);
    if (!rule || rule->zone != ZONE_SHARED)
        return zone_by_name(path);
    if (!path[rule->length])
        return ZONE_PROTECTED;
    return owns_shared_entry(path, rule->length) ? ZONE_WRITABLE : ZONE_CLOSED;
}

/* Its name, if `path` is directly in a shared folder. */
const char *shared_entry(const char *path) {
    const struct rule *rule = rule_for(path);
    const char *name = strrchr(path, '/');
    return rule && rule->zone == ZONE_SHARED && name == path + rule->length ? name + 1 : NULL;
}

/* For the zones that mark one exact path. */
bool has_zone(enum zone zone, const char *path) {
    for (const struct rule *rule = rules; rule < rules + rule_count; rule++)
        if (rule->zone == zone && !(zone == ZONE_PINNED ? strcasecmp : strcmp)(path, rule->path))
            return true;
    return false;
}

/* Whether the profile names the socket, or a folder that holds it with nothing closed in between. */
bool is_listed_socket(const char *path) {
    const struct rule *zone = rule_for(path);
    size_t closed = zone && (zone->zone == ZONE_CLOSED || zone->zone == ZONE_SHARED) ? zone->length : 0;
    for (const struct rule *rule = rules; rule < rules + rule_count; rule++)
        if (rule->zone == ZONE_SOCKET && rule->length >= closed && is_within(path, rule->path))
            return true;
    return false;
}

bool is_pinned(const char *path) { return has_zone(ZONE_PINNED, path); }
