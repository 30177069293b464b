/* The loaded shell: a keeper that is also a shell, held just before its `main`.
 *
 * Most of a shell's start is the exec, dynamic linking and reading the locale, and none of that
 * depends on the command. Feeding scripts to one running shell would save it too, but that is not
 * `bash -c`: the messages, `$$` and the exec of the last command differ, and state lingers. So this
 * library is preloaded into the shell (cell/load_shell.c), stands in for `__libc_start_main`, and
 * runs the keeper's loop there. For each command the keeper forks (cell/prefork.c), and the child
 * does by hand what an exec would have done, then lets the shell begin. No code of the shell's own
 * has run by then.
 *
 * It is the keeper itself, and not a process beside it, so that the command's parent, the depth of
 * the tree and every count of processes stay what they are with plain exec. */
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/prctl.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cell/keeper.h"

enum { MAX_FILES = 24 };
enum { POPULATE_WRITE = 23 }; /* Linux 5.14 */
/* About what bash uses to start. */
enum { HEAP_BYTES = 96 << 10, STACK_BYTES = 16 << 10 };

typedef int start_main(void *main, int argc, char **argv, void *init, void *fini, void *rtld_fini,
                       void *stack_end);

/* The call that was held back. */
static struct {
    start_main *start;
    void *main, *init, *fini, *rtld_fini, *stack_end;
} held;

static struct prctl_mm_map layout;

/* All zeros for a file that is absent. The change time also moves with the mode and the owner. */
struct version {
    dev_t device;
    ino_t inode;
    struct timespec changed;
};

static struct version shell_version;
/* The other files that an exec would read again. */
static struct file {
    const char *path;
    struct version version;
} files[MAX_FILES];
static size_t file_count;
static bool changed_while_loading;

static struct version version_of(const char *path) {
    struct stat status;
    if (stat(path, &status) < 0)
        return (struct version){0};
    return (struct version){status.st_dev, status.st_ino, status.st_ctim};
}

static bool has_version(const char *path, const struct version *version) {
    struct version now = version_of(path);
    return now.device == version->device && now.inode == version->inode &&
           now.changed.tv_sec == version->changed.tv_sec &&
           now.changed.tv_nsec == version->changed.tv_nsec;
}

static bool is_at(const char *path) {
    if (changed_while_loading || !has_version(path, &shell_version))
        return false;
    for (size_t i = 0; i < file_count; i++)
        if (!has_version(files[i].path, &files[i].version))
            return false;
    return true;
}

/* Only for speed, so a failure is of no consequence. */
static void populate(uintptr_t start, size_t size) {
    uintptr_t page = start & ~((uintptr_t)getpagesize() - 1);
    (void)madvise((void *)page, start + size - page, POPULATE_WRITE);
}

static int populate_data(struct dl_phdr_info *object, size_t size __attribute__((unused)),
                         void *unused __attribute__((unused))) {
    uintptr_t start = 0, end = 0;
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[i];
        uintptr_t address = object->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_LOAD && part->p_flags & PF_W)
            start = address, end = address + part->p_memsz;
        else if (part->p_type == PT_GNU_RELRO && address == start) /* The loader has sealed it. */
            start += part->p_memsz;
    }
    populate(start, end - start);
    return 0;
}

/* Only pages that the shell writes. Mapping its code as well costs more at its exit than it saves. */
static void map_in(char *stack) {
    dl_iterate_phdr(populate_data, NULL);
    for (volatile char *at = stack - 1; at > stack - STACK_BYTES; at -= getpagesize())
        *at = 0; /* Only a fault makes a stack grow. */
    char *heap = malloc(HEAP_BYTES);
    if (heap)
        populate((uintptr_t)heap, HEAP_BYTES);
    free(heap);
}

/* Where /proc finds the command line and the environment. This form needs no privilege. */
static int show_strings(const char *arguments, const char *variables, const char *end) {
    layout.arg_start = (uintptr_t)arguments;
    layout.arg_end = layout.env_start = (uintptr_t)variables;
    layout.env_end = (uintptr_t)end;
    layout.brk = (uintptr_t)syscall(SYS_brk, 0);
    return prctl(PR_SET_MM, PR_SET_MM_MAP, &layout, sizeof layout, 0);
}

static size_t count_list(char **list, size_t *bytes) {
    size_t count = 0;
    for (; list[count]; count++)
        *bytes += strlen(list[count]) + 1;
    return count;
}

/* Returns the end of the strings. */
static char *copy_list(char **list, char **pointers, char *strings) {
    for (; *list; list++) {
        *pointers++ = strings;
        strings = stpcpy(strings, *list) + 1;
    }
    *pointers = NULL;
    return strings;
}

static void run(char **argv, char **environment) {
    /* On the stack, and each list straight after the other, as the kernel lays them out. */
    size_t bytes = 0;
    size_t argc = count_list(argv, &bytes), variable_count = count_list(environment, &bytes);
    char strings[bytes], *pointers[argc + 1 + variable_count + 1];
    char *variables = copy_list(argv, pointers, strings);
    char *end = copy_list(environment, pointers + argc + 1, variables);
    char *name = strrchr(pointers[0], '/') + 1;

    /* The keeper's socket is closed before any other process can look into this one. */
    sigset_t none;
    sigemptyset(&none);
    if (show_strings(strings, variables, end) < 0 || prctl(PR_SET_NAME, name) < 0 ||
        syscall(SYS_close_range, CHANNEL, ~0U, 0) < 0 || prctl(PR_SET_DUMPABLE, 1) < 0 ||
        sigprocmask(SIG_SETMASK, &none, NULL) < 0)
        return;
    environ = pointers + argc + 1;
    program_invocation_name = pointers[0];
    program_invocation_short_name = name;
    errno = 0;
    _exit(held.start(held.main, (int)argc, pointers, held.init, held.fini, held.rtld_fini,
                     held.stack_end));
}

/* `show_strings` must restate the rest of the layout, which only /proc tells. */
static void read_layout(void) {
    char text[1024];
    int file = MUST(open("/proc/self/stat", O_RDONLY | O_CLOEXEC));
    text[MUST(read(file, text, sizeof text - 1))] = '\0';
    MUST(close(file));
    __u64 fields[48] = {0}; /* Numbered as in proc(5). The name, in brackets, is the second. */
    char *at = strrchr(text, ')');
    for (size_t number = 3; number < COUNT(fields); number++) {
        REQUIRE(at && (at = strchr(at + 1, ' ')));
        fields[number] = strtoull(at, NULL, 10);
    }
    layout = (struct prctl_mm_map){
        .start_code = fields[26],
        .end_code = fields[27],
        .start_stack = fields[28],
        .start_data = fields[45],
        .end_data = fields[46],
        .start_brk = fields[47],
        .exe_fd = (__u32)-1,
    };
}

static void read_handover(struct handover *handover) {
    REQUIRE(environ[0] && strrchr(environ[0], '/'));
    int library = atoi(strrchr(environ[0], '/') + 1);
    off_t at = MUST(lseek(library, 0, SEEK_END)) - (off_t)sizeof *handover;
    REQUIRE(MUST(pread(library, handover, sizeof *handover, at)) == sizeof *handover);
    MUST(close(library));
}

static void add_file(const char *path) {
    REQUIRE(file_count < MAX_FILES);
    files[file_count++] = (struct file){path, version_of(path)};
}

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

static int add_library(struct dl_phdr_info *library, size_t size __attribute__((unused)),
                       void *unused __attribute__((unused))) {
    const char *path = library->dlpi_name;
    if (!strchr(path, '/')) /* The shell itself, or the vDSO */
        return 0;
    if (starts_with(path, "/proc/")) {
        /* This library. A debugger would look for it among its own descriptors, and hang. */
        *(char *)path = '\0';
        return 0;
    }
    REQUIRE(starts_with(path, "/lib") || starts_with(path, "/usr/lib"));
    add_file(path);
    return 0;
}

/* A model's commands all have this locale, which takes some thirty opens to read. The C library
 * keeps what it has once read, and the shell still starts in "C" and chooses for itself. */
static void load_locale(void) {
    if (setlocale(LC_ALL, "C.UTF-8"))
        REQUIRE(setlocale(LC_ALL, "C"));
    add_file("/usr/lib/locale");
    add_file("/usr/lib/locale/C.utf8");
    add_file("/usr/lib/locale/locale-archive");
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* The versions are noted after the loading, so one that is as new may not be what was loaded. */
static bool changed_since(struct timespec began, const struct version *version) {
    struct timespec now;
    MUST(clock_gettime(CLOCK_REALTIME, &now));
    int64_t changed = nanoseconds(version->changed);
    return changed >= nanoseconds(began) && changed <= nanoseconds(now);
}

static void note_versions(const struct handover *handover) {
    shell_version = version_of(handover->shell);
    add_file("/etc/ld.so.cache");
    add_file("/etc/ld.so.preload");
    dl_iterate_phdr(add_library, NULL);
    changed_while_loading = changed_since(handover->began, &shell_version);
    for (size_t i = 0; i < file_count; i++)
        changed_while_loading |= changed_since(handover->began, &files[i].version);
}

/* Whatever fails here has failed in the trial first, where it only ends that child. */
__attribute__((visibility("default"))) int __libc_start_main(void *main, int argc, char **argv,
                                                             void *init, void *fini,
                                                             void *rtld_fini, void *stack_end) {
    bool trial = argc > 1;
    MUST(prctl(PR_SET_NAME, KEEPER_NAME));
    read_layout(); /* A broker cannot open it for a process that is hidden. */
    MUST(prctl(PR_SET_DUMPABLE, 0, KEEPER_HIDES));
    REQUIRE(prctl(PR_GET_DUMPABLE) == 0);

    struct handover handover;
    read_handover(&handover);
    REQUIRE(has_keeper_capability() == handover.has_capability);
    remembered = handover.inherited;
    held = (__typeof__(held)){dlsym(RTLD_NEXT, __func__), main, init, fini, rtld_fini, stack_end};
    REQUIRE(held.start && dlsym(RTLD_NEXT, "gnu_get_libc_version"));
    char *name_end = argv[0] + strlen(argv[0]) + 1;
    MUST(show_strings(argv[0], name_end, name_end));
    environ = NULL;

    if (!trial && strcmp(strrchr(handover.shell, '/'), "/dash")) /* It reads no locale. */
        load_locale();
    note_versions(&handover);
    if (trial)
        _exit(TRIAL_EXIT_CODE);
    MUST(fcntl(CHANNEL, F_SETFD, FD_CLOEXEC));
    keep_commands(&(struct loaded_shell){is_at, map_in, run});
}
