#include "extension/heap.h"

#include <malloc.h>

void heap_trim(void) {
#ifdef __GLIBC__ /* musl's malloc does this unasked. */
    malloc_trim(0);
#endif
}
