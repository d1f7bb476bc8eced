// The copy engine, on boxes of a stack of matrices. Outside the stack it reads zeros.
#include "hopper.cuh"

struct Box {
    int column, line, matrix;
};

#define LOAD_STACKED "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

// TWICE: to the same place in both blocks of the cluster.
template <bool TWICE = false> DEVICE void load_box(unsigned to, const void *map, Box box, Barrier barrier)
{
    if constexpr (TWICE)
        asm volatile(LOAD_STACKED ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                     "l"(map), "r"(box.column), "r"(box.line), "r"(box.matrix), "r"(barrier.address),
                     "h"((unsigned short)3)
                     : "memory");
    else
        asm volatile(LOAD_STACKED " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(map), "r"(box.column),
                     "r"(box.line), "r"(box.matrix), "r"(barrier.address)
                     : "memory");
}

DEVICE void prefetch_map(const void *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// True in one lane of the warp. Knowing that, the compiler issues that lane's copies without a loop over
// lanes.
DEVICE bool is_elected()
{
    unsigned elected;
    asm volatile("{ .reg .pred is; elect.sync _|is, 0xffffffff; selp.u32 %0, 1, 0, is; }" : "=r"(elected));
    return elected;
}
