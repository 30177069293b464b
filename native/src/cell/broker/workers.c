/* Threads for the operations that may block, so that one command's wait holds up no other. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "broker.h"

/* Once there are more than a few, each command has its share. */
enum { A_FEW = 32, FOR_ONE_COMMAND = 224, MAX_WORKERS = 2048 };
enum { STACK_BYTES = 256 << 10, CHECK_MS = 50 };
enum { RESTART = 512 }; /* The kernel's ERESTARTSYS */
enum { INTERRUPT = SIGUSR1, WORKER_STARTED = SIGUSR2 };

static struct worker {
    bool busy;
    pid_t keeper; /* Of its caller, or 0 for one of the few. */
    pthread_t thread;
    struct job job;
} workers[MAX_WORKERS];
static size_t ever_used; /* How many of them. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t minder;

static void check(int error) {
    if ((errno = error))
        die();
}

/* A caller that waits for the broker takes only fatal signals, so this passes on the others: 0, or
 * the error to end its call with. The kernel restarts a call that ends in RESTART as it would its
 * own, but only if this very thread takes a signal. */
static long interruption(const struct request *request) {
    if (!is_waiting(request))
        return -EINTR;
    long unblocked = ~read_status(request->tid, "SigBlk", 16);
    long own = read_status(request->tid, "SigPnd", 16) & unblocked;
    long shared = read_status(request->tid, "ShdPnd", 16) & unblocked;
    if (own || (shared && read_status(request->tid, "Threads", 10) == 1))
        return -RESTART;
    return shared & ~(1L << (SIGCHLD - 1)) ? -EINTR : 0;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, INTERRUPT);
    check(pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL));
    long result;
    do
        result = worker->job.run(&worker->job);
    while (result == -EINTR && !(result = interruption(&worker->job.request)));
    check(pthread_sigmask(SIG_BLOCK, &interrupt, NULL));
    for (size_t i = 0; i < COUNT(worker->job.fds); i++)
        close_scoped(&worker->job.fds[i]);
    if (worker->job.gives_file && result >= 0)
        result = respond_with_file(&worker->job.request, (int)result, worker->job.close_on_exec);
    respond(&worker->job.request, result);
    check(pthread_mutex_lock(&lock));
    worker->busy = false;
    check(pthread_mutex_unlock(&lock));
    return NULL;
}

static int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    check(pthread_attr_init(&attributes));
    check(pthread_attr_setstacksize(&attributes, STACK_BYTES));
    check(pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED));
    int error = pthread_create(thread, &attributes, run, argument);
    check(pthread_attr_destroy(&attributes));
    return error;
}

/* NULL if the caller may have none. */
static struct worker *free_worker(const struct request *request) {
    size_t free = 0, taken = 0;
    while (free < ever_used && workers[free].busy)
        free++;
    int depth;
    pid_t keeper = free < A_FEW ? 0 : keeper_of(request->tid, &depth);
    for (size_t i = A_FEW; free >= A_FEW && i < ever_used; i++)
        taken += workers[i].busy && workers[i].keeper == keeper;
    if (free == MAX_WORKERS || taken >= FOR_ONE_COMMAND)
        return NULL;
    ever_used += free == ever_used;
    workers[free].keeper = keeper;
    return &workers[free];
}

/* Takes over the job's descriptors. */
long run_aside(const struct job *job) {
    check(pthread_mutex_lock(&lock));
    struct worker *worker = free_worker(&job->request);
    bool started = false;
    if (worker) {
        worker->job = *job;
        started = worker->busy = start_thread(&worker->thread, work, worker) == 0;
    }
    check(pthread_mutex_unlock(&lock));
    if (started) {
        check(pthread_kill(minder, WORKER_STARTED));
        return ANSWERED;
    }
    for (size_t i = 0; i < COUNT(job->fds); i++)
        close_scoped(&(int){job->fds[i]});
    return -EAGAIN;
}

/* True if any is at work. */
static bool interrupt_abandoned(void) {
    bool any = false;
    check(pthread_mutex_lock(&lock));
    for (struct worker *worker = workers; worker < workers + ever_used; worker++) {
        if (!worker->busy)
            continue;
        any = true;
        struct request request = worker->job.request;
        check(pthread_mutex_unlock(&lock)); /* Asking is slow. */
        bool interrupted = interruption(&request);
        check(pthread_mutex_lock(&lock));
        if (interrupted && worker->busy && worker->job.request.id == request.id)
            check(pthread_kill(worker->thread, INTERRUPT));
    }
    check(pthread_mutex_unlock(&lock));
    return any;
}

/* Also ends the broker when its view has gone. */
static void *mind(void *unused) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGCHLD);
    sigaddset(&wanted, WORKER_STARTED);
    const struct timespec pause = {.tv_nsec = CHECK_MS * 1000000};
    unsigned starts = 0; /* A stream of them must not put off the check for ever. */
    for (bool working = false; MUST(waitpid(broker.view, NULL, WNOHANG)) == 0;) {
        int signal = sigtimedwait(&wanted, NULL, working ? &pause : NULL);
        if (signal < 0 && errno != EAGAIN && errno != EINTR)
            die();
        working = (signal == WORKER_STARTED && ++starts % 16) || interrupt_abandoned();
    }
    if (broker.guarding) {
        stop_guarding();
        count_guards(-1);
    }
    _exit(0);
    return unused;
}

static void do_nothing(int signal) { (void)signal; }

void start_minder(void) {
    MUST(sigaction(INTERRUPT, &(struct sigaction){.sa_handler = do_nothing}, NULL));
    check(start_thread(&minder, mind, NULL));
}
