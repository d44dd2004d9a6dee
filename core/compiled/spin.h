/* A bounded busy wait before a blocking one. Waking a thread that sleeps takes longer than a small gather does.
 *
 *     for (Spin spin = spin_begin(); spin_goes_on(&spin);)
 *         if (has_come()) return spin_paid();
 *     block();
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

extern _Atomic int64_t spin_nanoseconds;

typedef struct {
    int64_t last_try, until;
} Spin;

int64_t nanoseconds_now(void);
Spin spin_begin(void);
bool spin_goes_on(Spin *spin);
void spin_paid(void);
