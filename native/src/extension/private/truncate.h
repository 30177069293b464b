/* Cuts text to a budget, in the format that models know from Codex. */
#pragma once
#include "../output.h"
#include "text.h"

enum { BYTES_PER_TOKEN = 4 };

/* What the notice says of the spill file: nothing if it holds no bytes. */
struct spill_note {
    const char *path;
    uint64_t bytes;
    bool complete;
};

static inline uint64_t tokens_in(uint64_t bytes)
{
    return (bytes + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN;
}

bool truncate_needed(const struct text *text, uint64_t budget);

/* For text that needs it: fills in all but the tokens, and returns the excerpt's bytes for the
 * caller to free. NULL when out of memory. */
char *truncate_text(const struct text *text, uint64_t budget, struct spill_note spill,
                    struct output_excerpt *excerpt);
