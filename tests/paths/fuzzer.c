/* Feeds any bytes to both ends of the compiled row protocol, through a pair of sockets. `make fuzz` builds it with
 * libFuzzer and the sanitizers, and with tiny chunks. Every buffer is an allocation of exactly its size. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client.h"
#include "frames.h"
#include "holder.h"

enum { ROW_COUNT = 5 };

static const struct {
    size_t row_bytes, value_bytes;
    const char *dtype;
} SHAPES[] = {{12, 4, "float32"}, {2, 2, "float16"}, {260, 2, "bfloat16"}, {3, 1, "bool"},
              {32, 16, "complex128"}, {8, 8, "int64"}, {1, 1, "float8_e5m2"},
              /* An UPDATE needs tables of one width. */
              {12, 4, "float32"}, {12, 4, "float32"}, {12, 4, "float32"}, {6, 2, "bfloat16"}, {24, 8, "float64"}};

enum { SHAPE_COUNT = sizeof SHAPES / sizeof *SHAPES };

static Segment new_segment(size_t shape) {
    size_t row_bytes = SHAPES[shape].row_bytes;
    Header *header = memset(aligned_alloc(_Alignof(Header), sizeof(Header)), 0, sizeof(Header));
    header->generation = shape;
    return (Segment){shape,     header, calloc(ROW_COUNT, row_bytes), ROW_COUNT, row_bytes, SHAPES[shape].value_bytes,
                     addition_of(SHAPES[shape].dtype), PTHREAD_MUTEX_INITIALIZER};
}

static void free_segment(Segment *segment) {
    free(segment->header);
    free(segment->rows);
}

/* The bytes arrive in pieces. Afterwards no write may be left under way. */
static void feed_holder(int ours, int theirs, size_t piece, const uint8_t *data, size_t size) {
    Segments segments;
    Segment held[SHAPE_COUNT];
    segments_init(&segments);
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        held[i] = new_segment(i);
        segments_add(&segments, &held[i]);
    }
    Connection connection = {.socket = theirs, .segments = &segments};
    Spares spares = {0};
    static char replies[1 << 16];
    for (State state = AWAITS_INPUT; state == AWAITS_INPUT || state == HAS_WORK;) {
        if (state == AWAITS_INPUT) {
            ssize_t sent = size ? send(ours, data, lesser(piece, size), MSG_DONTWAIT) : shutdown(ours, SHUT_WR);
            if (sent > 0) data += sent, size -= sent;
        }
        state = connection_advance(&connection, &spares);
        recv(ours, replies, sizeof replies, MSG_DONTWAIT);
    }
    free(connection.in.bytes);
    while (spares.count) free(spares.bytes[--spares.count]);
    for (size_t i = 0; i < SHAPE_COUNT; i++) {
        assert(held[i].header->version % 2 == 0);
        for (size_t row = 0; row < ROW_COUNT; row++) assert(held[i].header->part_versions[row] % 2 == 0);
        segments_remove(&segments, &held[i]);
        free_segment(&held[i]);
    }
}

static bool is_never_interrupted(Exchange *exchange) { return !exchange; }

/* The input gives the rows, then one version in the header of the client's own segment, and then the reply. */
static void feed_client(int ours, int theirs, size_t count, uint32_t kind, const uint8_t *data, size_t size) {
    if (size < count * sizeof(int64_t) + 1) return;
    static const Span spans[] = {{0, 2, 0, 0}, {2, 7, 2, 1}, {7, 10, 5, 0}};
    int64_t *rows = memcpy(malloc(count * sizeof *rows), data, count * sizeof *rows);
    data += count * sizeof *rows, size -= count * sizeof *rows;
    Segment home = new_segment(0);
    home.header->part_versions[*data % 8] = *data >> 3;
    send(ours, data + 1, size - 1, MSG_DONTWAIT);
    shutdown(ours, SHUT_WR);
    char *values = calloc(count, home.row_bytes);
    Exchange exchange = {.row_bytes = home.row_bytes, .patience = 1, .is_interrupted = is_never_interrupted};
    Batch batch;
    if (batch_split(&batch, spans, sizeof spans / sizeof *spans, rows, count)) {
        for (Share *share = batch.shares; share < batch.shares + batch.share_count; share++) {
            assert(are_below(share->numbers, share->count, ROW_COUNT));
            share->socket = theirs;
            share->segment = kind == GATHER && !share->holder ? &home : NULL;
        }
        bool is_done = kind == GATHER ? client_gather(&exchange, &batch, values)
                                      : client_write(&exchange, &batch, kind, values, home.row_bytes);
        assert(is_done == !exchange.error);
        free(batch.shares);
    }
    free(exchange.chunk);
    free(values);
    free(rows);
    free_segment(&home);
}

/* The first byte chooses the end, and the second how its bytes are divided. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int pair[2];
    if (size < 2 || socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return 0;
    if (data[0] % 4 < 2) {
        feed_holder(pair[0], pair[1], data[1] ? data[1] : size, data + 2, size - 2);
    } else {
        feed_client(pair[0], pair[1], data[1] % 32 + 1, data[0] % 4 == 2 ? GATHER : WRITE, data + 2, size - 2);
    }
    close(pair[0]);
    close(pair[1]);
    return 0;
}
