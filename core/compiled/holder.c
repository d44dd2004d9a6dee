#define _GNU_SOURCE
#include "holder.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "frames.h"

/* It holds a chunk of a write with its row numbers. Pages that are never touched take no memory. */
#define USUAL_BYTES (2 * WRITE_BYTES + sizeof(Head))
/* Until the head is known no more than this is read, since a frame for Python is copied once more. */
#define FIRST_READ_BYTES (CHUNK_BYTES / 2)

static int compare_generations(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

void segments_init(Segments *segments) {
#ifdef __GLIBC__ /* By default its readers can keep a writer out for ever. */
    *segments = (Segments){.lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
#else
    *segments = (Segments){.lock = PTHREAD_RWLOCK_INITIALIZER};
#endif
}

bool segments_add(Segments *segments, Segment *segment) {
    pthread_rwlock_wrlock(&segments->lock);
    bool added = tsearch(segment, &segments->tree, compare_generations);
    pthread_rwlock_unlock(&segments->lock);
    return added;
}

void segments_remove(Segments *segments, Segment *segment) {
    pthread_rwlock_wrlock(&segments->lock);
    tdelete(segment, &segments->tree, compare_generations);
    pthread_rwlock_unlock(&segments->lock);
}

bool segments_update(Segments *segments, uint64_t table, const void *body, size_t size) {
    const Update *update = body;
    Segment *targets[TARGETS];
    if (size < sizeof *update) return false;
    for (int i = TABLE; i < TARGETS; i++) {
        uint64_t generation = i == TABLE ? table : update->generations[i - 1];
        bool is_wanted = i == TABLE || generation;
        Segment **found = is_wanted ? tfind(&generation, &segments->tree, compare_generations) : NULL;
        if (is_wanted && !found) return false;
        targets[i] = found ? *found : NULL;
    }
    return segment_update(targets, update, size);
}

static void release(Buffer *buffer, Spares *spares) {
    if (buffer->size == USUAL_BYTES && spares->count < sizeof spares->bytes / sizeof *spares->bytes) {
        spares->bytes[spares->count++] = buffer->bytes;
    } else {
        free(buffer->bytes);
    }
    *buffer = (Buffer){0};
}

static bool make_room(Buffer *buffer, size_t size, Spares *spares) {
    if (size <= buffer->size) return true;
    Buffer larger = {.size = size < USUAL_BYTES ? USUAL_BYTES : size, .filled = buffer->filled};
    larger.bytes = larger.size == USUAL_BYTES && spares->count ? spares->bytes[--spares->count] : malloc(larger.size);
    if (!larger.bytes) return false;
    if (buffer->filled) memcpy(larger.bytes, buffer->bytes, buffer->filled);
    release(buffer, spares);
    *buffer = larger;
    return true;
}

static const Head *head_of(const Connection *connection) {
    return connection->in.filled < sizeof(Head) ? NULL : (const Head *)connection->in.bytes;
}

static bool is_about_rows(const Head *head) {
    uint32_t kind = head->kind;
    bool is_known = kind == GATHER || kind == WRITE || kind == ADD || kind == PATCH || kind == UPDATE;
    return is_known && !head->buffers && head->size <= FRAME_BYTES;
}

/* HAS_WORK once the whole request is there. So a writer that dies leaves no row half-written. */
static State receive_request(Connection *connection, Spares *spares) {
    Buffer *in = &connection->in;
    for (;;) {
        const Head *head = head_of(connection);
        if (head && !is_about_rows(head)) return NEEDS_PYTHON;
        size_t wanted = head ? sizeof(Head) + head->size : FIRST_READ_BYTES;
        if (head && in->filled >= wanted) return HAS_WORK;
        if (!make_room(in, wanted, spares)) return NEEDS_PYTHON;
        size_t most = lesser(wanted - in->filled, USUAL_BYTES);
        ssize_t got = recv(connection->socket, in->bytes + in->filled, most, MSG_DONTWAIT);
        if (got <= 0) return got && errno == EAGAIN ? AWAITS_INPUT : HAS_ENDED;
        in->filled += got;
        if (in->filled > USUAL_BYTES && in->filled < wanted) return AWAITS_INPUT; /* It is the others' turn. */
    }
}

/* Put the next chunk into `out`, behind the reply's head if it is the first. */
static bool gather_chunk(Connection *connection, Segment *segment, bool is_first, Spares *spares) {
    const Head *request = head_of(connection);
    const uint64_t *numbers = (const uint64_t *)(request + 1);
    size_t count = request->size / sizeof *numbers, row_bytes = segment->row_bytes;
    size_t step = rows_in(CHUNK_BYTES, row_bytes), start = is_first ? sizeof(Head) : 0;
    if (is_first && (request->size % sizeof *numbers || !are_below(numbers, count, segment->row_count))) return false;
    if (!make_room(&connection->out, sizeof(Head) + step * row_bytes, spares)) return false;
    if (is_first) {
        *(Head *)connection->out.bytes = (Head){.kind = ROWS, .key = request->key, .size = count * row_bytes};
        connection->rows_left = count;
    }
    size_t some = lesser(step, connection->rows_left);
    if (!segment_take(segment, numbers + (count - connection->rows_left), some, connection->out.bytes + start))
        return false;
    connection->rows_left -= some;
    connection->out.filled = start + some * row_bytes;
    connection->segments->rows_served += some;
    connection->segments->bytes_served += some * row_bytes;
    return true;
}

static bool apply_write(Connection *connection, Segment *segment, Spares *spares) {
    const Head *request = head_of(connection);
    const uint64_t *numbers = (const uint64_t *)(request + 1);
    size_t each = sizeof *numbers + segment_cell_bytes(segment, request->kind), count = request->size / each;
    if (!make_room(&connection->out, sizeof(Head), spares)) return false;
    *(Head *)connection->out.bytes = (Head){.kind = ROWS};
    connection->out.filled = sizeof(Head);
    if (request->kind == UPDATE) return segments_update(connection->segments, request->key, request + 1, request->size);
    if (!count || request->size % each) return false;
    return segment_change(segment, request->kind, numbers, count, (const char *)(numbers + count));
}

/* The segment is looked up for each chunk, so a slow reader does not hold up its drop. */
static bool prepare_reply(Connection *connection, bool is_first, Spares *spares) {
    const Head *request = head_of(connection);
    Segments *segments = connection->segments;
    connection->out.filled = connection->sent = 0;
    pthread_rwlock_rdlock(&segments->lock);
    Segment **found = tfind(&request->key, &segments->tree, compare_generations);
    bool is_ready = found && (request->kind == GATHER ? gather_chunk(connection, *found, is_first, spares)
                                                      : apply_write(connection, *found, spares));
    pthread_rwlock_unlock(&segments->lock);
    return is_ready;
}

static State advance(Connection *connection, Spares *spares) {
    Buffer *in = &connection->in, *out = &connection->out;
    if (!out->bytes) {
        State state = receive_request(connection, spares);
        if (state != HAS_WORK) return state;
        if (!prepare_reply(connection, true, spares)) return NEEDS_PYTHON;
    } else if (connection->sent == out->filled && !prepare_reply(connection, false, spares)) {
        return HAS_ENDED; /* An error sent now would be read as rows. The client asks again, and then hears why. */
    }
    size_t left = out->filled - connection->sent;
    ssize_t sent = send(connection->socket, out->bytes + connection->sent, left, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? HAS_WORK : HAS_ENDED;
    connection->sent += sent;
    if (connection->sent < out->filled || connection->rows_left) return HAS_WORK;

    size_t answered = sizeof(Head) + head_of(connection)->size;
    in->filled -= answered;
    memmove(in->bytes, in->bytes + answered, in->filled);
    release(out, spares);
    return in->filled ? HAS_WORK : AWAITS_INPUT; /* The next request may be here already. */
}

State connection_advance(Connection *connection, Spares *spares) {
    State state = advance(connection, spares);
    if (state != HAS_WORK) release(&connection->out, spares);
    if (state == HAS_ENDED || !connection->in.filled) release(&connection->in, spares);
    return state;
}
