/* Each returns a descriptor or 0, or else a negative errno. */
#pragma once

int open_memory_file(const char *name);
int open_pidfd(int pid);
int signal_pidfd(int pidfd, int signal);
