/* `fallocate` fills a disk in an instant, and shows in none of a process's counters. So the broker
 * notes when each keeper's command last used it on a temporary file, for the daemon's watchdog. */
#include <stdio.h>
#include <time.h>

#include "broker.h"

static bool is_temporary(const struct place *place) {
    return is_shared(place) || (*place->path == '/' && zone_by_name(place->path) == ZONE_OWN &&
                                is_within(place->path, "/tmp"));
}

/* It always proceeds: the file is open for writing already. */
long on_fallocate(const struct request *request) {
    SCOPED_PLACE(place);
    if (find(request, (int)request->args[0], "", EMPTY_IS_FOLDER, &place) || !is_temporary(&place))
        return PROCEED;
    int depth;
    char keeper[16], seconds[32];
    struct timespec now;
    MUST(clock_gettime(CLOCK_MONOTONIC, &now));
    snprintf(keeper, sizeof keeper, "%d", keeper_of(request->tid, &depth));
    snprintf(seconds, sizeof seconds, "%lld.%09ld", (long long)now.tv_sec, now.tv_nsec);
    claim("allocation", keeper, seconds);
    return PROCEED;
}
