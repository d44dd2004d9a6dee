/* Adds rows of each dtype, with the results of `add_at` in gpumuster_core/rows/addition.py. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Signed integers add as unsigned ones do, and a complex number as two floats. */
typedef enum { NO_ADDITION, BOOL, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64, FLOAT16, BFLOAT16 } Addition;

Addition addition_of(const char *dtype);

void add_row(Addition addition, char *target, const char *term, size_t row_bytes);

/* The 16-bit floats are summed in float32 and rounded once, so all terms of one row are added together. */
static inline bool is_rounded_once(Addition addition) { return addition == FLOAT16 || addition == BFLOAT16; }

typedef struct {
    size_t next; /* The next position in the batch that has the same row, or 0. */
    bool has_earlier;
} Repeat;

/* One for each row number, in memory that the caller frees. NULL if there is none to be had. */
Repeat *find_repeats(const uint64_t *numbers, size_t count);

/* Add the row at position `first` in `terms`, and all of its repeats. */
void add_repeats(Addition addition, char *target, const char *terms, size_t row_bytes, const Repeat *repeats,
                 size_t first);
