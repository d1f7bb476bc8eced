// Convolutions whose windows hold so few numbers that the output's traffic is all the work, as in a network's
// first layer. A thread keeps the weights, or their gradients, of LANES output channels in registers and
// walks over the pixels.
// sample: thin_conv THREADS=256 DTYPE=TY_FLOAT32 LANES=4 INPUTS=1 OUTPUTS=32 HEIGHT=3 WIDTH=3
// sample: thin_conv_partials THREADS=256 DTYPE=TY_BFLOAT16 LANES=4 INPUTS=3 OUTPUTS=24 HEIGHT=3 WIDTH=3
#include "window.cuh"
#include "window_sums.cuh"

constexpr int PATCH = HEIGHT * WIDTH * INPUTS;
constexpr int COLUMNS = OUTPUTS / LANES;  // threads that share a pixel
constexpr int PIXELS = THREADS / COLUMNS; // that a block takes at a time

DEVICE void load_patch(float (&patch)[PATCH], const ty_thin_conv_arguments &a, uint32_t pixel)
{
    int left = peel(pixel, a.output_width) * a.stride[1] - a.pad[1];
    int top = peel(pixel, a.output_height) * a.stride[0] - a.pad[0];
    const Element *corner = (const Element *)a.x + (((int)pixel * a.height + top) * a.width + left) * INPUTS;
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        int row = i / (WIDTH * INPUTS), within = i % (WIDTH * INPUTS);
        bool inside = is_below(top + row, a.height) & is_below(left + within / INPUTS, a.width);
        patch[i] = inside ? convert<float>((corner + row * a.width * INPUTS)[within]) : 0;
    }
}

DEVICE uint32_t first_pixel(const ty_thin_conv_arguments &a)
{
    return threadIdx.x < PIXELS * COLUMNS ? blockIdx.x * PIXELS + threadIdx.x / COLUMNS : a.pixels;
}

DEVICE void thin_conv(const ty_thin_conv_arguments &a)
{
    int channel = threadIdx.x % COLUMNS * LANES;
    float weight[LANES][PATCH], bias[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        bias[lane] = a.bias ? convert<float>(((const Element *)a.bias)[channel + lane]) : 0;
#pragma unroll
        for (int i = 0; i < PATCH; i++)
            weight[lane][i] = convert<float>(((const Element *)a.weight)[(channel + lane) * PATCH + i]);
    }
    for (uint32_t pixel = first_pixel(a); pixel < a.pixels; pixel += a.blocks * PIXELS) {
        float patch[PATCH], sum[LANES];
        load_patch(patch, a, pixel);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            sum[lane] = bias[lane];
#pragma unroll
            for (int i = 0; i < PATCH; i++)
                sum[lane] += patch[i] * weight[lane][i];
        }
        store((Element *)a.y + (int64_t)pixel * OUTPUTS + channel, sum);
    }
}

// The weight gradient, by block.
DEVICE void thin_conv_partials(const ty_thin_conv_arguments &a)
{
    float sum[LANES * PATCH] = {};
#pragma unroll 2
    for (uint32_t pixel = first_pixel(a); pixel < a.pixels; pixel += a.blocks * PIXELS) {
        float patch[PATCH], grad[LANES];
        load(grad, (const Element *)a.y + (int64_t)pixel * OUTPUTS + threadIdx.x % COLUMNS * LANES);
        load_patch(patch, a, pixel);
#pragma unroll
        for (int i = 0; i < LANES * PATCH; i++)
            sum[i] += grad[i / PATCH] * patch[i % PATCH];
    }
    write_partials<COLUMNS>(a.partials + blockIdx.x * OUTPUTS * PATCH, sum, COLUMNS);
}
