// Copies matrices to ones of another size, cutting them short or filling up with zeros.
// sample: repack THREADS=256 DTYPE=TY_BFLOAT16 LANES=8
#include "repack.h"

using Element = element_of<DTYPE>;

DEVICE void repack(const ty_repack_arguments &a)
{
    int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * LANES;
    if (first >= a.count)
        return;
    int64_t line = first / a.columns, batch = line / a.rows, row = line - batch * a.rows,
            column = first - line * a.columns;
    float value[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        const Element *from =
            (const Element *)a.from + batch * a.from_batch_stride + row * a.from_leading + column;
        value[lane] = first + lane < a.count && row < a.from_rows && column < a.from_columns
                          ? convert<float>(*from)
                          : 0;
        if (++column == a.columns) {
            column = 0;
            if (++row == a.rows)
                row = 0, batch++;
        }
    }
    if (first + LANES <= a.count) {
        store((Element *)a.to + first, value);
        return;
    }
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        if (first + lane < a.count)
            ((Element *)a.to)[first + lane] = convert<Element>(value[lane]);
}
