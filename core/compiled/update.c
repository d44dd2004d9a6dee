#include "update.h"

#include <stdlib.h> /* For __GLIBC__. */

#include "frames.h"
#include "halves.h"

/* Square roots and divisions take half as long in wider vectors. glibc's loader chooses the version. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

/* Steps the values `start` to `stop` of a row, whose weights begin with that at `start`. */
#define DEFINE_STEP(name, Real, root)                                                                        \
    WIDE static void name(const Update *update, Real *weights, char *const *rows, const Real *gradient,      \
                          size_t start, size_t stop) {                                                       \
        Real *first = (Real *)rows[FIRST_STATE], *second = (Real *)rows[SECOND_STATE];                       \
        Real size = update->step_size, eps = update->eps;                                                    \
        Real rates[] = {update->first_rate, update->second_rate};                                            \
        uint64_t rule = update->rule;                                                                        \
        for (size_t i = start; i < stop; i++) {                                                              \
            Real move = gradient[i];                                                                         \
            if (rule == ADAGRAD) {                                                                           \
                first[i] += move * move;                                                                     \
                move /= root(first[i]) + eps;                                                                \
            } else if (rule == ADAM) {                                                                       \
                first[i] += (move - first[i]) * rates[0];                                                    \
                second[i] += (move * move - second[i]) * rates[1];                                           \
                move = first[i] / (root(second[i]) + eps);                                                   \
            }                                                                                                \
            weights[i - start] -= move * size;                                                               \
        }                                                                                                    \
    }

DEFINE_STEP(step_floats, float, __builtin_sqrtf)
DEFINE_STEP(step_doubles, double, __builtin_sqrt)

static void step_halves(const Update *update, bool is_brain, char *const *rows, const float *gradient, size_t width) {
    enum { BLOCK = 128 };
    float block[BLOCK];
    for (size_t start = 0; start < width; start += BLOCK) {
        size_t count = lesser(BLOCK, width - start);
        uint16_t *halves = (uint16_t *)rows[TABLE] + start;
        float *master = rows[MASTER_WEIGHTS] ? (float *)rows[MASTER_WEIGHTS] + start : NULL;
        float *weights = master ? master : block;
        for (size_t i = 0; i < count; i++) block[i] = from_half(halves[i], is_brain);
        /* A value that is no longer its master's has been written since the last step. */
        for (size_t i = 0; master && i < count; i++) {
            bool is_current = to_half(master[i], is_brain) == halves[i];
            master[i] = as_float(choose(is_current, as_bits(master[i]), as_bits(block[i])));
        }
        step_floats(update, weights, rows, gradient, start, start + count);
        for (size_t i = 0; i < count; i++) halves[i] = to_half(weights[i], is_brain);
    }
}

void update_row(const Update *update, Addition dtype, char *const *rows, const char *gradient, size_t width) {
    if (dtype == FLOAT32) {
        step_floats(update, (float *)rows[TABLE], rows, (const float *)gradient, 0, width);
    } else if (dtype == FLOAT64) {
        step_doubles(update, (double *)rows[TABLE], rows, (const double *)gradient, 0, width);
    } else {
        step_halves(update, dtype == BFLOAT16, rows, (const float *)gradient, width);
    }
}
