/* The kernel's events about the paths of all watches. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Neither is ever 0. */
struct event_counts {
    uint64_t changes; /* Grows whenever a subscribed path may have changed */
    uint64_t renewals; /* Grows when the subscriptions may have lapsed, and must be made again */
};

struct event_counts count_events(void);
/* True if from now on every change to `path` is counted, and with `entries` to what it holds. */
bool subscribe(const char *path, bool entries);
/* A watch that has subscribed says when it begins and ends. */
void count_subscribers(int change);
