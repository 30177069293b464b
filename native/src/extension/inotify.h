/* Each returns a descriptor, a watch or 0, or else a negative errno. */
#pragma once

int open_inotify(void);
int add_inotify_watch(int fd, const char *path, unsigned mask);
int remove_inotify_watch(int fd, int watch);
