// Copies up to PARTS matrices, each by a run of blocks.
// sample: copy_rows THREADS=256 UNIT=16 PARTS=8
// sample: copy_rows THREADS=256 UNIT=1 PARTS=64
#include "copy_rows.h"

struct alignas(UNIT) Unit {
#if UNIT >= 4
    uint32_t words[UNIT / 4];
#else
    uint8_t bytes[UNIT];
#endif
};

struct Parts {
    ty_copied_rows at[PARTS];
};

DEVICE void copy_rows(const Parts &parts)
{
    int own = 0;
#pragma unroll
    for (int step = PARTS / 2; step > 0; step /= 2)
        own += parts.at[own + step].first_block <= blockIdx.x ? step : 0;
    const ty_copied_rows a = parts.at[own];
    uint32_t start = (blockIdx.x - a.first_block) * THREADS * TY_UNITS_A_THREAD + threadIdx.x;
    Unit held[TY_UNITS_A_THREAD];
    uint64_t target[TY_UNITS_A_THREAD];
    EACH_OF (i, TY_UNITS_A_THREAD) {
        uint32_t at = min(start + i * THREADS, a.total - 1), row = at / a.length,
                 column = at - row * a.length;
        held[i] = ((const Unit *)a.from)[(uint64_t)row * a.from_step + column];
        target[i] = (uint64_t)row * a.to_step + column;
    }
    EACH_OF (i, TY_UNITS_A_THREAD)
        if (start + i * THREADS < a.total)
            ((Unit *)a.to)[target[i]] = held[i];
}
