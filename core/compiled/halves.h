/* The 16-bit floats to float32 and back, as gpumuster_core/rows/halves.py does it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef union {
    uint32_t bits;
    float value;
} Float;

static inline float as_float(uint32_t bits) { return (Float){.bits = bits}.value; }
static inline uint32_t as_bits(float value) { return (Float){.value = value}.bits; }

/* Chooses without a branch, which would keep the loops that use it from becoming vector code. */
static inline uint32_t choose(bool condition, uint32_t if_so, uint32_t if_not) {
    uint32_t mask = -(uint32_t)condition;
    return (if_so & mask) | (if_not & ~mask);
}

/* _Float16 would do this, but on x86 GCC has it only from version 12 on. The exponents' biases differ by 112. */
static inline float from_float16(uint16_t half) {
    uint32_t size = half & 0x7FFF, normal = (size << 13) + (112u << 23);
    uint32_t finite = choose(size < 0x400, as_bits((int32_t)size * 0x1p-24f), normal);
    return as_float((uint32_t)(half & 0x8000) << 16 | choose(size < 0x7C00, finite, normal | 0x7F800000));
}

/* Ties go to even. A float near 0.5 has steps of 2^-24, as subnormal halves have, so adding that rounds those. */
static inline uint16_t to_float16(float value) {
    uint32_t size = as_bits(value) & 0x7FFFFFFF, normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t finite = choose(size < 113u << 23, as_bits(as_float(size) + 0.5f) - as_bits(0.5f), normal);
    uint32_t infinite_or_nan = choose(size > 0x7F800000, 0x7E00, 0x7C00);
    return (as_bits(value) >> 16 & 0x8000) | choose(size < as_bits(65520.0f), finite, infinite_or_nan);
}

/* A bfloat16 is the upper half of a float32. */
static inline float from_bfloat16(uint16_t half) { return as_float((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = as_bits(value);
    return choose((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float from_half(uint16_t bits, bool is_brain) {
    return is_brain ? from_bfloat16(bits) : from_float16(bits);
}

static inline uint16_t to_half(float value, bool is_brain) { return is_brain ? to_bfloat16(value) : to_float16(value); }
