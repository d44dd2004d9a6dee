/* Reads and writes the rows of a segment. gpumuster_core/rows/segment.py describes its header and the versions. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "update.h"

enum { PARTS = 1024 };

typedef struct {
    _Atomic uint64_t generation, version;
    _Alignas(64) _Atomic uint32_t part_versions[PARTS];
} Header;

/* No size is ever taken from the header, which any rank of the group can write to. */
typedef struct {
    uint64_t generation; /* It comes first, because a tree of segments is searched by it. */
    Header *header;
    char *rows;
    size_t row_count, row_bytes, value_bytes;
    Addition addition;
    pthread_mutex_t writing;
} Segment;

/* Copy rows to these positions in `out`, or with NULL one after another. Returns how many have been copied: it stops
 * at a row that is out of range, or that a write or a drop keeps it from reading whole. It never blocks. */
size_t segment_try_take(const Segment *segment, const uint64_t *numbers, size_t count, char *out,
                        const uint32_t *positions);

/* For the owner, who can wait for a write to end. False if a row is out of range, or the segment has been dropped. */
bool segment_take(Segment *segment, const uint64_t *numbers, size_t count, char *out);

/* The size of what one number stands for in a WRITE, ADD or PATCH. */
size_t segment_cell_bytes(const Segment *segment, uint32_t kind);

/* Apply one of those. False, with nothing changed, if it does not fit the segment or that has been dropped. */
bool segment_change(Segment *segment, uint32_t kind, const uint64_t *numbers, size_t count, const char *cells);

/* Apply the body of an UPDATE to its `targets`, none of which may be dropped meanwhile. False as above. */
bool segment_update(Segment *const *targets, const Update *update, size_t size);

bool are_below(const uint64_t *numbers, size_t count, uint64_t limit);
