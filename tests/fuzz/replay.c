/* Stands in for libFuzzer, which only clang has: gives a C target each file that is named. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int main(int argc, char **argv) {
    static uint8_t data[1 << 16];
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        assert(file);
        size_t size = fread(data, 1, sizeof data, file);
        assert(feof(file) && fclose(file) == 0);
        LLVMFuzzerTestOneInput(data, size);
    }
    printf("replayed %d\n", argc - 1);
}
