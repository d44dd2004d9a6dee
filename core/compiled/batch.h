/* Shares out a batch of row numbers among the holders, as `Layout` does in gpumuster_core/rows/layout.py. */
#pragma once

#include "segment.h"

/* The tensor's rows from `start` to `stop`. Among the holder's own, their numbers are `shift` less. */
typedef struct {
    uint64_t start, stop, shift, holder;
} Span;

/* One holder's part of a batch: the `positions` in it, in order, which are these `numbers` of the holder's rows. */
typedef struct {
    size_t holder, count;
    uint64_t *numbers;
    uint32_t *positions;
    int socket;       /* The caller sets one of these two. */
    Segment *segment; /* Its rows are read from shared memory. */
} Share;

typedef struct {
    Share *shares; /* None is empty. The caller frees this, which also has the shares' arrays. */
    size_t share_count;
} Batch;

/* Negative rows count from the end. False if one is out of range or has moved to another span, or memory is short. */
bool batch_split(Batch *batch, const Span *spans, size_t span_count, const int64_t *rows, uint32_t count);
