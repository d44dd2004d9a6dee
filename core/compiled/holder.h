/* The node server's answers to gathers, writes and updates, on one connection that never blocks.
 *
 * Only a valid request is answered here. Any other, and every other kind of frame, goes to Python with nothing
 * changed, which answers it or says what is wrong. */
#pragma once

#include "segment.h"

/* The segments of one group. A connection sees no others. */
typedef struct {
    pthread_rwlock_t lock;
    void *tree;
    _Atomic uint64_t rows_served, bytes_served;
} Segments;

void segments_init(Segments *segments);
bool segments_add(Segments *segments, Segment *segment);
/* When this returns, no connection is using the segment. */
void segments_remove(Segments *segments, Segment *segment);
/* Apply the body of an UPDATE, while holding `lock` for reading. False, with nothing changed, if it does not fit. */
bool segments_update(Segments *segments, uint64_t table, const void *body, size_t size);

typedef struct {
    char *bytes;
    size_t size, filled;
} Buffer;

/* The buffers that one thread's connections take turns with, so that an idle connection has none. */
typedef struct {
    char *bytes[8];
    size_t count;
} Spares;

/* A connection that HAS_WORK is advanced again as soon as its socket has room for a reply. */
typedef enum { AWAITS_INPUT, HAS_WORK, NEEDS_PYTHON, HAS_ENDED } State;

typedef struct Connection {
    int socket;
    Segments *segments;
    State state;
    Buffer in, out; /* `in` begins with the request. `out` has memory while that is being answered. */
    size_t sent, rows_left;
    struct Connection *next;
} Connection;

/* Do what can be done at once, but no more than one chunk, so that the thread's other connections get their turns. */
State connection_advance(Connection *connection, Spares *spares);
