#include "output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "private/clean.h"
#include "private/log.h"
#include "private/truncate.h"

enum {
    /* The cleaner finds this much still in cache, and the writer is not long kept off the pipe. */
    CHUNK = 16 << 10,
    /* Larger pipes count against a per-user allowance, so only floods get one. */
    FLOOD = 256 << 10,
    FLOOD_PIPE = 1 << 20,
    /* So that a pump which rests still ends within half a millisecond. */
    RESTS = 4,
    REST_AFTER = 8 << 10,
};

struct output {
    struct log log;
    bool clean;
    struct cleaner cleaner;
    struct text text;
    void *taken;   /* The memory behind the last excerpt. */
    size_t pumped; /* The budget used by a pump that stopped to ask for a spill file. */
    int grown_fd;
};

struct output *output_new(bool clean, size_t ring_bytes, uint64_t spill_bytes, size_t keep_bytes,
                          size_t line_bytes, size_t escape_length)
{
    struct output *output = malloc(sizeof *output);
    if (output)
        *output = (struct output){
            .log = {.ring_limit = ring_bytes, .spill_limit = spill_bytes, .spill_fd = -1},
            .clean = clean,
            .cleaner = {.escape_limit = escape_length},
            .text = {.keep = keep_bytes, .line_limit = line_bytes},
            .grown_fd = -1,
        };
    return output;
}

void output_free(struct output *output)
{
    log_free(&output->log);
    free(output->text.bytes);
    free(output->taken);
    free(output);
}

void output_set_spill(struct output *output, int fd, const char *path)
{
    log_set_spill(&output->log, fd, path);
}

/* Gets all the memory for up to *room more bytes first, so that none is read and then lost. */
static int reserve(struct output *output, uint8_t **into, size_t *room)
{
    if (log_needs_spill(&output->log))
        return OUTPUT_NEEDS_SPILL;
    *room = LESSER(*room, CHUNK);
    *into = log_reserve(&output->log, room);
    if (!*into || (output->clean && !text_reserve(&output->text, clean_room(*room))))
        return -ENOMEM;
    return OUTPUT_OK;
}

static void commit(struct output *output, const uint8_t *data, size_t count)
{
    output->log.size += count;
    if (output->clean)
        clean_bytes(&output->cleaner, &output->text, data, count);
}

static void grow_pipe(struct output *output, int fd)
{
    if (output->log.size < FLOOD || output->grown_fd == fd)
        return;
    output->grown_fd = fd;
    int size = fcntl(fd, F_GETPIPE_SZ);
    /* A PTY, or a user past the allowance, is refused and only runs slower. */
    if (size >= 0 && size < FLOOD_PIPE)
        (void)fcntl(fd, F_SETPIPE_SZ, FLOOD_PIPE);
}

/* A reader that keeps up with a flood is woken for every write, at the writer's expense. The
 * shortest sleep there is lets the pipe fill instead. */
static void rest(void)
{
    (void)nanosleep(&(struct timespec){.tv_nsec = 1}, NULL); /* A signal only shortens it. */
}

static int read_some(struct output *output, int fd)
{
    size_t budget = output->log.ring_limit / 2, done = output->pumped;
    size_t rested_at = 0, rests = 0;
    output->pumped = 0;
    while (done < budget) {
        uint8_t *into;
        size_t room = budget - done;
        int status = reserve(output, &into, &room);
        if (status == OUTPUT_NEEDS_SPILL)
            output->pumped = done;
        if (status != OUTPUT_OK)
            return status;
        ssize_t count = read(fd, into, room);
        if (count > 0) {
            commit(output, into, count);
            done += count;
        } else if (count == 0 || errno == EIO) {
            return OUTPUT_END;
        } else if (errno != EINTR) {
            if (errno != EAGAIN)
                return -errno;
            if (output->grown_fd != fd || done - rested_at < REST_AFTER || rests++ == RESTS)
                return OUTPUT_OK;
            rested_at = done;
            rest();
        }
    }
    return OUTPUT_OK;
}

int output_pump(struct output *output, int fd)
{
    grow_pipe(output, fd);
    int status = read_some(output, fd);
    log_spill(&output->log); /* In one write, which a file system takes much faster. */
    return status;
}

int output_feed(struct output *output, const uint8_t *data, size_t count)
{
    while (count) {
        uint8_t *into;
        size_t room = count;
        int status = reserve(output, &into, &room);
        if (status != OUTPUT_OK)
            return status;
        commit(output, memcpy(into, data, room), room);
        log_spill(&output->log);
        data += room;
        count -= room;
    }
    return OUTPUT_OK;
}

int output_finish(struct output *output)
{
    if (output->cleaner.missing && !text_reserve(&output->text, clean_room(0)))
        return -ENOMEM;
    clean_finish(&output->cleaner, &output->text);
    return OUTPUT_OK;
}

uint64_t output_size(const struct output *output)
{
    return output->log.size;
}

size_t output_read(struct output *output, uint64_t *offset, uint8_t *into, size_t room)
{
    return log_read(&output->log, offset, into, room);
}

int output_take(struct output *output, uint64_t max_tokens, struct output_excerpt *excerpt)
{
    struct text *text = &output->text;
    struct log *log = &output->log;
    uint64_t budget = LESSER(max_tokens, UINT64_MAX / BYTES_PER_TOKEN) * BYTES_PER_TOKEN;
    free(output->taken);
    output->taken = NULL;
    *excerpt = (struct output_excerpt){
        .text = text->bytes ? (const char *)text->bytes : "",
        .length = text->length,
        .tokens = tokens_in(text->length + text->dropped),
    };
    if (!truncate_needed(text, budget)) {
        output->taken = text_detach(text);
        return OUTPUT_OK;
    }

    if (!log->spill_decided)
        return OUTPUT_NEEDS_SPILL;
    uint64_t spilled = log_spilled(log);
    struct spill_note spill = {log->spill_path, spilled, spilled == log->size};
    output->taken = truncate_text(text, budget, spill, excerpt);
    if (!output->taken)
        return -ENOMEM;
    free(text_detach(text));
    return OUTPUT_OK;
}

void output_peek(const struct output *output, size_t max_bytes, struct output_excerpt *excerpt)
{
    const struct text *text = &output->text;
    excerpt->length = text_tail(text, LESSER(max_bytes, text->keep));
    excerpt->text = text->bytes ? (const char *)text->bytes + text->length - excerpt->length : "";
}
