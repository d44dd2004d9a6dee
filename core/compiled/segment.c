#include "segment.h"

#include <stdlib.h>
#include <string.h>

#include "frames.h"
#include "prefetch.h"

/* A writer needs some nanoseconds for a row. One that takes longer than all these has lost its core, or is Python. */
#define MOST_TRIES 20000
#define MOST_COPIES 8

bool are_below(const uint64_t *numbers, size_t count, uint64_t limit) {
    bool all = true;
    for (size_t i = 0; i < count; i++) all &= numbers[i] < limit;
    return all;
}

static _Atomic uint32_t *version_of(const Segment *segment, uint64_t row) {
    return &segment->header->part_versions[row % PARTS];
}

/* Called for each position of a batch in turn. At the first, it starts on all rows up to the one that is ahead. */
PREFETCHING void prefetch(const Segment *segment, const uint64_t *numbers, size_t count, size_t position) {
    size_t stop = lesser(position + ROWS_AHEAD + 1, count);
    for (size_t ahead = position ? position + ROWS_AHEAD : 1; ahead < stop; ahead++) {
        uint64_t row = numbers[ahead];
        if (row < segment->row_count) prefetch_row(segment->rows + row * segment->row_bytes, segment->row_bytes);
    }
}

/* The reading side of a sequence lock. */
static bool copy_whole(const Segment *segment, uint64_t row, char *out) {
    _Atomic uint32_t *version = version_of(segment, row);
    for (int tries = 0, copies = 0; tries < MOST_TRIES && copies < MOST_COPIES; tries++) {
        uint32_t before = atomic_load_explicit(version, memory_order_acquire);
        if (before & 1) continue;
        memcpy(out, segment->rows + row * segment->row_bytes, segment->row_bytes);
        atomic_thread_fence(memory_order_acquire);
        if (atomic_load_explicit(version, memory_order_relaxed) == before) return true;
        copies++;
    }
    return false;
}

size_t segment_try_take(const Segment *segment, const uint64_t *numbers, size_t count, char *out,
                        const uint32_t *positions) {
    for (size_t i = 0; i < count; i++) {
        prefetch(segment, numbers, count, i);
        if (positions && i + ROWS_AHEAD < count)
            prefetch_row(out + positions[i + ROWS_AHEAD] * segment->row_bytes, segment->row_bytes);
        uint64_t row = numbers[i];
        char *place = out + (positions ? positions[i] : i) * segment->row_bytes;
        if (row >= segment->row_count || !copy_whole(segment, row, place)) return i;
    }
    return count;
}

bool segment_take(Segment *segment, const uint64_t *numbers, size_t count, char *out) {
    size_t done = segment_try_take(segment, numbers, count, out, NULL);
    if (done < count) {
        pthread_mutex_lock(&segment->writing);
        done += segment_try_take(segment, numbers + done, count - done, out + done * segment->row_bytes, NULL);
        pthread_mutex_unlock(&segment->writing);
    }
    return done == count;
}

/* The writing side. There is one writer at a time, so a version needs no atomic increment. Both may be repeated. */
static void begin_writing(_Atomic uint32_t *version) {
    atomic_store_explicit(version, atomic_load_explicit(version, memory_order_relaxed) | 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

static void end_writing(_Atomic uint32_t *version) {
    uint32_t during = atomic_load_explicit(version, memory_order_relaxed);
    atomic_store_explicit(version, during + (during & 1), memory_order_release);
}

static void change_rows(Segment *segment, uint32_t kind, const uint64_t *numbers, size_t count, const char *cells,
                        const Repeat *repeats) {
    size_t row_bytes = segment->row_bytes;
    for (size_t i = 0; i < count; i++) {
        prefetch(segment, numbers, count, i);
        if (repeats && repeats[i].has_earlier) continue;
        char *row = segment->rows + numbers[i] * row_bytes;
        begin_writing(version_of(segment, numbers[i]));
        if (kind == WRITE) {
            memcpy(row, cells + i * row_bytes, row_bytes);
        } else if (repeats) {
            add_repeats(segment->addition, row, cells, row_bytes, repeats, i);
        } else {
            add_row(segment->addition, row, cells + i * row_bytes, row_bytes);
        }
        end_writing(version_of(segment, numbers[i]));
    }
}

/* The values of one row may lie anywhere in the batch, and a reader must not come between them. */
static void change_values(Segment *segment, const uint64_t *numbers, size_t count, const char *cells) {
    size_t bytes = segment->value_bytes, width = segment->row_bytes / bytes;
    for (size_t i = 0; i < count; i++) begin_writing(version_of(segment, numbers[i] / width));
    for (size_t i = 0; i < count; i++) memcpy(segment->rows + numbers[i] * bytes, cells + i * bytes, bytes);
    for (size_t part = 0; part < PARTS; part++) end_writing(version_of(segment, part));
}

size_t segment_cell_bytes(const Segment *segment, uint32_t kind) {
    return kind == PATCH ? segment->value_bytes : segment->row_bytes;
}

bool segment_change(Segment *segment, uint32_t kind, const uint64_t *numbers, size_t count, const char *cells) {
    uint64_t cells_held = segment->row_count * (segment->row_bytes / segment_cell_bytes(segment, kind));
    if (!are_below(numbers, count, cells_held) || (kind == ADD && segment->addition == NO_ADDITION)) return false;
    Repeat *repeats = NULL;
    if (kind == ADD && is_rounded_once(segment->addition)) {
        repeats = find_repeats(numbers, count);
        if (!repeats) return false;
    }
    pthread_mutex_lock(&segment->writing);
    bool is_there = segment->header->generation == segment->generation;
    if (is_there) {
        segment->header->version++; /* For readers on the Python path. */
        if (kind == PATCH) {
            change_values(segment, numbers, count, cells);
        } else {
            change_rows(segment, kind, numbers, count, cells, repeats);
        }
        segment->header->version++;
    }
    pthread_mutex_unlock(&segment->writing);
    free(repeats);
    return is_there;
}

static bool has_floats(const Segment *segment, Addition dtype) {
    return segment->addition == dtype && segment->value_bytes == (dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2);
}

static bool fits_targets(Segment *const *targets, const Update *update, Addition working) {
    const Segment *table = targets[TABLE];
    bool is_half = is_rounded_once(table->addition);
    bool fits = has_floats(table, is_half ? table->addition : working) && (is_half || !targets[MASTER_WEIGHTS]) &&
                update->rule <= ADAM && !targets[FIRST_STATE] == (update->rule == SGD) &&
                !targets[SECOND_STATE] == (update->rule != ADAM);
    for (int i = FIRST_STATE; i < TARGETS; i++) {
        const Segment *state = targets[i];
        for (int other = TABLE; state && other < i; other++) fits &= state != targets[other];
        fits &= !state || (has_floats(state, working) && state->row_count == table->row_count &&
                           state->row_bytes / state->value_bytes == table->row_bytes / table->value_bytes);
    }
    return fits;
}

/* All or none, so that two updates cannot deadlock. It waits only while it holds nothing. */
static void lock_all(Segment *const *targets) {
    for (int i = 0; i < TARGETS; i++) {
        if (!targets[i] || !pthread_mutex_trylock(&targets[i]->writing)) continue;
        for (int held = 0; held < i; held++)
            if (targets[held]) pthread_mutex_unlock(&targets[held]->writing);
        pthread_mutex_lock(&targets[i]->writing);
        pthread_mutex_unlock(&targets[i]->writing);
        i = -1;
    }
}

bool segment_update(Segment *const *targets, const Update *update, size_t size) {
    const Segment *table = targets[TABLE];
    Addition working = table->addition == FLOAT64 ? FLOAT64 : FLOAT32;
    size_t width = table->row_bytes / table->value_bytes, gradient_bytes = width * (working == FLOAT64 ? 8 : 4);
    const uint64_t *numbers = (const uint64_t *)(update + 1);
    size_t each = sizeof *numbers + gradient_bytes, count = (size - sizeof *update) / each;
    bool fits = count && size == sizeof *update + count * each && numbers[count - 1] < table->row_count;
    for (size_t i = 1; fits && i < count; i++) fits = numbers[i - 1] < numbers[i];
    if (!fits || !fits_targets(targets, update, working)) return false;

    lock_all(targets);
    for (int t = 0; t < TARGETS; t++)
        if (targets[t]) targets[t]->header->version++;
    for (size_t i = 0; i < count; i++) {
        char *rows[TARGETS] = {0};
        for (int t = 0; t < TARGETS; t++) {
            if (!targets[t]) continue;
            prefetch(targets[t], numbers, count, i);
            rows[t] = targets[t]->rows + numbers[i] * targets[t]->row_bytes;
            begin_writing(version_of(targets[t], numbers[i]));
        }
        update_row(update, table->addition, rows, (const char *)(numbers + count) + i * gradient_bytes, width);
        for (int t = 0; t < TARGETS; t++)
            if (targets[t]) end_writing(version_of(targets[t], numbers[i]));
    }
    for (int t = 0; t < TARGETS; t++) {
        if (!targets[t]) continue;
        targets[t]->header->version++;
        pthread_mutex_unlock(&targets[t]->writing);
    }
    return true;
}
