/* The end of an output event. Both numbers have a fixed width, so the data can be read straight
 * into place before its offset and length are known. */
#include <endian.h>
#include <string.h>

#include "output.h"

static const char OFFSET_KEY[] = "\xa6" "offset" "\xcf"; /* then a uint 64 */
static const char DATA_KEY[] = "\xa4" "data" "\xc6";     /* then the length of a bin 32 */

_Static_assert(sizeof OFFSET_KEY - 1 + 8 + sizeof DATA_KEY - 1 + 4 == OUTPUT_FRAME_OVERHEAD,
               "the overhead is the two keys and their numbers");

size_t output_frame(struct output *output, uint64_t *offset, uint8_t *into, size_t room)
{
    size_t count = output_read(output, offset, into + OUTPUT_FRAME_OVERHEAD,
                               room < UINT32_MAX ? room : UINT32_MAX);
    uint64_t wire_offset = htobe64(*offset);
    uint32_t wire_count = htobe32(count);
    into = mempcpy(into, OFFSET_KEY, sizeof OFFSET_KEY - 1);
    into = mempcpy(into, &wire_offset, sizeof wire_offset);
    into = mempcpy(into, DATA_KEY, sizeof DATA_KEY - 1);
    memcpy(into, &wire_count, sizeof wire_count);
    return count;
}
