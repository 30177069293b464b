/* The cleaner's fast paths, a vector at a time. Each may stop early at any character boundary:
 * the state machine in clean.c gives the same result for whatever they leave. */
#pragma once
#include <string.h>

#include "text.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { VECTOR = 16 };
typedef int8_t vector __attribute__((vector_size(VECTOR)));
typedef uint8_t unsigned_vector __attribute__((vector_size(VECTOR)));

static inline vector load(const uint8_t *from)
{
    vector bytes;
    memcpy(&bytes, from, VECTOR);
    return bytes;
}

/* The first lane in which a comparison held, or VECTOR. */
static inline size_t first_set(vector lanes)
{
#ifdef __SSE2__
    unsigned mask = _mm_movemask_epi8((__m128i)lanes);
    return mask ? __builtin_ctz(mask) : VECTOR;
#elif __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    uint64_t half[2];
    memcpy(half, &lanes, VECTOR);
    if (!(half[0] | half[1]))
        return VECTOR;
    return half[0] ? __builtin_ctzll(half[0]) / 8 : 8 + __builtin_ctzll(half[1]) / 8;
#else
    size_t lane = 0;
    while (lane < VECTOR && !lanes[lane])
        lane++;
    return lane;
#endif
}

/* Lanes that are not printable ASCII, a tab or a newline. Adding one makes DEL negative. */
static inline vector not_plain(vector c)
{
    return ((vector)((unsigned_vector)c + 1) <= ' ') & (c != '\n') & (c != '\t');
}

/* Lanes are signed: continuation bytes are lowest, then lead bytes, then ASCII. */
#define LANE(byte) ((int8_t)(byte))

/* Lanes where a character starts that is not kept as it is, or that a stray continuation byte
 * follows. Looks four bytes past the vector. */
static inline vector not_kept(const uint8_t *at)
{
    vector c = load(at), next = load(at + 1);
    vector follows1 = next < LANE(0xC0), follows2 = load(at + 2) < LANE(0xC0);
    vector follows3 = load(at + 3) < LANE(0xC0), follows4 = load(at + 4) < LANE(0xC0);
    vector high = c < 0, starts = c >= LANE(0xC0);
    vector needs1 = high & starts;
    vector needs2 = high & (c >= LANE(0xE0)), needs3 = high & (c >= LANE(0xF0));
    vector wrong_length = (starts & (needs1 ^ follows1)) | (needs1 & (needs2 ^ follows2)) |
                          (needs2 & (needs3 ^ follows3)) | (needs3 & follows4);

    /* C1 controls, overlong forms, surrogates and anything past U+10FFFF. */
    vector below_a0 = next < LANE(0xA0), below_90 = next < LANE(0x90);
    vector wrong_value = (((c == LANE(0xC2)) | (c == LANE(0xE0))) & below_a0) |
                         ((c == LANE(0xED)) & ~below_a0) | ((c == LANE(0xF0)) & below_90) |
                         ((c == LANE(0xF4)) & ~below_90) | (needs1 & (c < LANE(0xC2))) |
                         (needs3 & (c > LANE(0xF4)));

    vector control = not_plain(c) & ~high & ~((c == '\r') & (next == '\n'));
    return wrong_length | wrong_value | control;
}

/* Copies leading plain ASCII, and returns its length. May write a vector past it. */
static inline size_t copy_ascii(uint8_t *out, const uint8_t *in, size_t count)
{
    size_t done = 0;
    for (; count - done >= VECTOR; done += VECTOR) {
        vector bytes = load(in + done);
        memcpy(out + done, &bytes, VECTOR);
        size_t stop = first_set(not_plain(bytes));
        if (stop < VECTOR)
            return done + stop;
    }
    return done;
}

/* The same for valid UTF-8 with LF or CRLF line ends. */
static inline size_t copy_unicode(uint8_t *out, const uint8_t *in, size_t count)
{
    if (is_continuation(in[0]))
        return 0;
    size_t done = 0;
    for (; count - done >= VECTOR + 4; done += VECTOR) {
        memcpy(out + done, in + done, VECTOR);
        size_t stop = first_set(not_kept(in + done));
        if (stop < VECTOR)
            return done + stop;
    }
    /* The last character checked may reach into the next vector. */
    for (; is_continuation(in[done]); done++)
        out[done] = in[done];
    return done;
}

static inline size_t skip_zeros(const uint8_t *in, size_t count)
{
    size_t done = 0;
    for (; count - done >= VECTOR; done += VECTOR) {
        size_t stop = first_set(load(in + done) != 0);
        if (stop < VECTOR)
            return done + stop;
    }
    return done;
}

/* The length of the colour sequence that starts at this ESC, or 0. */
static inline size_t skip_colour(const uint8_t *in, size_t count)
{
    if (count < 3 || in[1] != '[')
        return 0;
    size_t at = 2;
    while (at < count - 1 && in[at] >= '0' && in[at] <= ';')
        at++;
    return in[at] == 'm' ? at + 1 : 0;
}
