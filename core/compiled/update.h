/* One step of a sparse optimizer on one row, with the results of gpumuster_core/rows/updates.py. */
#pragma once

#include "addition.h"

enum { SGD, ADAGRAD, ADAM };

/* What an update changes. Those but the first may be missing. */
enum { TABLE, FIRST_STATE, SECOND_STATE, MASTER_WEIGHTS, TARGETS };

/* It begins the body of an UPDATE. */
typedef struct {
    uint64_t rule, generations[TARGETS - 1];
    double step_size, eps, first_rate, second_rate;
} Update;

/* `rows` has the row of each target, or NULL. `dtype` is the table's. A half's other values are float32. */
void update_row(const Update *update, Addition dtype, char *const *rows, const char *gradient, size_t width);
