/* Stands in for libFuzzer: gives each file on the command line to the target, once. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>

enum { MAX_INPUT_SIZE = 1 << 20 };

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int main(int argc, char **argv)
{
    static uint8_t data[MAX_INPUT_SIZE];
    LLVMFuzzerInitialize(&argc, &argv);
    for (int i = 1; i < argc; i++) {
        fprintf(stderr, "%s\n", argv[i]);
        FILE *file = fopen(argv[i], "rb");
        assert(file);
        size_t size = fread(data, 1, sizeof data, file);
        assert(feof(file));
        fclose(file);
        LLVMFuzzerTestOneInput(data, size);
    }
}
