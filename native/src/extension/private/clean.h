/* Turns what a program wrote for a terminal into the text that a reader would want. */
#pragma once
#include "text.h"

enum escape {
    ESCAPE_NONE,
    ESCAPE_START,        /* after ESC */
    ESCAPE_INTERMEDIATE, /* ESC ( B and the like */
    ESCAPE_CSI,
    ESCAPE_STRING, /* OSC, DCS, SOS, PM, APC */
};

struct cleaner {
    /* An incomplete UTF-8 sequence: its bits, the bytes it lacks, and the range of the next. */
    uint32_t code;
    uint8_t missing, lowest, highest;

    enum escape escape;
    size_t escape_length, escape_limit; /* in characters after the ESC */
    unsigned parameter;

    bool at_line_start; /* The cursor went back, so more text redraws the line. */
    bool after_return;  /* A CR did that, so a newline now is a CRLF. */
};

/* The room that the text must have before `count` bytes are cleaned: each may become U+FFFD,
 * held state may add a few more, and vectors are stored whole. */
static inline size_t clean_room(size_t count)
{
    return 3 * count + 32;
}

void clean_bytes(struct cleaner *cleaner, struct text *text, const uint8_t *data, size_t count);
void clean_finish(struct cleaner *cleaner, struct text *text);
