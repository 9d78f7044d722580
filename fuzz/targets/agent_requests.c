/* The agent's decoder. An input is a list of what to take, a NUL, and the bytes to take it from. */
#include "spawn.h"

#include <assert.h>

/* On a copy of the exact size, so that the sanitizer sees any step past either end. */
static struct reader reader_of(const void *data, size_t size)
{
    uint8_t *copy = malloc(size);
    assert(copy);
    return (struct reader){.next = memcpy(copy, data, size), .left = size};
}

static int64_t integer_of(const void *encoded, size_t size)
{
    struct reader reader = reader_of(encoded, size);
    uint8_t *copy = reader.next;
    int64_t value = take_integer(&reader);
    free(copy);
    return took_all(&reader) ? value : 404;
}

#define INTEGER_OF(literal) integer_of(literal, sizeof literal - 1)

static void check_known_integers(void)
{
    assert(INTEGER_OF("\x7f") == 127);
    assert(INTEGER_OF("\xe0") == -32);
    assert(INTEGER_OF("\xcc\xff") == 255);
    assert(INTEGER_OF("\xd1\xff\x00") == -256);
    assert(INTEGER_OF("\xce\xff\xff\xff\xfe") == 4294967294);
    assert(INTEGER_OF("\xd3\x80\0\0\0\0\0\0\0") == INT64_MIN);
    assert(INTEGER_OF("\xcf\x80\0\0\0\0\0\0\0") == 404);
    assert(INTEGER_OF("\xcd\x01") == 404);
    assert(INTEGER_OF("\xc0") == 404);
}

static bool is_known_request(const uint8_t *data, size_t size)
{
    struct reader reader = reader_of(data, size);
    uint8_t *copy = reader.next;
    bool same = take_array(&reader) == 4;
    same &= strcmp(take_string(&reader), "spawn") == 0;
    char **strings = take_strings(&reader);
    for (char **string = strings; *string; string++)
        same &= strlen(*string) == 3;
    same &= take_integer(&reader) == -70000;
    struct bytes bytes = take_bytes(&reader);
    same &= bytes.size == 3 && memcmp(bytes.data, "a\0b", 3) == 0;
    free(strings);
    free(copy);
    return same && took_all(&reader);
}

/* Whole, cut short at every byte, and damaged in many ways. */
static void check_known_request(void)
{
    enum { ROUNDS = 200000 };
    struct buffer request = {0};
    put_array(&request, 4);
    put_string(&request, "spawn");
    put_array(&request, 2);
    put_string(&request, "one");
    put_string(&request, "two");
    put_integer(&request, -70000);
    put_bytes(&request, "a\0b", 3);
    assert(is_known_request(request.data, request.size));
    for (size_t size = 0; size < request.size; size++)
        assert(!is_known_request(request.data, size));

    for (int round = 0; round < ROUNDS; round++) {
        uint8_t damaged[request.size];
        memcpy(damaged, request.data, sizeof damaged);
        for (int hits = 1 + rand() % 3; hits; hits--)
            damaged[rand() % sizeof damaged] = rand();
        is_known_request(damaged, sizeof damaged - rand() % 3);
    }
    buffer_free(&request);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    check_known_integers();
    check_known_request();
    return 0;
}

static void put_strings(struct buffer *out, char **strings)
{
    while (*strings)
        put_string(out, *strings++);
}

/* Encodes what it takes, so that every byte which the decoder hands out is read. */
static void take(char what, struct reader *reader, struct buffer *out)
{
    if (what == 'i') {
        size_t start = out->size;
        int64_t value = take_integer(reader);
        put_integer(out, value);
        assert(integer_of(out->data + start, out->size - start) == value);
    } else if (what == '?') {
        put_integer(out, take_boolean(reader));
    } else if (what == 'b') {
        struct bytes bytes = take_bytes(reader);
        put_bytes(out, bytes.data, bytes.size);
    } else if (what == 's') {
        put_string(out, take_string(reader));
    } else if (what == 'a') {
        size_t count = take_array(reader);
        assert(count <= reader->left);
    } else if (what == 'l') {
        char **strings = take_strings(reader);
        put_strings(out, strings);
        free(strings);
    } else if (what == 'p') {
        struct plan plan;
        take_plan(reader, &plan);
        put_strings(out, plan.programs);
        put_strings(out, plan.argv);
        put_strings(out, plan.environment);
        put_strings(out, plan.directories);
        put_bytes(out, plan.groups, plan.group_count * sizeof *plan.groups);
        assert(reader->failed || (plan.argv[0] && plan.input <= INPUT_TERMINAL));
        free_plan(&plan);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *divider = memchr(data, '\0', size);
    if (!divider)
        return 0;
    size_t length = data + size - divider - 1;
    struct reader reader = reader_of(divider + 1, length);
    uint8_t *copy = reader.next;
    struct buffer out = {0};
    for (const uint8_t *what = data; what < divider; what++) {
        struct reader before = reader;
        take(*what, &reader, &out);
        assert(reader.next >= before.next && reader.next + reader.left <= copy + length);
        assert(reader.failed || !before.failed);
    }
    buffer_free(&out);
    free(copy);
    return 0;
}
