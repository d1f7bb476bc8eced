/* Sorting a short list by counting, which takes no branch that depends on the keys. */
#ifndef TY_CPU_RANKS_H
#define TY_CPU_RANKS_H

#include "cpu/isa.h"

#include <stdint.h>

#define TY_RANKED_TOGETHER 16

/* Counts the keys that are smaller than each. Both lists are used up to a multiple of TY_RANKED_TOGETHER. */
TY_SIMD_DECLARE(void, ty_rank_keys, (int32_t * ranks, const int32_t *keys, int count));

#endif
