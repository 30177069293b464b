/* A view: confines itself as the daemon's steps say, then forks keepers, which inherit it all.
 * It stays outside the PID namespace, where no command can signal or alter it. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cell.h"

struct step {
    enum step_type type;
    uint64_t number;
    const char *path, *argument;
    int source;
};

struct build {
    struct message *request;
    struct step *steps;
    size_t step_count;
    int proc, pid_namespace, ruleset;
};

static int hex_digit(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

/* With namespaces this gives the source to mount. Without, the broker keeps the contents. */
static int make_copy(const struct build *build, const struct step *s) {
    step("copy %s", s->path);
    size_t size = strlen(s->argument) / 2;
    char *contents = malloc(size + 1);
    if (!contents)
        die();
    for (size_t i = 0; i < size; i++)
        contents[i] = (char)(hex_digit(s->argument[2 * i]) << 4 | hex_digit(s->argument[2 * i + 1]));
    if (build->pid_namespace < 0) {
        add_copy(s->path, contents, size);
        return -1;
    }
    int source = take_copy(s->path, contents, size);
    free(contents);
    return source;
}

/* Sources come first because the steps cover them: a workspace may lie under /tmp. */
static void unshare_and_take_sources(struct build *build) {
    step("create a mount namespace");
    build->pid_namespace = open_pid_namespace();
    MUST(unshare(CLONE_NEWNS));
    bool outlined = false;
    for (struct step *s = build->steps; s < build->steps + build->step_count; s++) {
        if (s->type == STEP_OUTLINE) {
            step("outline %s", s->path);
            outline_folder(s->path);
            outlined = true;
        }
        if (s->type == STEP_COPY)
            s->source = make_copy(build, s);
        if ((s->type != STEP_BIND && s->type != STEP_GIT_FOLDER) || !*s->argument)
            continue;
        step("open %s", s->argument);
        s->source = take_source(s->argument, s->type == STEP_BIND ? (unsigned)s->number : 0);
    }
    if (outlined) { /* The daemon adds to them as the host's folders grow. */
        int outlines = take_source(OUTLINES, 0);
        answer((struct header){.type = MSG_DONE}, NULL, outlines);
        MUST(close(outlines));
    }
}

/* With namespaces its source is a writable mount, which stays detached and only the broker keeps. */
static void guard_git_folder(const struct step *s) {
    step("open %s", s->path);
    int root = s->source;
    if (root < 0 && *s->argument)
        root = MUST(open_exactly(AT_FDCWD, s->argument, O_PATH | O_DIRECTORY));
    add_git_folder((unsigned)s->number, s->path, root);
}

static void run_step(struct build *build, const struct step *s) {
    switch (s->type) {
    case STEP_UNSHARE:
        unshare_and_take_sources(build);
        return;
    case STEP_RESTRICT_MOUNT:
        step("make %s read-only", s->path);
        restrict_mount(s->path, (unsigned)s->number);
        return;
    case STEP_BIND:
        step("mount %s", s->path);
        bind_source(s->source, s->path, (unsigned)s->number);
        return;
    case STEP_TMPFS:
        step("mount %s", s->path);
        MUST(mount("tmpfs", s->path, "tmpfs", MS_NOSUID | MS_NODEV, s->argument));
        return;
    case STEP_SYMLINK:
        step("link %s", s->path);
        MUST(symlink(s->argument, s->path));
        return;
    case STEP_COPY:
        step("mount %s", s->path);
        if (s->source >= 0)
            bind_source(s->source, s->path, 0);
        else
            make_copy(build, s);
        return;
    case STEP_OUTLINE:
        return;
    case STEP_ENTER:
        /* The view stays where it is. Only its children are born in the PID namespace. */
        step("join the PID namespace");
        MUST(setns(build->pid_namespace, CLONE_NEWPID));
        enter_user_namespace(build->proc, 0);
        return;
    case STEP_DROP:
        drop_privileges(build->pid_namespace < 0 ? 0 : 1u << KEEPER_CAPABILITY);
        return;
    case STEP_RULESET:
        step("create a Landlock ruleset");
        build->ruleset = create_ruleset(s->number, strtoull(s->argument, NULL, 10));
        return;
    case STEP_ALLOW:
        step("allow %s", s->path);
        allow_path(build->ruleset, s->number, s->path);
        return;
    case STEP_ALLOW_CHILDREN:
        step("allow what is in %s", s->path);
        allow_children(build->ruleset, s->number, s->path, s->argument);
        return;
    case STEP_ALLOW_PROC:
        add_rule(build->ruleset, s->number, MUST(dup(build->proc)));
        return;
    case STEP_STAND_INS:
        step("make nameless files in %s", s->path);
        make_stand_ins(build->ruleset, s->path);
        return;
    case STEP_ZONE:
        add_zone((enum zone)s->number, s->path, NULL);
        return;
    case STEP_GIT_FOLDER:
        guard_git_folder(s);
        return;
    case STEP_GIT_NAME:
        add_git_name((enum git_kind)s->number, s->path);
        return;
    case STEP_BROKER:
        if (s->number & BROKER_TRACES)
            adopt_refusals(take_descriptor(build->request, BUILD_ARGUMENTS));
        fork_from_broker((unsigned)s->number, s->path, build->proc, build->request);
        return;
    case STEP_ENFORCE:
        step("enforce the Landlock ruleset");
        enforce_ruleset(build->ruleset);
        return;
    case STEP_FILTER:
        if (s->number == BUILD_NOTIFY)
            load_notifying_filter(take_descriptor(build->request, BUILD_NOTIFY));
        else
            load_filter(take_descriptor(build->request, s->number), 0);
        return;
    }
    REQUIRE(false);
}

static void build_view(struct message *request) {
    REQUIRE(request->header.type == MSG_BUILD);
    report_progress_to(take_descriptor(request, BUILD_PROGRESS));
    struct build build = {.request = request, .pid_namespace = -1, .ruleset = -1};
    build.proc = MUST(open("/proc", O_PATH | O_CLOEXEC));
    build.step_count = count_strings(request) / 4;
    if (!(build.steps = calloc(build.step_count + 1, sizeof *build.steps)))
        die();
    for (struct step *s = build.steps; s < build.steps + build.step_count; s++) {
        s->type = (enum step_type)strtoul(next_string(request), NULL, 10);
        s->number = strtoull(next_string(request), NULL, 10);
        s->path = next_string(request);
        s->argument = next_string(request);
        s->source = -1;
    }
    struct rlimit usual; /* The sources of all mounts are open at once. */
    MUST(getrlimit(RLIMIT_NOFILE, &usual));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){usual.rlim_max, usual.rlim_max}));
    for (size_t i = 0; i < build.step_count; i++)
        run_step(&build, &build.steps[i]);
    MUST(setrlimit(RLIMIT_NOFILE, &usual));
    free(build.steps);
    discard(request);
    hide_guard_count();

    /* A descriptor from before the mounts would reach around them. */
    step("close the host's descriptors");
    MUST(chdir("/"));
    int null = MUST(open("/dev/null", O_RDWR));
    for (int fd = 0; fd < CHANNEL; fd++)
        MUST(dup2(null, fd));
    become_channel(CHANNEL);
}

/* A command can stop its keeper, which would then never report the exit. */
static void tend_keepers(void) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;)
        if (WIFSTOPPED(status))
            MUST(kill(pid, SIGCONT));
}

noreturn void run_view(void) {
    struct message message;
    if (!receive(&message))
        _exit(0);
    build_view(&message);
    answer((struct header){.type = MSG_DONE}, NULL, -1);

    step("fork keepers");
    int child_signals = open_child_signals();
    for (;;) {
        tend_keepers();
        if (!wait_for_message(child_signals, -1))
            continue;
        if (!receive(&message))
            _exit(0);
        REQUIRE(message.header.type == MSG_KEEPER && message.fd_count == 1);
        remember_inherited();
        /* If fork fails, the daemon learns it from the socket closing. */
        if (fork() == 0) {
            become_channel(message.fds[0]);
            limit_tasks(message.header.value[0]);
            run_keeper();
        }
        discard(&message);
    }
}
