/* Counter-based random numbers (SplitMix64): draw n of a stream is a pure function of its key and n. */
#ifndef TY_BASE_RANDOM_H
#define TY_BASE_RANDOM_H

#include "tycho/tycho.h"

#define TY_RANDOM_STEP UINT64_C(0x9e3779b97f4a7c15)

struct ty_generator {
    uint64_t seed;
    uint64_t counter; /* draws made so far */
};

static inline uint64_t ty_mix(uint64_t z)
{
    z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
    return z ^ (z >> 31);
}

/* The one word from which a kernel makes the generator's next draws. */
static inline uint64_t ty_random_state(const ty_generator *generator)
{
    return ty_mix(generator->seed + TY_RANDOM_STEP) + generator->counter * TY_RANDOM_STEP;
}

static inline uint64_t ty_random_bits(uint64_t state, uint64_t position)
{
    return ty_mix(state + position * TY_RANDOM_STEP);
}

/* One draw on the host, uniform in [0, 1). */
static inline double ty_random_uniform(ty_generator *generator)
{
    uint64_t bits = ty_random_bits(ty_random_state(generator), 0);
    generator->counter++;
    return (double)(bits >> 11) * 0x1p-53;
}

#endif
