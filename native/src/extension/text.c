#include "private/text.h"

#include <stdlib.h>
#include <string.h>

static void drop_middle(struct text *text, size_t head, size_t tail)
{
    memmove(text->bytes + head, text->bytes + text->length - tail, tail);
    text->dropped += text->length - head - tail;
    text->length = head + tail;
    text->line_start = text->searched = 0;
}

bool text_reserve(struct text *text, size_t count)
{
    if (text->allocated - text->length >= count)
        return true;

    /* Room for several tails, so that only a fraction of a flood is ever moved. */
    size_t head = text->keep + 1, tail = text->keep + text->line_limit + 1;
    size_t full = head + 4 * tail;
    if (text->length >= full)
        drop_middle(text, head, tail);
    if (text->allocated - text->length >= count)
        return true;

    size_t wanted = (text->length < full / 2 ? text->length * 2 : full) + count;
    uint8_t *bytes = realloc(text->bytes, wanted);
    if (!bytes)
        return false;
    text->bytes = bytes;
    text->allocated = wanted;
    return true;
}

/* Brings line_start up to date, and says whether the line is short enough to edit. */
static bool find_line(struct text *text)
{
    size_t from = text->searched;
    if (text->length - from > text->line_limit)
        text->line_start = from = text->length - text->line_limit - 1;
    const uint8_t *newline = memrchr(text->bytes + from, '\n', text->length - from);
    if (newline)
        text->line_start = newline + 1 - text->bytes;
    text->searched = text->length;
    return text->length - text->line_start <= text->line_limit;
}

bool text_erase_line(struct text *text)
{
    if (!find_line(text))
        return false;
    text->searched = text->length = text->line_start;
    return true;
}

void text_erase_character(struct text *text)
{
    if (!find_line(text))
        return;
    while (text->length > text->line_start && is_continuation(text->bytes[--text->length]))
        continue;
    text->searched = text->length;
}

size_t text_head(const struct text *text, size_t limit)
{
    if (limit >= text->length)
        return text->length;
    while (limit && is_continuation(text->bytes[limit]))
        limit--;
    return limit;
}

size_t text_tail(const struct text *text, size_t limit)
{
    if (limit >= text->length)
        return text->length;
    while (limit && is_continuation(text->bytes[text->length - limit]))
        limit--;
    return limit;
}

uint8_t *text_detach(struct text *text)
{
    uint8_t *bytes = text->bytes;
    *text = (struct text){.keep = text->keep, .line_limit = text->line_limit};
    return bytes;
}
