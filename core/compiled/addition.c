#include "addition.h"

#include <stdlib.h>
#include <string.h>

#include "frames.h"
#include "halves.h"

Addition addition_of(const char *dtype) {
    static const struct {
        const char *dtype;
        Addition addition;
    } known[] = {
        {"bool", BOOL},         {"uint8", INT8},      {"int8", INT8},          {"uint16", INT16},
        {"int16", INT16},       {"uint32", INT32},    {"int32", INT32},        {"uint64", INT64},
        {"int64", INT64},       {"float16", FLOAT16}, {"bfloat16", BFLOAT16},  {"float32", FLOAT32},
        {"complex64", FLOAT32}, {"float64", FLOAT64}, {"complex128", FLOAT64},
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (!strcmp(dtype, known[i].dtype)) return known[i].addition;
    return NO_ADDITION;
}

/* Values go through memcpy, since a caller's need not be aligned. The compiler makes vector code of it. */
#define FOR_EACH_VALUE(Type, sum)                                              \
    for (size_t at = 0; at + sizeof(Type) <= row_bytes; at += sizeof(Type)) { \
        Type a, b;                                                             \
        memcpy(&a, target + at, sizeof a);                                     \
        memcpy(&b, term + at, sizeof b);                                       \
        a = (sum);                                                             \
        memcpy(target + at, &a, sizeof a);                                     \
    }

void add_row(Addition addition, char *target, const char *term, size_t row_bytes) {
    switch (addition) {
        case BOOL: FOR_EACH_VALUE(uint8_t, (a | b) != 0) break;
        case INT8: FOR_EACH_VALUE(uint8_t, a + b) break;
        case INT16: FOR_EACH_VALUE(uint16_t, a + b) break;
        case INT32: FOR_EACH_VALUE(uint32_t, a + b) break;
        case INT64: FOR_EACH_VALUE(uint64_t, a + b) break;
        case FLOAT32: FOR_EACH_VALUE(float, a + b) break;
        case FLOAT64: FOR_EACH_VALUE(double, a + b) break;
        default: break;
    }
}

Repeat *find_repeats(const uint64_t *numbers, size_t count) {
    unsigned bits = 1;
    while ((size_t)1 << bits < 2 * count) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    size_t *latest = calloc(mask + 1, sizeof *latest); /* A hash table of positions, counted from 1. */
    Repeat *repeats = latest ? calloc(count + 1, sizeof *repeats) : NULL;
    for (size_t position = 0; repeats && position < count; position++) {
        size_t slot = numbers[position] * 0x9E3779B97F4A7C15ull >> (64 - bits);
        while (latest[slot] && numbers[latest[slot] - 1] != numbers[position]) slot = (slot + 1) & mask;
        if (latest[slot]) {
            repeats[latest[slot] - 1].next = position;
            repeats[position].has_earlier = true;
        }
        latest[slot] = position + 1;
    }
    free(latest);
    return repeats;
}

void add_repeats(Addition addition, char *target, const char *terms, size_t row_bytes, const Repeat *repeats,
                 size_t first) {
    enum { BLOCK = 128 };
    uint16_t halves[BLOCK];
    float sums[BLOCK];
    bool is_brain = addition == BFLOAT16;
    for (size_t at = 0; at < row_bytes; at += sizeof halves) {
        size_t count = lesser(BLOCK, (row_bytes - at) / 2), position = first;
        memcpy(halves, target + at, 2 * count);
        for (size_t i = 0; i < count; i++) sums[i] = from_half(halves[i], is_brain);
        do {
            memcpy(halves, terms + position * row_bytes + at, 2 * count);
            for (size_t i = 0; i < count; i++) sums[i] += from_half(halves[i], is_brain);
            position = repeats[position].next;
        } while (position);
        for (size_t i = 0; i < count; i++) halves[i] = to_half(sums[i], is_brain);
        memcpy(target + at, halves, 2 * count);
    }
}
