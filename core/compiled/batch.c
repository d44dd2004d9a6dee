#include "batch.h"

#include <stdlib.h>
#include <string.h>

/* A binary search without branches, since the rows are random and no branch could be predicted. */
static uint32_t span_of(const Span *spans, size_t count, uint64_t row) {
    size_t first = 0;
    for (; count > 1; count -= count / 2) first += (count / 2) & -(size_t)(row >= spans[first + count / 2 - 1].stop);
    return first;
}

static uint64_t wrapped(int64_t row, uint64_t total) { return (uint64_t)row + (row < 0 ? total : 0); }

bool batch_split(Batch *batch, const Span *spans, size_t span_count, const int64_t *rows, uint32_t count) {
    size_t holders = 0;
    for (size_t i = 0; i < span_count; i++) {
        if (spans[i].holder > UINT32_MAX) return false;
        if (spans[i].holder >= holders) holders = spans[i].holder + 1;
    }
    size_t bytes_a_row = sizeof(uint64_t) + 2 * sizeof(uint32_t);
    Share *shares = holders ? malloc(holders * sizeof *shares + count * bytes_a_row) : NULL;
    if (!shares) return false;
    memset(shares, 0, holders * sizeof *shares);
    uint64_t *numbers = (uint64_t *)(shares + holders), total = spans[span_count - 1].stop;
    uint32_t *positions = (uint32_t *)(numbers + count), *found = positions + count;

    for (uint32_t i = 0; i < count; i++) {
        uint64_t row = wrapped(rows[i], total);
        if (row >= total) {
            free(shares);
            return false;
        }
        found[i] = span_of(spans, span_count, row);
        shares[spans[found[i]].holder].count++;
    }
    for (size_t holder = 0, first = 0; holder < holders; holder++) {
        size_t its_count = shares[holder].count;
        shares[holder] = (Share){holder, 0, numbers + first, positions + first, -1, NULL};
        first += its_count;
    }
    for (uint32_t i = 0; i < count; i++) {
        const Span *span = &spans[found[i]];
        uint64_t row = wrapped(rows[i], total);
        if (row < span->start || row >= span->stop) { /* Another thread has changed it meanwhile. */
            free(shares);
            return false;
        }
        Share *share = &shares[span->holder];
        share->numbers[share->count] = row - span->shift;
        share->positions[share->count++] = i;
    }
    *batch = (Batch){.shares = shares};
    for (size_t holder = 0; holder < holders; holder++)
        if (shares[holder].count) shares[batch->share_count++] = shares[holder];
    return true;
}
