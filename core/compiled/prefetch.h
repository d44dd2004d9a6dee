/* Scattered rows miss the cache, so a loop over them asks for each a few turns before it needs it. */
#pragma once

#include <stddef.h>

#define ROWS_AHEAD 8

/* GCC drops the calls of a function that does nothing but prefetch, unless it has been inlined. */
#define PREFETCHING static inline __attribute__((always_inline))

/* Beyond the first KiB, the processor fetches ahead by itself. */
PREFETCHING void prefetch_row(const char *row, size_t row_bytes) {
    for (size_t at = 0; at < row_bytes && at < 1024; at += 64) __builtin_prefetch(row + at);
}
