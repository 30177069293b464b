#include "private/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_ALLOCATION = 1024 };

bool log_needs_spill(const struct log *log)
{
    return !log->spill_decided && log->size == log->ring_limit;
}

uint8_t *log_reserve(struct log *log, size_t *room)
{
    size_t at = log->size % log->ring_limit;
    if (at == log->allocated) {
        size_t wanted = LESSER(at ? at * 4 : FIRST_ALLOCATION, log->ring_limit);
        uint8_t *ring = realloc(log->ring, wanted);
        if (!ring)
            return NULL;
        log->ring = ring;
        log->allocated = wanted;
    }
    *room = LESSER(*room, log->allocated - at);
    return log->ring + at;
}

/* Notices a file that someone cut short, since writing on would leave a hole that reads as
 * output. Returns whether the file still has a name. */
static bool check_spill(struct log *log)
{
    struct stat status;
    if (fstat(log->spill_fd, &status) != 0)
        status = (struct stat){0};
    if ((uint64_t)status.st_size < log->spilled) {
        log->spilled = status.st_size;
        log->spill_stopped = true;
    }
    return status.st_nlink > 0;
}

void log_spill(struct log *log)
{
    uint64_t end = LESSER(log->size, log->spill_limit);
    if (log->spill_fd < 0 || log->spill_stopped || log->spilled == end)
        return;
    check_spill(log);
    while (log->spilled < end && !log->spill_stopped) {
        size_t at = log->spilled % log->ring_limit;
        size_t count = LESSER(end - log->spilled, log->ring_limit - at);
        ssize_t written = pwrite(log->spill_fd, log->ring + at, count, log->spilled);
        if (written > 0)
            log->spilled += written;
        else if (written == 0 || errno != EINTR)
            log->spill_stopped = true;
    }
}

void log_set_spill(struct log *log, int fd, const char *path)
{
    log->spill_decided = true;
    if (fd < 0)
        return;
    log->spill_fd = fd;
    log->spill_path = strdup(path);
    log_spill(log);
}

uint64_t log_spilled(struct log *log)
{
    return log->spill_path && check_spill(log) ? log->spilled : 0;
}

static size_t read_spill(struct log *log, uint64_t offset, uint8_t *into, size_t count)
{
    size_t done = 0;
    while (done < count) {
        ssize_t got = pread(log->spill_fd, into + done, count - done, offset + done);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            break;
    }
    return done;
}

static size_t read_ring(const struct log *log, uint64_t offset, uint8_t *into, size_t room)
{
    size_t count = LESSER(room, log->size - offset);
    if (!count)
        return 0;
    size_t at = offset % log->ring_limit;
    size_t before_wrap = LESSER(count, log->ring_limit - at);
    memcpy(into, log->ring + at, before_wrap);
    memcpy(into + before_wrap, log->ring, count - before_wrap);
    return count;
}

size_t log_read(struct log *log, uint64_t *offset, uint8_t *into, size_t room)
{
    uint64_t ring_start = log->size - LESSER(log->size, log->ring_limit);
    *offset = LESSER(*offset, log->size);
    if (*offset >= ring_start)
        return read_ring(log, *offset, into, room);

    uint64_t spill_end = LESSER(log->spilled, ring_start);
    if (*offset < spill_end) {
        size_t done = read_spill(log, *offset, into, LESSER(room, spill_end - *offset));
        if (*offset + done == ring_start)
            return done + read_ring(log, ring_start, into + done, room - done);
        if (done || !room)
            return done;
    }
    *offset = ring_start;
    return read_ring(log, ring_start, into, room);
}

void log_free(struct log *log)
{
    /* Linux releases the descriptor even when close fails, and nobody is left to tell. */
    if (log->spill_fd >= 0)
        (void)close(log->spill_fd);
    free(log->spill_path);
    free(log->ring);
}
