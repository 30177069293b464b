/* Notices that the host has replaced, created or removed a path since a view was planned. */
#pragma once
#include <stdbool.h>

struct watch;

/* Options, for a folder. */
enum {
    WATCH_ENTRIES = 1,     /* Any change to what it holds counts. */
    WATCH_TRUSTS_TIME = 2, /* Its time can stand for the watched names in it. */
};

struct watch *watch_new(void);
/* Returns 0, ENOENT for a new path that is absent, or the errno of a failure. */
int watch_add(struct watch *watch, const char *path, unsigned options);
bool watch_changed(struct watch *watch);
void watch_free(struct watch *watch);
