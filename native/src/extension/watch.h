/* Notices that the host has replaced, created or removed a path since a view was planned. */
#pragma once
#include <stdbool.h>

struct watch;

struct watch *watch_new(void);
/* With `entries`, a change to what the folder holds counts too. Returns 0, or an errno. */
int watch_add(struct watch *watch, const char *path, bool entries);
bool watch_changed(struct watch *watch);
void watch_free(struct watch *watch);
