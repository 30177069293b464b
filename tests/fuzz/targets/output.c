/* An input is `struct sizes`, then a stream. Two outputs are given the stream: one in pieces of a
 * chosen size, which take the vector paths, and one bytewise, which cannot. */
#include <assert.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <wchar.h>

#include "extension/output.h"

struct sizes {
    uint8_t ring, spill, keep, line, escape, tokens, piece;
};

enum { NOTICE_BYTES = 256 };

static size_t small_or_ample(uint8_t size) { return size == 0xFF ? 4096 : size; }

static struct output *make(struct sizes sizes) {
    struct output *output = output_new(true, 2 + small_or_ample(sizes.ring),
                                       small_or_ample(sizes.spill), small_or_ample(sizes.keep),
                                       small_or_ample(sizes.line), small_or_ample(sizes.escape));
    int file = memfd_create("spill", 0);
    assert(output && file >= 0);
    output_set_spill(output, file, "/spill");
    return output;
}

/* From a copy of the exact size, so that a read past its end is seen. */
static void feed(struct output *output, const uint8_t *data, size_t count) {
    uint8_t *copy = malloc(count);
    assert(copy && output_feed(output, memcpy(copy, data, count), count) == OUTPUT_OK);
    free(copy);
}

/* UTF-8, with no control but a tab or a line's end. */
static void check_clean(struct output_excerpt excerpt, bool whole) {
    mbstate_t state = {0};
    for (size_t at = 0, length; at < excerpt.length; at += length) {
        wchar_t c;
        length = mbrtowc(&c, excerpt.text + at, excerpt.length - at, &state);
        assert(length >= 1 && length <= 4 && c <= 0x10FFFF && (c < 0x7F || c >= 0xA0));
        if (c == '\r')
            assert(!whole || (at + 1 < excerpt.length && excerpt.text[at + 1] == '\n'));
        else
            assert(c >= ' ' || c == '\n' || c == '\t');
    }
}

static void check_same(struct output_excerpt a, struct output_excerpt b) {
    assert(a.length == b.length && !memcmp(a.text, b.text, a.length));
}

static void check_take(struct output *pieces, struct output *bytewise, struct sizes sizes) {
    struct output_excerpt a, b;
    output_peek(pieces, sizes.piece, &a);
    output_peek(bytewise, sizes.piece, &b);
    check_same(a, b);
    check_clean(a, false);

    size_t tokens = small_or_ample(sizes.tokens);
    assert(output_take(pieces, tokens, &a) == OUTPUT_OK);
    assert(output_take(bytewise, tokens, &b) == OUTPUT_OK);
    check_same(a, b);
    assert(a.tokens == b.tokens && a.omitted_bytes == b.omitted_bytes);
    check_clean(a, !a.omitted_bytes);
    assert(a.length <= 4 * tokens + (a.omitted_bytes ? NOTICE_BYTES : 0));
    if (a.omitted_bytes)
        assert(!memcmp(a.text, "Warning: truncated output", 25));
    else
        assert(a.tokens == (a.length + 3) / 4);
}

/* Raw bytes come back exactly, and only those between the spill file and the ring are lost. */
static void check_raw(struct output *output, struct sizes sizes, const uint8_t *data, size_t size) {
    size_t room = 1 + sizes.piece, served = 0;
    uint8_t *frame = malloc(OUTPUT_FRAME_OVERHEAD + room);
    assert(frame && output_size(output) == size);
    for (uint64_t offset = 0, count; offset < size; offset += count, served += count) {
        count = output_frame(output, &offset, frame, room);
        assert(count && offset + count <= size);
        assert(!memcmp(frame + OUTPUT_FRAME_OVERHEAD, data + offset, count));
    }
    size_t kept = 2 + small_or_ample(sizes.ring) + small_or_ample(sizes.spill);
    assert(served == (size < kept ? size : kept));
    free(frame);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool ready;
    assert(ready || (ready = setlocale(LC_CTYPE, "C.UTF-8")));
    struct sizes sizes;
    if (size < sizeof sizes)
        return 0;
    memcpy(&sizes, data, sizeof sizes);
    data += sizeof sizes;
    size -= sizeof sizes;

    struct output *pieces = make(sizes), *bytewise = make(sizes);
    for (size_t at = 0, count; at < size; at += count) {
        count = 1 + small_or_ample(sizes.piece);
        count = count < size - at ? count : size - at;
        feed(pieces, data + at, count);
        for (size_t i = 0; i < count; i++)
            assert(output_feed(bytewise, data + at + i, 1) == OUTPUT_OK);
        if (data[at] == '!')
            check_take(pieces, bytewise, sizes);
    }
    assert(output_finish(pieces) == OUTPUT_OK && output_finish(bytewise) == OUTPUT_OK);
    check_take(pieces, bytewise, sizes);
    check_raw(pieces, sizes, data, size);
    output_free(pieces);
    output_free(bytewise);
    return 0;
}
