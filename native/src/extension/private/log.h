/* The raw bytes of a stream: the last ones in a ring, the first ones in a spill file. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LESSER(a, b) ((a) < (b) ? (a) : (b))

struct log {
    uint8_t *ring; /* Byte n of the stream is at n % ring_limit. */
    size_t allocated, ring_limit;
    uint64_t size;

    /* The ring does not wrap until the owner has given a spill file or said that there is none. */
    bool spill_decided;
    bool spill_stopped;
    int spill_fd;
    char *spill_path;
    uint64_t spilled, spill_limit;
};

/* True when one more byte would overwrite a byte that could still be spilled. */
bool log_needs_spill(const struct log *log);

/* Where the next bytes go; lowers *room to what fits there. NULL when out of memory. */
uint8_t *log_reserve(struct log *log, size_t *room);

/* Saves what has been added to `size` since the last time, which must all be in the ring. */
void log_spill(struct log *log);

/* Owns `fd` from here on; -1 means that there is no file. */
void log_set_spill(struct log *log, int fd, const char *path);

/* How many of the stream's first bytes someone who opens the spill file would find in it. */
uint64_t log_spilled(struct log *log);

/* Copies consecutive bytes from *offset, first raising it past any that were dropped. */
size_t log_read(struct log *log, uint64_t *offset, uint8_t *into, size_t room);

void log_free(struct log *log);
