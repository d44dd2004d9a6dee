#include "addition.h"

#include <stdlib.h>
#include <string.h>

#include "frames.h"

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

typedef union {
    uint32_t bits;
    float value;
} Float;

static float as_float(uint32_t bits) { return (Float){.bits = bits}.value; }
static uint32_t as_bits(float value) { return (Float){.value = value}.bits; }

/* Chooses without a branch, which would keep the loops below from becoming vector code. */
static uint32_t choose(bool condition, uint32_t if_so, uint32_t if_not) {
    uint32_t mask = -(uint32_t)condition;
    return (if_so & mask) | (if_not & ~mask);
}

/* _Float16 would do this, but on x86 GCC has it only from version 12 on. The exponents' biases differ by 112. */
static float from_float16(uint16_t half) {
    uint32_t size = half & 0x7FFF, normal = (size << 13) + (112u << 23);
    uint32_t finite = choose(size < 0x400, as_bits((int32_t)size * 0x1p-24f), normal);
    return as_float((uint32_t)(half & 0x8000) << 16 | choose(size < 0x7C00, finite, normal | 0x7F800000));
}

/* Ties go to even. A float near 0.5 has steps of 2^-24, as subnormal halves have, so adding that rounds those. */
static uint16_t to_float16(float value) {
    uint32_t size = as_bits(value) & 0x7FFFFFFF, normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t finite = choose(size < 113u << 23, as_bits(as_float(size) + 0.5f) - as_bits(0.5f), normal);
    uint32_t infinite_or_nan = choose(size > 0x7F800000, 0x7E00, 0x7C00);
    return (as_bits(value) >> 16 & 0x8000) | choose(size < as_bits(65520.0f), finite, infinite_or_nan);
}

/* A bfloat16 is the upper half of a float32. */
static float from_bfloat16(uint16_t half) { return as_float((uint32_t)half << 16); }

static uint16_t to_bfloat16(float value) {
    uint32_t bits = as_bits(value);
    return choose((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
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
        for (size_t i = 0; i < count; i++) sums[i] = is_brain ? from_bfloat16(halves[i]) : from_float16(halves[i]);
        do {
            memcpy(halves, terms + position * row_bytes + at, 2 * count);
            for (size_t i = 0; i < count; i++) sums[i] += is_brain ? from_bfloat16(halves[i]) : from_float16(halves[i]);
            position = repeats[position].next;
        } while (position);
        for (size_t i = 0; i < count; i++) halves[i] = is_brain ? to_bfloat16(sums[i]) : to_float16(sums[i]);
        memcpy(target + at, halves, 2 * count);
    }
}
