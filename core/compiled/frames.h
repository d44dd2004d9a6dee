/* The frames that the core reads and writes. gpumuster_core/wire/frames.py and rows/protocol.py define them. */
#pragma once

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Frames are little-endian, and are read in place.");

typedef struct {
    uint32_t kind, buffers;
    uint64_t key, size;
} Head;

enum { PICKLE = 2, GATHER = 4, ROWS = 5, WRITE = 6, ADD = 7, PATCH = 13, UPDATE = 19 };

#define FRAME_BYTES (16ull << 30)

/* The sizes in which rows are gathered and written. The fuzzer sets small ones, so that short inputs span several. */
#ifndef CHUNK_BYTES
#define CHUNK_BYTES (256u << 10)
#endif
#define WRITE_BYTES (2 * CHUNK_BYTES)

static inline uint64_t lesser(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* How many rows make a chunk. A row that is larger is a chunk of its own. */
static inline uint64_t rows_in(uint64_t chunk_bytes, uint64_t row_bytes) {
    return row_bytes < chunk_bytes ? chunk_bytes / row_bytes : 1;
}
