/* Gathers the sanitizers' reports. It is part of the sanitized build only.
 *
 * A process of a cell has no variables, writes its stderr to /dev/null, closes what it inherits,
 * and may open no file of ours. But a mapping outlives all that, and every process of a cell is a
 * fork of the first, which is not confined. So reports go to a file that was mapped at the start.
 *
 * A keeper that loads a shell loses the mapping. A report there ends the keeper or its command, and
 * so fails a test, but its text is lost unless it comes from the command's side of the fork. The C
 * library comes before the runtime there, so only the library's own accesses are checked. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct {
    atomic_uint length;
    char text[1 << 20];
} *reports;

/* Of the parts of the build, only the preloaded library has a keeper and embeds no library. */
extern const char keep_commands[] __attribute__((weak, visibility("hidden")));
extern const char shell_library[] __attribute__((weak, visibility("hidden")));
#define IN_SHELL (keep_commands && !shell_library)

__attribute__((constructor)) static void map_reports(void) {
    if (IN_SHELL)
        return;
    int fd = open(REPORTS, O_RDWR | O_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof *reports) < 0)
        abort();
    reports = mmap(NULL, sizeof *reports, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (reports == MAP_FAILED || close(fd) < 0)
        abort();
}

/* The runtimes call this with all that they print. */
void __sanitizer_on_print(const char *text) {
    if (!reports)
        return;
    size_t length = strlen(text), at = atomic_fetch_add(&reports->length, length);
    if (at + length <= sizeof reports->text)
        memcpy(reports->text + at, text, length);
}

/* The leak check needs ptrace and /proc, and Python never frees all. The fuzzers look for leaks.
 * A forked shell must find no handler for any signal. */
const char *__asan_default_options(void) {
#define COMMON "detect_leaks=0:verify_asan_link_order=0:quarantine_size_mb=16"
    return IN_SHELL ? COMMON ":handle_segv=0:handle_sigbus=0:handle_sigfpe=0" : COMMON;
}

const char *__ubsan_default_options(void) { return "print_stacktrace=1"; }
