#include "client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "frames.h"
#include "prefetch.h"
#include "spin.h"

#define CHECK_NANOSECONDS 100000000

static bool fail(Exchange *exchange, const Share *share, int error) {
    exchange->holder = share->holder;
    exchange->error = error;
    return false;
}

static bool may_go_on(Exchange *exchange, const Share *share, bool after_signal) {
    int64_t now = nanoseconds_now();
    if (!exchange->next_check) exchange->next_check = now + CHECK_NANOSECONDS;
    if (!after_signal && now < exchange->next_check) return true;
    exchange->next_check = now + CHECK_NANOSECONDS;
    return !exchange->is_interrupted(exchange) || fail(exchange, share, EINTR);
}

/* No poll counts for more than its time-out, so a client that was itself stopped does not blame its peer. */
static bool await(Exchange *exchange, const Share *share, short event) {
    for (int64_t left = exchange->patience; left > 0;) {
        int64_t began = nanoseconds_now(), longest = lesser(left, CHECK_NANOSECONDS);
        int ready = poll(&(struct pollfd){.fd = share->socket, .events = event}, 1, longest / 1000000 + 1);
        left -= lesser(nanoseconds_now() - began, longest);
        if (!may_go_on(exchange, share, ready < 0)) return false;
        if (ready > 0) return true;
    }
    return fail(exchange, share, EAGAIN);
}

static bool send_all(Exchange *exchange, const Share *share, const char *bytes, size_t size) {
    while (size) {
        ssize_t sent = send(share->socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0) {
            bytes += sent;
            size -= sent;
        } else if (errno != EAGAIN) {
            return fail(exchange, share, errno);
        } else if (!await(exchange, share, POLLOUT)) {
            return false;
        }
    }
    return true;
}

ssize_t receive_spinning(int socket, char *into, size_t size) {
    for (Spin spin = spin_begin(); spin_goes_on(&spin);) {
        ssize_t got = recv(socket, into, size, MSG_DONTWAIT);
        if (got < 0 && errno == EAGAIN) continue;
        spin_paid();
        return got;
    }
    errno = EAGAIN;
    return -1;
}

/* Fill `chunk` with `size` bytes. If a head is `expected`, they must begin with it. */
static bool receive_chunk(Exchange *exchange, const Share *share, size_t size, const Head *expected) {
    for (size_t filled = 0; filled < size;) {
        ssize_t got = receive_spinning(share->socket, exchange->chunk + filled, size - filled);
        while (got < 0 && errno == EAGAIN) {
            if (!await(exchange, share, POLLIN)) return false;
            got = recv(share->socket, exchange->chunk + filled, size - filled, MSG_DONTWAIT);
        }
        if (got <= 0) return fail(exchange, share, got ? errno : ECONNRESET);
        filled += got;
        if (expected && filled >= sizeof(Head) && memcmp(exchange->chunk, expected, sizeof(Head))) {
            exchange->reply_bytes = filled;
            return fail(exchange, share, EPROTO);
        }
    }
    return true;
}

static size_t longest_share(const Batch *batch) {
    size_t longest = 0;
    for (size_t i = 0; i < batch->share_count; i++)
        if (batch->shares[i].count > longest) longest = batch->shares[i].count;
    return longest;
}

static bool make_chunk(Exchange *exchange, const Share *share, size_t size) {
    if (!exchange->chunk) exchange->chunk = malloc(size);
    return exchange->chunk || fail(exchange, share, ENOMEM);
}

/* The head and the first numbers are joined, so that a small request is one packet. */
static bool ask_for_rows(Exchange *exchange, const Share *share) {
    struct {
        Head head;
        uint64_t numbers[512];
    } start;
    size_t size = share->count * sizeof *share->numbers, joined = lesser(size, sizeof start.numbers);
    start.head = (Head){.kind = GATHER, .key = exchange->generation, .size = size};
    memcpy(start.numbers, share->numbers, joined);
    return send_all(exchange, share, (const char *)&start, sizeof(Head) + joined) &&
           send_all(exchange, share, (const char *)share->numbers + joined, size - joined);
}

static bool receive_rows(Exchange *exchange, const Share *share, size_t start, size_t count, char *out) {
    size_t row_bytes = exchange->row_bytes, head_bytes = start ? 0 : sizeof(Head);
    Head expected = {.kind = ROWS, .key = exchange->generation, .size = share->count * row_bytes};
    if (!receive_chunk(exchange, share, head_bytes + count * row_bytes, start ? NULL : &expected)) return false;
    const uint32_t *positions = share->positions + start;
    for (size_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count) prefetch_row(out + positions[i + ROWS_AHEAD] * row_bytes, row_bytes);
        memcpy(out + positions[i] * row_bytes, exchange->chunk + head_bytes + i * row_bytes, row_bytes);
    }
    return true;
}

/* Once a row has been spoiled, it and all later ones are left in the share. */
static void take_rows(Share *share, size_t step, char *out, bool *is_spoiled) {
    size_t wanted = *is_spoiled ? 0 : lesser(step, share->count);
    size_t taken = segment_try_take(share->segment, share->numbers, wanted, out, share->positions);
    *is_spoiled |= taken < wanted;
    share->numbers += taken;
    share->positions += taken;
    share->count -= taken;
}

/* Ask all holders, and then take a chunk from each source in turn, so that no holder waits for room to send. */
bool client_gather(Exchange *exchange, Batch *batch, char *out) {
    Share *shares = batch->shares, *end = shares + batch->share_count;
    size_t longest = longest_share(batch), step = lesser(rows_in(CHUNK_BYTES, exchange->row_bytes), longest);
    for (Share *share = shares; share < end; share++) {
        if (share->segment) continue;
        if (!make_chunk(exchange, share, sizeof(Head) + step * exchange->row_bytes)) return false;
        if (!ask_for_rows(exchange, share)) return false;
    }
    bool is_spoiled = false;
    for (size_t start = 0; start < longest; start += step) {
        if (start && !may_go_on(exchange, shares, false)) return false;
        for (Share *share = shares; share < end; share++)
            if (share->segment) take_rows(share, step, out, &is_spoiled);
        for (Share *share = shares; share < end; share++) {
            if (share->segment || start >= share->count) continue;
            if (!receive_rows(exchange, share, start, lesser(step, share->count - start), out)) return false;
        }
    }
    batch->share_count = 0;
    for (Share *share = shares; share < end; share++)
        if (share->segment && share->count) shares[batch->share_count++] = *share;
    return true;
}

static bool await_written(Exchange *exchange, const Share *share) {
    return receive_chunk(exchange, share, sizeof(Head), &(Head){.kind = ROWS});
}

/* A chunk to each holder in turn, and the next is made while it applies the last. */
bool client_write(Exchange *exchange, const Batch *batch, uint32_t kind, const char *values, size_t stride) {
    const Share *shares = batch->shares, *end = shares + batch->share_count;
    size_t row_bytes = exchange->row_bytes, each = sizeof *shares->numbers + row_bytes, longest = longest_share(batch);
    size_t step = lesser(rows_in(WRITE_BYTES, row_bytes < 8 ? 8 : row_bytes), longest);
    if (!make_chunk(exchange, shares, 2 * sizeof(Head) + step * each)) return false;
    char *message = exchange->chunk + sizeof(Head); /* Replies are read into the room before it. */
    for (size_t start = 0; start < longest; start += step) {
        if (start && !may_go_on(exchange, shares, false)) return false;
        for (const Share *share = shares; share < end; share++) {
            if (start >= share->count) continue;
            size_t count = lesser(step, share->count - start);
            char *cells = message + sizeof(Head) + count * sizeof *share->numbers;
            *(Head *)message = (Head){.kind = kind, .key = exchange->generation, .size = count * each};
            memcpy(message + sizeof(Head), share->numbers + start, count * sizeof *share->numbers);
            const uint32_t *positions = share->positions + start;
            for (size_t i = 0; i < count; i++) {
                if (i + ROWS_AHEAD < count) prefetch_row(values + positions[i + ROWS_AHEAD] * stride, row_bytes);
                memcpy(cells + i * row_bytes, values + positions[i] * stride, row_bytes);
            }
            if (start && !await_written(exchange, share)) return false;
            if (!send_all(exchange, share, message, sizeof(Head) + count * each)) return false;
        }
    }
    for (const Share *share = shares; share < end; share++)
        if (!await_written(exchange, share)) return false;
    return true;
}
