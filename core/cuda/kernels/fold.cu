// Space to depth: each cell of ROWS rows by RUN neighbouring elements becomes one pixel of CHANNELS channels,
// with zeros after the cell's own.
// sample: fold THREADS=256 DTYPE=TY_BFLOAT16 ROWS=2 RUN=12 CHANNELS=32
// sample: unfold THREADS=256 DTYPE=TY_FLOAT32 ROWS=2 RUN=6 CHANNELS=16
#include "window.cuh"

constexpr int LANES = CHANNELS % 8 == 0 && is_half<Element> ? 8 : 4;

DEVICE void fold(const ty_fold_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x, rest = index / (CHANNELS / LANES);
    if (index >= a.count)
        return;
    int left = peel(rest, a.folded_width) * RUN - a.left, top = peel(rest, a.folded_height) * ROWS - a.top;
    const Element *image = (const Element *)a.plain + (int64_t)peel(rest, a.images) * a.height * a.row;
    left -= rest * a.shift;
    float value[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t channel = index % (CHANNELS / LANES) * LANES + lane;
        int y = top + channel / RUN, x = left + channel % RUN;
        bool inside = (channel < ROWS * RUN) & is_below(y, a.height) & is_below(x, a.row);
        value[lane] = inside ? convert<float>(image[y * a.row + x]) : 0;
    }
    store((Element *)a.folded + (int64_t)index * LANES, value);
}

// The gradient of `fold` without padding: each plain element is the sum of its copies.
DEVICE void unfold(const ty_fold_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= a.count)
        return;
    int x = index % a.row, y = index / a.row % a.height, image = index / a.row / a.height;
    float sum = 0;
    for (int copy = 0; copy < a.copies; copy++, x += a.shift, image += a.images.value) {
        int64_t pixel = ((int64_t)image * a.folded_height.value + y / ROWS) * a.folded_width.value + x / RUN;
        sum += convert<float>(((const Element *)a.folded)[pixel * CHANNELS + y % ROWS * RUN + x % RUN]);
    }
    ((Element *)a.plain)[index] = convert<Element>(sum);
}
