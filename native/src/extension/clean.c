/* Bytes are decoded to characters, characters lose their escape sequences, and the rest edit the
 * last line. All state is in the cleaner, so chunk boundaries make no difference. */
#include "private/clean.h"

#include "private/scan.h"

enum { ESC = 0x1B, DEL = 0x7F, REPLACEMENT = 0xFFFD };

/* Only the CSI parameters 0, 1 and 2 mean anything here. */
enum { OTHER_PARAMETER = 3 };

static inline void append(struct text *text, uint32_t code)
{
    uint8_t *out = text->bytes + text->length;
    if (code < 0x80) {
        text->length++;
        *out = code;
        return;
    }
    unsigned length = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    text->length += length;
    for (unsigned at = length - 1; at; at--, code >>= 6)
        out[at] = 0x80 | (code & 0x3F);
    out[0] = (0xF00 >> length) | code;
}

static inline void print(struct cleaner *cleaner, struct text *text, uint32_t code)
{
    if (cleaner->at_line_start) {
        if (code == '\n') {
            if (cleaner->after_return)
                append(text, '\r');
        } else if (!text_erase_line(text)) {
            append(text, '\n');
        }
        cleaner->at_line_start = cleaner->after_return = false;
    }
    append(text, code);
}

static void on_control(struct cleaner *cleaner, struct text *text, uint32_t code)
{
    /* Any control ends a sequence. That covers BEL and ST, which end strings, and keeps an
     * unterminated sequence from reaching the next line. */
    cleaner->escape = ESCAPE_NONE;
    switch (code) {
    case '\t':
    case '\n':
        print(cleaner, text, code);
        break;
    case '\r':
        cleaner->at_line_start = cleaner->after_return = true;
        break;
    case '\b':
        if (!cleaner->at_line_start)
            text_erase_character(text);
        break;
    case ESC:
        cleaner->escape = ESCAPE_START;
        cleaner->escape_length = cleaner->parameter = 0;
        break;
    }
}

static enum escape on_csi(struct cleaner *cleaner, struct text *text, uint32_t code)
{
    unsigned parameter = cleaner->parameter;
    if (code < '@') {
        bool small = parameter == 0 && code >= '0' && code <= '2';
        cleaner->parameter = small ? code - '0' : OTHER_PARAMETER;
        return ESCAPE_CSI;
    }
    if (code == 'G' && parameter <= 1)
        cleaner->at_line_start = true;
    else if (code == 'K' && (parameter == 2 || (parameter == 0 && cleaner->at_line_start)))
        text_erase_line(text);
    return ESCAPE_NONE;
}

static enum escape after_escape(uint32_t code)
{
    switch (code) {
    case '[':
        return ESCAPE_CSI;
    case ']':
    case 'P':
    case 'X':
    case '^':
    case '_':
        return ESCAPE_STRING;
    default:
        return code < '0' ? ESCAPE_INTERMEDIATE : ESCAPE_NONE;
    }
}

/* Whether this printable character belongs to the open sequence. */
static bool continue_escape(struct cleaner *cleaner, struct text *text, uint32_t code)
{
    if (++cleaner->escape_length > cleaner->escape_limit ||
        (code > DEL && cleaner->escape != ESCAPE_STRING)) {
        cleaner->escape = ESCAPE_NONE;
        return false;
    }
    if (cleaner->escape == ESCAPE_START)
        cleaner->escape = after_escape(code);
    else if (cleaner->escape == ESCAPE_CSI)
        cleaner->escape = on_csi(cleaner, text, code);
    else if (cleaner->escape == ESCAPE_INTERMEDIATE && code >= '0')
        cleaner->escape = ESCAPE_NONE;
    return true;
}

static inline void on_character(struct cleaner *cleaner, struct text *text, uint32_t code)
{
    if (code < ' ' || (code >= DEL && code < 0xA0))
        on_control(cleaner, text, code);
    else if (cleaner->escape == ESCAPE_NONE || !continue_escape(cleaner, text, code))
        print(cleaner, text, code);
}

/* One U+FFFD stands for each longest start of a valid sequence, as Unicode recommends. */
static inline void on_byte(struct cleaner *cleaner, struct text *text, uint8_t byte)
{
    if (cleaner->missing) {
        if (byte >= cleaner->lowest && byte <= cleaner->highest) {
            cleaner->code = cleaner->code << 6 | (byte & 0x3F);
            cleaner->lowest = 0x80;
            cleaner->highest = 0xBF;
            if (!--cleaner->missing)
                on_character(cleaner, text, cleaner->code);
            return;
        }
        cleaner->missing = 0;
        on_character(cleaner, text, REPLACEMENT);
    }
    if (byte < 0xC2 || byte > 0xF4) {
        on_character(cleaner, text, byte < 0x80 ? byte : REPLACEMENT);
        return;
    }
    cleaner->missing = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
    cleaner->code = byte & (0x3F >> cleaner->missing);
    cleaner->lowest = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
    cleaner->highest = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
}

/* Handles leading text, colours and NULs, which change no state. Returns the bytes used. */
static size_t clean_simple(struct text *text, const uint8_t *data, size_t count,
                           size_t escape_limit)
{
    const uint8_t *in = data, *end = data + count;
    uint8_t *out = text->bytes + text->length;
    for (;;) {
        size_t step = copy_ascii(out, in, end - in);
        in += step;
        out += step;
        size_t left = end - in;
        if (left < VECTOR)
            break;
        if (*in == ESC) {
            step = skip_colour(in, left <= escape_limit ? left : escape_limit + 1);
        } else if (*in == 0) {
            step = skip_zeros(in, left);
        } else {
            step = copy_unicode(out, in, left);
            out += step;
        }
        if (!step)
            break;
        in += step;
    }
    text->length = out - text->bytes;
    return in - data;
}

void clean_bytes(struct cleaner *cleaner, struct text *text, const uint8_t *data, size_t count)
{
    size_t at = 0, retry_at = 0;
    while (at < count) {
        if (at >= retry_at && !cleaner->missing && !cleaner->escape && !cleaner->at_line_start) {
            size_t used = clean_simple(text, data + at, count - at, cleaner->escape_limit);
            at += used;
            if (at == count)
                break;
            /* Binary data would otherwise pay for a failed attempt at every byte. */
            if (used < 4)
                retry_at = at + VECTOR;
        }
        on_byte(cleaner, text, data[at++]);
    }
}

void clean_finish(struct cleaner *cleaner, struct text *text)
{
    if (cleaner->missing)
        on_character(cleaner, text, REPLACEMENT);
    *cleaner = (struct cleaner){.escape_limit = cleaner->escape_limit};
}
