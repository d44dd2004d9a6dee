/* The client's side of gathers and writes, on connections that Python has opened. */
#pragma once

#include <sys/types.h>

#include "batch.h"

typedef struct Exchange {
    uint64_t generation;
    size_t row_bytes;
    int64_t patience; /* For how many nanoseconds a holder may be silent. */
    bool (*is_interrupted)(struct Exchange *); /* Asked after a signal, and otherwise ten times a second. */
    int64_t next_check;

    char *chunk; /* The caller frees it. */

    /* After a failure: who has caused it, and an errno. That is EAGAIN for silence, EINTR for an interrupt, and EPROTO
     * for a reply that is not the expected one, of which `chunk` then has the first `reply_bytes`. */
    size_t holder, reply_bytes;
    int error;
} Exchange;

/* Afterwards the shares hold only those rows that could not be read from shared memory. */
bool client_gather(Exchange *exchange, Batch *batch, char *out);

/* A WRITE or an ADD. The rows of `values` lie `stride` bytes apart, which is 0 if one row is given for all. */
bool client_write(Exchange *exchange, const Batch *batch, uint32_t kind, const char *values, size_t stride);

/* Like recv, but only while it pays to spin. After that it fails with EAGAIN. */
ssize_t receive_spinning(int socket, char *into, size_t size);
