// Space to depth: each cell of ROWS rows by RUN neighbouring elements becomes one pixel of CHANNELS channels,
// with zeros after the cell's own.
// sample: space_to_depth THREADS=256 DTYPE=TY_BFLOAT16 ROWS=2 RUN=12 CHANNELS=32
// sample: depth_to_space THREADS=256 DTYPE=TY_FLOAT32 ROWS=2 RUN=6 CHANNELS=16
#include "window.cuh"

constexpr int LANES = CHANNELS % 8 == 0 && is_half<Element> ? 8 : 4;

DEVICE void space_to_depth(const ty_space_to_depth_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x, rest = index / (CHANNELS / LANES);
    if (index >= a.count)
        return;
    int left = peel(rest, a.packed_width) * RUN - a.left, top = peel(rest, a.packed_height) * ROWS - a.top;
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
    store((Element *)a.packed + (int64_t)index * LANES, value);
}

// The gradient of `space_to_depth` without padding: each plain element is the sum of its copies.
DEVICE void depth_to_space(const ty_space_to_depth_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= a.count)
        return;
    int x = index % a.row, y = index / a.row % a.height, image = index / a.row / a.height;
    float sum = 0;
    for (int copy = 0; copy < a.copies; copy++, x += a.shift, image += a.images.value) {
        int64_t pixel = ((int64_t)image * a.packed_height.value + y / ROWS) * a.packed_width.value + x / RUN;
        sum += convert<float>(((const Element *)a.packed)[pixel * CHANNELS + y % ROWS * RUN + x % RUN]);
    }
    ((Element *)a.plain)[index] = convert<Element>(sum);
}
