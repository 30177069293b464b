#include "private/truncate.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Enough for any one formatted piece of the notice; there are at most four. */
enum { PIECE = 96 };

static uint64_t count_lines(const struct text *text)
{
    uint64_t lines = 1;
    for (size_t at = 0; at + 1 < text->length; at++)
        lines += text->bytes[at] == '\n';
    return lines;
}

static char *put_number(char *out, const char *before, uint64_t number, const char *after)
{
    return out + snprintf(out, PIECE, "%s%" PRIu64 "%s", before, number, after);
}

static char *put_spill_note(char *out, struct spill_note spill)
{
    if (!spill.bytes)
        return out;
    if (spill.complete)
        out = stpcpy(out, "Full output: ");
    else
        out = put_number(out, "First ", spill.bytes, " bytes of output: ");
    return stpcpy(stpcpy(out, spill.path), "\n");
}

bool truncate_needed(const struct text *text, uint64_t budget)
{
    return text->length > budget || text->length > 2 * text->keep;
}

char *truncate_text(const struct text *text, uint64_t budget, struct spill_note spill,
                    struct output_excerpt *excerpt)
{
    uint64_t total = text->length + text->dropped;

    /* Codex cuts twice: its buffer leaves a marker in the middle, then the budget cuts that text
     * and counts the marker among the truncated tokens. */
    char marker[PIECE] = "";
    uint64_t buffered = total;
    bool overflowed = total > 2 * text->keep;
    if (overflowed) {
        buffered = text_head(text, text->keep) + text_tail(text, text->keep);
        put_number(marker, "\n... ", total - buffered, " bytes omitted ...\n");
        buffered += strlen(marker);
    }
    bool over_budget = budget < 2 * text->keep && budget < buffered;
    size_t side = budget / 2 < text->keep ? budget / 2 : text->keep;
    size_t head = text_head(text, side), tail = text_tail(text, side);

    char *bytes = malloc(4 * PIECE + (spill.bytes ? strlen(spill.path) : 0) + head + tail);
    if (!bytes)
        return NULL;
    char *out = put_number(bytes, "Warning: truncated output (original token count: ",
                           tokens_in(total), ")");
    if (overflowed)
        out = stpcpy(out, marker);
    else
        out = put_number(out, "\nTotal output lines: ", count_lines(text), "\n");
    out = stpcpy(put_spill_note(out, spill), "\n");
    out = mempcpy(out, text->bytes, head);
    if (over_budget)
        out = put_number(out, "…", tokens_in(buffered - budget), " tokens truncated…");
    else
        out = stpcpy(out, marker);
    out = mempcpy(out, text->bytes + text->length - tail, tail);

    excerpt->text = bytes;
    excerpt->length = out - bytes;
    excerpt->omitted_bytes = total - head - tail;
    return bytes;
}
