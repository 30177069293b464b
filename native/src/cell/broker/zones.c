/* The profile, as the broker knows it: which zone each path lies in.
 *
 * Every brokered call asks, and a repository with many submodules brings thousands of rules. So
 * they are sorted, and a path costs one search for each of its folders. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "broker.h"

static struct rule {
    enum zone zone;
    char *path;
    size_t length;
    const struct git_folder *git;
} *rules;
static size_t rule_count;

/* Whether any rule's path has such a length and last letter. That spares most folders the search. */
static bool *shape_is_known(const char *path, size_t length) {
    static bool seen[64][64];
    return &seen[length % 64][length ? tolower((unsigned char)path[length - 1]) % 64 : 0];
}

void add_zone(enum zone zone, const char *path, const struct git_folder *git) {
    if (!(rules = reallocarray(rules, rule_count + 1, sizeof *rules)))
        die();
    rules[rule_count] = (struct rule){zone, strdup(path), strlen(path), git};
    *shape_is_known(path, strlen(path)) = true;
    if (!rules[rule_count++].path)
        die();
}

/* Of two rules on one path, the one that comes first in enum zone counts. */
static int in_order(const void *one, const void *other) {
    const struct rule *a = one, *b = other;
    return strcasecmp(a->path, b->path) ?: (int)a->zone - (int)b->zone;
}

void sort_zones(void) {
    if (rules)
        qsort(rules, rule_count, sizeof *rules, in_order);
}

bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (length == 1 || !path[length] || path[length] == '/');
}

static int compare(const struct rule *rule, const char *path, size_t length) {
    return strncasecmp(rule->path, path, length) ?: rule->length > length;
}

/* Where a file system ignores case, `.GIT` is `.git`. So a rule that closes does too. */
static bool ignores_case(enum zone zone) {
    return zone == ZONE_CLOSED || zone == ZONE_PROTECTED || zone == ZONE_PINNED;
}

/* The first rule from `lowest` to `highest` on exactly the first `length` bytes of `path`. */
static const struct rule *rule_on(const char *path, size_t length, enum zone lowest, enum zone highest) {
    if (!*shape_is_known(path, length))
        return NULL;
    size_t low = 0;
    for (size_t high = rule_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (compare(&rules[middle], path, length) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < rule_count && !compare(&rules[low], path, length); low++) {
        const struct rule *rule = &rules[low];
        if (rule->zone >= lowest && rule->zone <= highest &&
            (ignores_case(rule->zone) || !strncmp(rule->path, path, length)))
            return rule;
    }
    return NULL;
}

static const struct rule *deepest_rule(const char *path, enum zone lowest, enum zone highest) {
    for (size_t length = strlen(path); length > 0; length--) {
        if (length > 1 && path[length] && path[length] != '/')
            continue;
        const struct rule *rule = rule_on(path, length, lowest, highest);
        if (rule)
            return rule;
    }
    return NULL;
}

static const struct rule *rule_for(const char *path) {
    return deepest_rule(path, ZONE_CLOSED, ZONE_SHARED);
}

/* Without looking at the disk. */
enum zone zone_by_name(const char *path) {
    const struct rule *rule = rule_for(path);
    return rule ? rule->zone : ZONE_CLOSED;
}

/* NULL unless `path` lies in ZONE_GIT. */
const struct git_folder *git_folder_of(const char *path) {
    const struct rule *rule = rule_for(path);
    return rule ? rule->git : NULL;
}

/* `path` is resolved. In a shared folder, it is writable if the session made the entry that it
 * lies under or nobody has, and closed if the host did. */
enum zone zone_of(const char *path) {
    const struct rule *rule = rule_for(path);
    if (!rule || rule->zone != ZONE_SHARED)
        return rule ? rule->zone : ZONE_CLOSED;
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
bool has_zone(enum zone zone, const char *path) { return rule_on(path, strlen(path), zone, zone); }

/* Whether the profile names the socket, or a folder that holds it with nothing closed in between. */
bool is_listed_socket(const char *path) {
    const struct rule *zone = rule_for(path), *listed = deepest_rule(path, ZONE_SOCKET, ZONE_SOCKET);
    size_t closed = zone && (zone->zone == ZONE_CLOSED || zone->zone == ZONE_SHARED) ? zone->length : 0;
    return listed && listed->length >= closed;
}

/* Whether a writable folder above it has Landlock rules only for the entries that it once had. */
bool lies_in_split_folder(const char *path) {
    const struct rule *listed = deepest_rule(path, ZONE_LISTABLE, ZONE_LISTABLE);
    enum zone zone = listed ? zone_by_name(listed->path) : ZONE_CLOSED;
    return zone != ZONE_READABLE && zone != ZONE_CLOSED;
}

bool is_pinned(const char *path) { return has_zone(ZONE_PINNED, path); }
