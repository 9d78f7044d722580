#include "pack.h"

#include <stdlib.h>
#include <string.h>

enum { FRAME_STATUS, FRAME_ITEM };
enum { FIRST_CAPACITY = 1024 };

bool buffer_reserve(struct buffer *buffer, size_t extra)
{
    if (buffer->failed)
        return false;
    if (extra <= buffer->capacity - buffer->size)
        return true;
    size_t capacity = FIRST_CAPACITY;
    while (capacity < buffer->size + extra)
        capacity *= 2;
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void buffer_swap(struct buffer *one, struct buffer *other)
{
    struct buffer held = *one;
    *one = *other;
    *other = held;
}

static void store_big_endian(uint8_t *place, uint64_t value, size_t width)
{
    for (; width--; value >>= 8)
        place[width] = value;
}

static void put_big_endian(struct buffer *buffer, uint64_t value, size_t width)
{
    if (!buffer_reserve(buffer, width))
        return;
    store_big_endian(buffer->data + buffer->size, value, width);
    buffer->size += width;
}

static void put_typed(struct buffer *buffer, uint8_t type, uint64_t value, size_t width)
{
    put_big_endian(buffer, type, 1);
    put_big_endian(buffer, value, width);
}

void put_nil(struct buffer *buffer)
{
    put_big_endian(buffer, 0xc0, 1);
}

void put_integer(struct buffer *buffer, int64_t value)
{
    if (value >= 0 && value <= 0x7f)
        put_big_endian(buffer, value, 1);
    else
        put_typed(buffer, 0xd3, value, 8);
}

void put_bytes(struct buffer *buffer, const void *data, size_t size)
{
    put_typed(buffer, 0xc6, size, 4);
    if (size == 0 || !buffer_reserve(buffer, size))
        return;
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

/* Puts a string as bytes, since nothing in a guest is sure to be UTF-8. */
void put_string(struct buffer *buffer, const char *string)
{
    put_bytes(buffer, string, strlen(string));
}

void put_array(struct buffer *buffer, size_t count)
{
    put_typed(buffer, 0xdc, count, 2);
}

static void begin_frame(struct buffer *buffer, int kind, size_t field_count)
{
    buffer->frame_start = buffer->size;
    put_big_endian(buffer, 0, LENGTH_PREFIX);
    put_array(buffer, 1 + field_count);
    put_integer(buffer, kind);
}

void begin_item(struct buffer *buffer, size_t field_count)
{
    begin_frame(buffer, FRAME_ITEM, field_count);
}

void end_item(struct buffer *buffer)
{
    size_t length = buffer->size - buffer->frame_start - LENGTH_PREFIX;
    if (!buffer->failed)
        store_big_endian(buffer->data + buffer->frame_start, length, LENGTH_PREFIX);
}

void put_status(struct buffer *buffer, int error, const char *step)
{
    begin_frame(buffer, FRAME_STATUS, 2);
    put_integer(buffer, error);
    put_string(buffer, step);
    end_item(buffer);
}
