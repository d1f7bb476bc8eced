// The end of a convolution to a few channels: a thread adds up one pixel's products, which lie in a row for
// each tap and channel. TURNED, it is an input's gradient.
// sample: add_taps THREADS=256 DTYPE=TY_BFLOAT16 CHANNELS=3 HEIGHT=3 WIDTH=3 DOWN=1 ACROSS=1 TURNED=0
// sample: add_taps THREADS=256 DTYPE=TY_FLOAT16 CHANNELS=3 HEIGHT=4 WIDTH=4 DOWN=2 ACROSS=2 TURNED=1
#include "window.cuh"

// The taps that reach a target along one dimension, and the sources that they come from.
template <int WINDOW, int STRIDE> struct Axis {
    static constexpr int COUNT = TURNED ? (WINDOW + STRIDE - 1) / STRIDE : WINDOW;
    int target, pad;

    DEVICE int tap(int i) const
    {
        return TURNED ? (target + pad) % STRIDE + i * STRIDE : i;
    }

    DEVICE int source(int i) const
    {
        return TURNED ? (target + pad) / STRIDE - i : target * STRIDE - pad + i;
    }
};

DEVICE void add_taps(const ty_add_taps_arguments &a)
{
    uint32_t pixel = blockIdx.x * THREADS + threadIdx.x, image = pixel;
    if (pixel >= a.targets)
        return;
    Axis<WIDTH, ACROSS> columns = {peel(image, a.target_size[1]), a.pad[1]};
    Axis<HEIGHT, DOWN> rows = {peel(image, a.target_size[0]), a.pad[0]};
    float sum[CHANNELS] = {};
#pragma unroll 1
    for (int i = 0; i < rows.COUNT; i++)
        EACH_OF (j, columns.COUNT) {
            bool exists = (rows.tap(i) < HEIGHT) & (columns.tap(j) < WIDTH) &
                          is_below(rows.source(i), a.source_size[0]) &
                          is_below(columns.source(j), a.source_size[1]);
            int tap = rows.tap(i) * WIDTH + columns.tap(j);
            uint32_t source =
                (image * a.source_size[0] + rows.source(i)) * a.source_size[1] + columns.source(j);
            EACH_OF (c, CHANNELS) {
                int64_t row = TURNED ? tap * CHANNELS + c : c * HEIGHT * WIDTH + tap;
                sum[c] += exists ? a.products[row * a.sources + source] : 0;
            }
        }
    EACH_OF (c, CHANNELS)
        ((Element *)a.target)[(int64_t)pixel * CHANNELS + c] = convert<Element>(sum[c]);
}
