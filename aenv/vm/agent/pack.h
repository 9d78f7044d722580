/* Encodes replies, as length-prefixed msgpack arrays, into a growing buffer. No I/O.
 *
 * Running out of memory is sticky: later writes do nothing, and the sender checks `failed`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LENGTH_PREFIX = 4 };

struct buffer {
    uint8_t *data;
    size_t size, capacity;
    size_t frame_start;
    bool failed;
};

/* Makes room for `extra` more bytes after `size`. */
bool buffer_reserve(struct buffer *buffer, size_t extra);
void buffer_free(struct buffer *buffer);
void buffer_swap(struct buffer *one, struct buffer *other);

/* A reply is any number of items and then one status. */
void begin_item(struct buffer *buffer, size_t field_count);
void end_item(struct buffer *buffer);
void put_status(struct buffer *buffer, int error, const char *step);

void put_nil(struct buffer *buffer);
void put_integer(struct buffer *buffer, int64_t value);
void put_bytes(struct buffer *buffer, const void *data, size_t size);
void put_string(struct buffer *buffer, const char *string);
void put_array(struct buffer *buffer, size_t count);
