/* Cleaned text that nobody has taken yet, bounded to its head and its tail.
 *
 * It is one flat array, so that the cleaner can write vectors at its end and edit its last line.
 * When the array fills, the middle is dropped. More than `keep` bytes stay on each side of the
 * gap whatever is erased later, so a reader of either end never meets the gap. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct text {
    uint8_t *bytes;
    size_t length, allocated;
    uint64_t dropped;
    size_t keep, line_limit;
    /* The last line is searched for only when it is edited: plain text pays nothing. */
    size_t line_start, searched;
};

static inline bool is_continuation(uint8_t byte)
{
    return (byte & 0xC0) == 0x80;
}

/* Makes room to append `count` bytes. False when out of memory. */
bool text_reserve(struct text *text, size_t count);

/* These do nothing to a line of over line_limit bytes; the first then returns false. */
bool text_erase_line(struct text *text);
void text_erase_character(struct text *text);

/* The length of the longest start or end that has at most `limit` bytes and whole characters. */
size_t text_head(const struct text *text, size_t limit);
size_t text_tail(const struct text *text, size_t limit);

/* Empties the text, and returns the array for the caller to free. */
uint8_t *text_detach(struct text *text);
