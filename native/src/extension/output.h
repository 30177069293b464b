/* One output stream of one process: its raw bytes, and the cleaned text not yet taken.
 * Functions that return int give an output_status or a negative errno. One thread at a time. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct output;

enum output_status {
    OUTPUT_OK,
    OUTPUT_END,
    /* Call output_set_spill, then call again. It happens at most once. */
    OUTPUT_NEEDS_SPILL
};

/* What output_frame writes besides the data. */
enum { OUTPUT_FRAME_OVERHEAD = 26 };

/* `text` is valid UTF-8, and lasts until the next call on the output. */
struct output_excerpt {
    const char *text;
    size_t length;
    uint64_t tokens;
    uint64_t omitted_bytes;
};

/* NULL when out of memory. `ring_bytes` is at least 2. Without `clean` no text is kept. */
struct output *output_new(bool clean, size_t ring_bytes, uint64_t spill_bytes, size_t keep_bytes,
                          size_t line_bytes, size_t escape_length);
void output_free(struct output *output);

/* Takes over `fd`, an empty file open for reading and writing, or -1 for none. `path` is UTF-8. */
void output_set_spill(struct output *output, int fd, const char *path);

/* Reads a non-blocking descriptor until it is empty, or for half the ring. */
int output_pump(struct output *output, int fd);
/* Unless this returns OUTPUT_OK, output_size tells how much was accepted. */
int output_feed(struct output *output, const uint8_t *data, size_t count);
int output_finish(struct output *output);

uint64_t output_size(const struct output *output);
/* Copies raw bytes from *offset, first raising it past any that were dropped. */
size_t output_read(struct output *output, uint64_t *offset, uint8_t *into, size_t room);
/* Like output_read, as the MessagePack map entries "offset" and "data". `into` holds `room`
 * plus OUTPUT_FRAME_OVERHEAD bytes. Returns the length of the data, which is under 4 GiB. */
size_t output_frame(struct output *output, uint64_t *offset, uint8_t *into, size_t room);

int output_take(struct output *output, uint64_t max_tokens, struct output_excerpt *excerpt);
/* Sets only the text and its length. */
void output_peek(const struct output *output, size_t max_bytes, struct output_excerpt *excerpt);
