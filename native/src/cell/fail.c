/* Says which step failed, or is stuck. A stuck process cannot speak, so each step is first
 * written to a file that the daemon reads if its deadline passes. */
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cell.h"

static char current[PATH_MAX + 64] = "start";
static int progress = -1;

void report_progress_to(int fd) { progress = fd; }

void step(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current, sizeof current, format, arguments);
    va_end(arguments);
    if (progress >= 0)
        MUST(pwrite(progress, current, strlen(current) + 1, 0));
}

noreturn void die(void) {
    /* If the daemon has gone, there is nobody left to tell. */
    struct header failed = {.type = MSG_FAILED, .value = {errno, STAGE_SETUP}};
    send_on(CHANNEL, failed, current, -1, 0);
    _exit(1);
}
