// Pooling. A thread writes LANES channels of one pixel; the gradient gathers, so it needs no atomics.
// CHOICE is the dtype of a maximum's choices, which go unrecorded if their address is null; 0 for an average.
// sample: pool THREADS=256 DTYPE=TY_BFLOAT16 LANES=8 CHOICE=TY_UINT8 ADAPTIVE=0 W0=1 W1=3 W2=3 S0=1 S1=2 S2=2 D0=1 D1=1 D2=1
// sample: pool_grad THREADS=256 DTYPE=TY_FLOAT32 LANES=4 CHOICE=TY_INT32 ADAPTIVE=0 W0=2 W1=3 W2=3 S0=1 S1=2 S2=2 D0=1 D1=2 D2=1
// sample: pool THREADS=256 DTYPE=TY_FLOAT64 LANES=1 CHOICE=0 ADAPTIVE=1 W0=1 W1=1 W2=1 S0=1 S1=1 S2=1 D0=1 D1=1 D2=1
// sample: pool_grad THREADS=256 DTYPE=TY_FLOAT16 LANES=2 CHOICE=0 ADAPTIVE=1 W0=1 W1=1 W2=1 S0=1 S1=1 S2=1 D0=1 D1=1 D2=1
// sample: max_pool_grad THREADS=256 DTYPE=TY_BFLOAT16 LANES=8 CHOICE=TY_UINT8 ADAPTIVE=0 W0=1 W1=3 W2=3 S0=1 S1=2 S2=2 D0=1 D1=1 D2=1
#include "window.cuh"

// Wide choices need more registers than the compiler would take by itself.
#define BLOCKS_PER_MULTIPROCESSOR (CHOICE == TY_INT32 ? 4 : 0)

constexpr bool MAXIMUM = CHOICE != 0;
using Choice = element_of<MAXIMUM ? CHOICE : TY_UINT8>;

struct Range {
    int first, count;
};

// One spatial dimension.
template <int D, int WINDOW, int STRIDE, int DILATION> struct Axis {
    int inputs, outputs, pad;

    DEVICE Axis(const ty_pool_arguments &a)
        : inputs(a.input[D].value), outputs(a.output[D].value), pad(a.pad[D])
    {
    }

    static DEVICE Range scaled(int64_t i, int from, int to)
    {
        int first = i * to / from;
        return {first, (int)(((i + 1) * to + from - 1) / from) - first};
    }

    // The taps of an output, padding included.
    DEVICE Range window(int output) const
    {
        return ADAPTIVE ? scaled(output, outputs, inputs) : Range{output * STRIDE - pad, WINDOW};
    }

    static DEVICE int input_at(Range window, int tap)
    {
        return window.first + tap * DILATION;
    }

    // Outputs among which are all whose windows hold the input.
    DEVICE Range holders(int input) const
    {
        constexpr int MOST = (WINDOW - 1) * DILATION / STRIDE + 1;
        return ADAPTIVE ? scaled(input, inputs, outputs)
                        : Range{(int)((unsigned)(input + pad) / STRIDE) - MOST + 1, MOST};
    }

    // Which tap of the output the input is, or -1.
    DEVICE int tap_of(int input, int output) const
    {
        Range taps = window(output);
        unsigned distance = input - taps.first;
        return is_below(output, outputs) && distance % DILATION == 0 &&
                       distance / DILATION < (unsigned)taps.count
                   ? (int)(distance / DILATION)
                   : -1;
    }

    // How many taps an average divides by.
    DEVICE Real counted(int output, bool count_padding) const
    {
        Range taps = window(output);
        int margin = count_padding ? pad : 0;
        return minimum(taps.first + taps.count, inputs + margin) - maximum(taps.first, -margin);
    }
};

struct Place {
    Axis<0, W0, S0, D0> depth;
    Axis<1, W1, S1, D1> height;
    Axis<2, W2, S2, D2> width;
    int64_t offset; // of this thread's elements in what is written
    int channels, channel, image, z, y, x;

    DEVICE Place(const ty_pool_arguments &a, uint32_t index, const ty_divisor (&size)[3])
        : depth(a), height(a), width(a)
    {
        offset = (int64_t)index * LANES;
        channels = a.vectors.value * LANES;
        channel = peel(index, a.vectors) * LANES;
        x = peel(index, size[2]), y = peel(index, size[1]), z = peel(index, size[0]);
        image = index;
    }

    // The offset of this thread's channels at another pixel of its image, in a tensor of `size`.
    DEVICE int64_t at(const ty_divisor (&size)[3], int layer, int row, int column) const
    {
        return (int64_t)(((image * size[0].value + layer) * size[1].value + row) * size[2].value + column) *
                   channels +
               channel;
    }

    DEVICE Real divisor(const ty_pool_arguments &a, int layer, int row, int column) const
    {
        bool padded = a.count_padding;
        return a.divisor ? (Real)a.divisor
                         : depth.counted(layer, padded) * height.counted(row, padded) *
                               width.counted(column, padded);
    }
};

DEVICE void pool(const ty_pool_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= a.count)
        return;
    Place p(a, index, a.output);
    Range layers = p.depth.window(p.z), rows = p.height.window(p.y), columns = p.width.window(p.x);
    Real result[LANES] = {};
    int choice[LANES] = {}, tap = 0;
    bool started = false;
    for (int i = 0; i < layers.count; i++)
        for (int j = 0; j < rows.count; j++)
            for (int k = 0; k < columns.count; k++, tap++) {
                int z = p.depth.input_at(layers, i), y = p.height.input_at(rows, j),
                    x = p.width.input_at(columns, k);
                bool inside = is_below(z, p.depth.inputs) && is_below(y, p.height.inputs) &&
                              is_below(x, p.width.inputs);
                Real value[LANES]; // loaded without a branch, so that a window's loads overlap
                load(value, (const Element *)a.image + (inside ? p.at(a.input, z, y, x) : 0));
#pragma unroll
                for (int lane = 0; lane < LANES; lane++) {
                    if constexpr (MAXIMUM) {
                        bool better =
                            inside & (!started | (value[lane] > result[lane]) | (value[lane] != value[lane]));
                        result[lane] = better ? value[lane] : result[lane];
                        choice[lane] = better ? tap : choice[lane];
                    } else {
                        result[lane] += inside ? value[lane] : 0;
                    }
                }
                started |= inside;
            }
    if constexpr (!MAXIMUM) {
        Real divisor = p.divisor(a, p.z, p.y, p.x);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            result[lane] /= divisor;
    }
    store((Element *)a.pooled + p.offset, result);
    if (MAXIMUM && a.choice)
        store((Choice *)a.choice + p.offset, choice);
}

DEVICE void pool_grad(const ty_pool_arguments &a)
{
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= a.count)
        return;
    Place p(a, index, a.input);
    Range layers = p.depth.holders(p.z), rows = p.height.holders(p.y), columns = p.width.holders(p.x);
    Real sum[LANES] = {};
    for (int i = 0; i < layers.count; i++)
        for (int j = 0; j < rows.count; j++)
            for (int k = 0; k < columns.count; k++) {
                int z = layers.first + i, y = rows.first + j, x = columns.first + k;
                int layer = p.depth.tap_of(p.z, z), row = p.height.tap_of(p.y, y),
                    column = p.width.tap_of(p.x, x);
                bool holds = (layer | row | column) >= 0;
                int64_t from = holds ? p.at(a.output, z, y, x) : 0;
                Real grad[LANES];
                load(grad, (const Element *)a.pooled + from);
                if constexpr (MAXIMUM) {
                    int choice[LANES],
                        tap = holds ? (layer * p.height.window(y).count + row) * p.width.window(x).count +
                                          column
                                    : -1;
                    load(choice, (const Choice *)a.choice + from);
#pragma unroll
                    for (int lane = 0; lane < LANES; lane++)
                        if (choice[lane] == tap)
                            sum[lane] += grad[lane];
                } else if (holds) {
                    Real share = 1 / p.divisor(a, z, y, x);
#pragma unroll
                    for (int lane = 0; lane < LANES; lane++)
                        sum[lane] += grad[lane] * share;
                }
            }
    store((Element *)a.image + p.offset, sum);
}

// The same for a maximum over small, undilated windows of flat images. A thread writes one stride's worth of
// padded pixels, which share their windows and have fixed places in them.
DEVICE void max_pool_grad(const ty_pool_arguments &a)
{
    constexpr int DOWN = (W1 - 1) / S1 + 1, ACROSS = (W2 - 1) / S2 + 1; // windows
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= a.count)
        return;
    Place p(a, index, a.cells);
    Real sum[S1][S2][LANES] = {};
#pragma unroll
    for (int back = 0; back < DOWN * ACROSS; back++) {
        int up = DOWN - 1 - back / ACROSS, left = ACROSS - 1 - back % ACROSS;
        bool exists = is_below(p.y - up, p.height.outputs) & is_below(p.x - left, p.width.outputs);
        int64_t from = exists ? p.at(a.output, 0, p.y - up, p.x - left) : 0;
        Real grad[LANES];
        int choice[LANES];
        load(grad, (const Element *)a.pooled + from);
        load(choice, (const Choice *)a.choice + from);
#pragma unroll
        for (int i = 0; i < S1 * S2 * LANES; i++) {
            int y = i / LANES / S2, x = i / LANES % S2, lane = i % LANES;
            int row = up * S1 + y, column = left * S2 + x;
            if (row < W1 && column < W2 && choice[lane] == (exists ? row * W2 + column : -1))
                sum[y][x][lane] += grad[lane];
        }
    }
#pragma unroll
    for (int i = 0; i < S1 * S2; i++) {
        int y = p.y * S1 + i / S2 - p.height.pad, x = p.x * S2 + i % S2 - p.width.pad;
        if (is_below(y, p.height.inputs) && is_below(x, p.width.inputs))
            store((Element *)a.image + p.at(a.input, 0, y, x), sum[i / S2][i % S2]);
    }
}
