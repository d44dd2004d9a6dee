#include "spin.h"

#include <sched.h>
#include <time.h>

#include "frames.h"

_Atomic int64_t spin_nanoseconds;

/* A spin yields between tries. If that takes this long, the core is contended, and a thread that sleeps would get it
 * back sooner. So spinning rests, with exponential back-off that starts afresh after this many spins have paid. */
#define BUSY_NANOSECONDS 500000
#define CALM_SPINS 200
#define LONGEST_REST_NANOSECONDS 1000000000

/* After each spin in vain, twice as many waits go without one. */
#define MOST_SKIPS 32

static _Thread_local int64_t rest, resting_until;
static _Thread_local unsigned skips, skips_left, paid_since_rest;

int64_t nanoseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

Spin spin_begin(void) {
    int64_t length = atomic_load_explicit(&spin_nanoseconds, memory_order_relaxed), now = nanoseconds_now();
    if (!length || now < resting_until) return (Spin){0};
    if (skips_left) {
        skips_left--;
        return (Spin){0};
    }
    return (Spin){.until = now + length};
}

bool spin_goes_on(Spin *spin) {
    if (!spin->until) return false;
    if (spin->last_try) sched_yield();
    int64_t now = nanoseconds_now(), lost = spin->last_try ? now - spin->last_try : 0;
    spin->last_try = now;
    if (now < spin->until) return true;
    if (lost > BUSY_NANOSECONDS) {
        rest = lesser(4 * rest + lost, LONGEST_REST_NANOSECONDS);
        resting_until = now + rest;
        paid_since_rest = 0;
    }
    skips_left = skips;
    skips = lesser(2 * skips + 1, MOST_SKIPS);
    return false;
}

void spin_paid(void) {
    skips = 0;
    if (++paid_since_rest >= CALM_SPINS) rest = 0;
}
