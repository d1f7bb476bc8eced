// Convolution straight from its definition, for the cases in which cuDNN has no plan.
// sample: direct_conv THREADS=128 DTYPE=TY_FLOAT64
// sample: direct_conv_input_grad THREADS=128 DTYPE=TY_FLOAT16
// sample: direct_conv_weight_grad THREADS=128 DTYPE=TY_FLOAT32
#include "window.cuh"

using Arguments = ty_direct_conv_arguments;

// Where an element of a channels-last tensor lies. In a weight, `outer` is the output channel.
struct Index {
    int64_t outer, at[3], channel;

    DEVICE Index(int64_t offset, const int64_t (&size)[3], int64_t channels)
    {
        channel = offset % channels, offset /= channels;
        for (int d = 2; d >= 0; d--)
            at[d] = offset % size[d], offset /= size[d];
        outer = offset;
    }
};

// The number of the input pixel under a tap of an output pixel's window, or -1 in the padding.
DEVICE int64_t input_pixel(const Arguments &a, const Index &output, const Index &tap)
{
    int64_t pixel = output.outer;
    for (int d = 0; d < 3; d++) {
        int64_t at = output.at[d] * a.stride[d] + tap.at[d] * a.dilation[d] - a.pad[d];
        if (at < 0 || at >= a.input[d])
            return -1;
        pixel = pixel * a.input[d] + at;
    }
    return pixel;
}

// The number of the output pixel whose window has that tap on the input pixel, or -1.
DEVICE int64_t output_pixel(const Arguments &a, const Index &input, const Index &tap)
{
    int64_t pixel = input.outer;
    for (int d = 0; d < 3; d++) {
        int64_t start = input.at[d] + a.pad[d] - tap.at[d] * a.dilation[d];
        if (start < 0 || start % a.stride[d] != 0 || start / a.stride[d] >= a.output[d])
            return -1;
        pixel = pixel * a.output[d] + start / a.stride[d];
    }
    return pixel;
}

DEVICE Real dot(const void *a, int64_t a_at, const void *b, int64_t b_at, int64_t b_step, int64_t length)
{
    Real sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += convert<Real>(((const Element *)a)[a_at + i]) *
               convert<Real>(((const Element *)b)[b_at + i * b_step]);
    return sum;
}

DEVICE void direct_conv(const Arguments &a)
{
    int64_t offset = (int64_t)blockIdx.x * THREADS + threadIdx.x,
            taps = a.window[0] * a.window[1] * a.window[2];
    if (offset >= a.count)
        return;
    Index own(offset, a.output, a.groups * a.outputs);
    Real sum = 0;
    for (int64_t tap = 0, group = own.channel / a.outputs; tap < taps; tap++) {
        int64_t pixel = input_pixel(a, own, Index(tap, a.window, 1));
        if (pixel >= 0)
            sum += dot(a.x, (pixel * a.groups + group) * a.inputs, a.weight,
                       (own.channel * taps + tap) * a.inputs, 1, a.inputs);
    }
    ((Element *)a.y)[offset] = convert<Element>(sum);
}

DEVICE void direct_conv_input_grad(const Arguments &a)
{
    int64_t offset = (int64_t)blockIdx.x * THREADS + threadIdx.x,
            taps = a.window[0] * a.window[1] * a.window[2];
    if (offset >= a.count)
        return;
    Index own(offset, a.input, a.groups * a.inputs);
    Real sum = 0;
    for (int64_t tap = 0, group = own.channel / a.inputs; tap < taps; tap++) {
        int64_t pixel = output_pixel(a, own, Index(tap, a.window, 1));
        if (pixel >= 0)
            sum += dot(a.y, (pixel * a.groups + group) * a.outputs, a.weight,
                       (group * a.outputs * taps + tap) * a.inputs + own.channel % a.inputs, taps * a.inputs,
                       a.outputs);
    }
    ((Element *)a.x)[offset] = convert<Element>(sum);
}

// A warp takes each weight.
DEVICE void direct_conv_weight_grad(const Arguments &a)
{
    int64_t offset = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32;
    if (offset >= a.count)
        return;
    Index own(offset, a.window, a.inputs);
    int64_t group = own.outer / a.outputs, pixels = a.batch * a.output[0] * a.output[1] * a.output[2];
    Real sum = 0;
    for (int64_t output = threadIdx.x % 32; output < pixels; output += 32) {
        int64_t pixel = input_pixel(a, Index(output, a.output, 1), own);
        if (pixel >= 0)
            sum += dot(a.x, (pixel * a.groups + group) * a.inputs + own.channel, a.y,
                       output * a.groups * a.outputs + own.outer, 1, 1);
    }
    sum = warp_reduce<Sum>(sum);
    if (threadIdx.x % 32 == 0)
        ((Element *)a.weight)[offset] = convert<Element>(sum);
}
