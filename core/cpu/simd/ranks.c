#include "cpu/ranks.h"

#include "cpu/simd/vector.h"

TY_INLINE void rank_some(int32_t *ranks, const int32_t *own, int width, const int32_t *keys, int count)
{
    int32_t smaller[2 * TY_LANES] = {0};
    for (int j = 0; j < count; j++) {
        TY_INDEPENDENT
        for (int i = 0; i < width; i++)
            smaller[i] = keys[j] < own[i] ? smaller[i] + 1 : smaller[i];
    }
    memcpy(ranks, smaller, (size_t)width * sizeof *ranks);
}

void TY_SIMD(ty_rank_keys)(int32_t *ranks, const int32_t *keys, int count)
{
    int i = 0;
    for (; i + TY_LANES < count; i += 2 * TY_LANES)
        rank_some(ranks + i, keys + i, 2 * TY_LANES, keys, count);
    if (i < count)
        rank_some(ranks + i, keys + i, TY_LANES, keys, count);
}
