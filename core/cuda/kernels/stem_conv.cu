// Half-precision convolutions of up to four channels, on the tensor cores.
//
// A block takes tiles of 16 strips of 16 results in turn, TALL strips above each other, for WIDE outputs. It
// keeps the tile's input in shared memory with four channels to a pixel, so that one load gives a lane a
// whole tap.
// TURNED, the weight is that of the convolution the other way, whose gradients these then are.
//
// sample: stem_conv THREADS=256 DTYPE=TY_BFLOAT16 INPUTS=3 OUTPUTS=64 WIDE=64 HEIGHT=7 WIDTH=7 DOWN=2 ACROSS=2 TALL=16 TURNED=0 SPAN=1 BLOCKS_PER_MULTIPROCESSOR=2 OLDEST=80
// sample: stem_conv THREADS=256 DTYPE=TY_FLOAT16 INPUTS=1 OUTPUTS=24 WIDE=32 HEIGHT=1 WIDTH=10 DOWN=1 ACROSS=5 TALL=1 TURNED=1 SPAN=1 BLOCKS_PER_MULTIPROCESSOR=3 OLDEST=80
// sample: stem_conv_partials THREADS=128 DTYPE=TY_BFLOAT16 INPUTS=3 OUTPUTS=64 WIDE=64 HEIGHT=7 WIDTH=7 DOWN=2 ACROSS=2 TALL=16 TURNED=0 SPAN=2 BLOCKS_PER_MULTIPROCESSOR=2 OLDEST=80
// sample: stem_conv_partials THREADS=256 DTYPE=TY_BFLOAT16 INPUTS=4 OUTPUTS=72 WIDE=64 HEIGHT=3 WIDTH=3 DOWN=1 ACROSS=1 TALL=16 TURNED=0 SPAN=1 BLOCKS_PER_MULTIPROCESSOR=2 OLDEST=80
// sample: stem_conv_partials THREADS=256 DTYPE=TY_BFLOAT16 INPUTS=3 OUTPUTS=32 WIDE=32 HEIGHT=3 WIDTH=3 DOWN=2 ACROSS=2 TALL=16 TURNED=0 SPAN=1 BLOCKS_PER_MULTIPROCESSOR=3 OLDEST=80
#include "window.cuh"

#include "async_copy.cuh"
#include "tensor_cores.cuh"

using Arguments = ty_stem_conv_arguments;
using Pixel = vector<Element, 4>;

constexpr int STRIP = 16, STRIPS = 16, LONG = STRIPS / TALL * STRIP, TAPS = HEIGHT * WIDTH;
constexpr int ROW = (LONG - 1) * ACROSS + WIDTH,
              PIXELS = ((TALL - 1) * DOWN + HEIGHT) * ROW; // of a tile's input

struct Tile {
    int left, top;
    int64_t image;

    DEVICE Tile(const Arguments &a, uint32_t number)
        : left(peel(number, a.tiles_across) * LONG), top(peel(number, a.tiles_down) * TALL), image(number)
    {
    }

    // The outputs of one of its results, or null.
    DEVICE Element *result(const Arguments &a, int number) const
    {
        int row = top + number / LONG, column = left + number % LONG;
        return row < a.output[0] && column < a.output[1]
                   ? (Element *)a.y + ((image * a.output[0] + row) * a.output[1] + column) * OUTPUTS
                   : nullptr;
    }
};

// Where a result's window starts among the tile's pixels, and where a tap lies from there.
DEVICE int corner_of(int result)
{
    return result / LONG * DOWN * ROW + result % LONG * ACROSS;
}

DEVICE int place_of(int tap)
{
    return tap / WIDTH * ROW + tap % WIDTH;
}

DEVICE int weight_at(int output, int tap, int input)
{
    return TURNED ? (input * TAPS + TAPS - 1 - tap) * OUTPUTS + output
                  : (output * TAPS + tap) * INPUTS + input;
}

// A thread's share of a tile's input, on its way to shared memory.
struct Fetch {
    static constexpr int COUNT = (PIXELS + THREADS - 1) / THREADS;
    unsigned short bits[COUNT][4];

    DEVICE void start(const Arguments &a, Tile tile)
    {
        const unsigned short *image =
            (const unsigned short *)a.x + tile.image * a.input[0] * a.input[1] * INPUTS;
        EACH_OF (i, COUNT) {
            unsigned pixel = i * THREADS + threadIdx.x;
            int row = tile.top * DOWN - a.pad[0] + pixel / ROW,
                column = tile.left * ACROSS - a.pad[1] + pixel % ROW;
            bool is_inside = (pixel < PIXELS) & is_below(row, a.input[0]) & is_below(column, a.input[1]);
            const unsigned short *from = image + (row * a.input[1] + column) * INPUTS;
            EACH_OF (c, 4)
                bits[i][c] = c < INPUTS && is_inside ? from[c] : 0;
        }
    }

    DEVICE void finish(Pixel *pixels) const
    {
        EACH_OF (i, COUNT)
            if (i * THREADS + threadIdx.x < PIXELS)
                pixels[i * THREADS + threadIdx.x] = {
                    {bits[i][0] | (unsigned)bits[i][1] << 16, bits[i][2] | (unsigned)bits[i][3] << 16}};
    }
};

// ---- The result. A warp takes two strips, and a step of its sums four taps. ----

constexpr int STEPS = (TAPS + 3) / 4, EIGHTS = WIDE / 8;

// The output in a column of one of the eights, such that a lane ends up with runs of eight.
DEVICE int output_at(int eight, int column)
{
    return blockIdx.y * WIDE + eight / 4 * 32 + column / 2 * 8 + eight % 4 * 2 + column % 2;
}

// For each step, pair of eights and lane.
DEVICE void arrange_weights(const Arguments &a, vector<Element, 8> *weights)
{
#pragma unroll 1
    for (int i = threadIdx.x; i < STEPS * EIGHTS / 2 * 32; i += THREADS) {
        int tap = i / 32 / (EIGHTS / 2) * 4 + lane_part();
        float values[8] = {};
        EACH_OF (k, 8) {
            int output = output_at(i / 32 % (EIGHTS / 2) * 2 + k / 4, lane_line());
            if (k % 4 < INPUTS && tap < TAPS && output < OUTPUTS)
                values[k] = convert<float>(((const Element *)a.weight)[weight_at(output, tap, k % 4)]);
        }
        weights[i] = pack<Element>(values);
    }
}

DEVICE void stem_conv(const Arguments &a)
{
    __shared__ Pixel pixels[PIXELS];
    __shared__ vector<Element, 8> weights[STEPS * EIGHTS / 2 * 32];
    int first = threadIdx.x / 32 * 2 * STRIP + lane_line();
    Fetch fetch;
    fetch.start(a, Tile(a, blockIdx.x));
    arrange_weights(a, weights);
#pragma unroll 1
    for (uint32_t number = blockIdx.x; number < a.tiles; number += gridDim.x) {
        __syncthreads();
        fetch.finish(pixels);
        __syncthreads();
        if (number + gridDim.x < a.tiles)
            fetch.start(a, Tile(a, number + gridDim.x));
        float sums[4][WIDE / 32][8] = {}; // for each eighth result
#pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
            int tap = 4 * step + lane_part();
            Pixel x[4] = {};
            EACH_OF (r, 4)
                if (tap < TAPS)
                    x[r] = pixels[corner_of(first + 8 * r) + place_of(tap)];
            EACH_OF (pair, EIGHTS / 2) {
                vector<Element, 8> w = weights[(step * EIGHTS / 2 + pair) * 32 + threadIdx.x % 32];
                EACH_OF (k, 4) {
                    int r = k / 2 * 2, eight = 2 * pair + k % 2;
                    float *upper = sums[r][eight / 4] + eight % 4 * 2,
                          *lower = sums[r + 1][eight / 4] + eight % 4 * 2;
                    warp_mma<Element>(upper[0], upper[1], lower[0], lower[1],
                                      {x[r].part[0], x[r + 1].part[0], x[r].part[1], x[r + 1].part[1]},
                                      {w.part[k % 2 * 2], w.part[k % 2 * 2 + 1]});
                }
            }
        }
        Tile tile(a, number);
        EACH_OF (run, WIDE / 32) {
            int output = output_at(4 * run, 2 * lane_part());
            float bias[8] = {};
            EACH_OF (k, 8)
                if (a.bias && output < OUTPUTS)
                    bias[k] = convert<float>(((const Element *)a.bias)[output + k]);
            EACH_OF (r, 4) {
                Element *result = tile.result(a, first + 8 * r);
                EACH_OF (k, 8)
                    sums[r][run][k] += bias[k];
                if (result && output < OUTPUTS)
                    store(result + output, sums[r][run]);
            }
        }
    }
}

// ---- The weight's gradient. A warp takes SPAN groups of eight taps, and every SHARES-th strip. ----

constexpr int ABREAST = (TAPS + 8 * SPAN - 1) / (8 * SPAN), SHARES = THREADS / 32 / ABREAST; // warps

constexpr int UNROLLED = SPAN > 1 ? 4 : 1; // strips; fewer warps have more registers

// Where the gradient of a result's output lies in shared memory. Four results in a row fall into different
// banks.
DEVICE int gradient_at(int result, int output)
{
    return result * WIDE + (output ^ (WIDE == 64 ? result % 4 * 16 : (result & 2) * 8));
}

// The same half of two words.
DEVICE unsigned halves(unsigned first, unsigned second, int which)
{
    return __byte_perm(first, second, which ? 0x7632 : 0x5410);
}

DEVICE void stem_conv_partials(const Arguments &a)
{
    __shared__ Pixel pixels[PIXELS];
    __shared__ vector<Element, 8> room[STRIPS * STRIP * EIGHTS];
    Element *gradients = (Element *)room;
    int first_tap = threadIdx.x / 32 % ABREAST * 8 * SPAN, share = threadIdx.x / 32 / ABREAST, place[SPAN];
    EACH_OF (group, SPAN)
        place[group] = place_of(minimum(first_tap + 8 * group + lane_line(), TAPS - 1));
    float sums[EIGHTS][INPUTS][2 * SPAN] = {}; // for the lane's outputs, and two taps of each group
#pragma unroll 1
    for (uint32_t number = blockIdx.x; number < a.tiles; number += gridDim.x) {
        Tile tile(a, number);
        __syncthreads();
        for (int i = threadIdx.x; i < STRIPS * STRIP * EIGHTS; i += THREADS) {
            const Element *from = tile.result(a, i / EIGHTS);
            int output = blockIdx.y * WIDE + i % EIGHTS * 8;
            bool exists = from && output < OUTPUTS;
            start_copy(gradients + gradient_at(i / EIGHTS, i % EIGHTS * 8), exists ? from + output : a.y,
                       exists);
        }
        close_copy_group();
        Fetch fetch;
        fetch.start(a, tile);
        fetch.finish(pixels);
        wait_for_copy_groups<0>();
        __syncthreads();
#pragma unroll UNROLLED
        for (int strip = share; strip < STRIPS; strip += SHARES) {
            Pixel x[SPAN][4];
            vector<Element, EIGHTS> g[4];
            EACH_OF (i, 4) {
                int result = strip * STRIP + 4 * i + lane_part();
                EACH_OF (group, SPAN)
                    x[group][i] = pixels[corner_of(result) + place[group]];
                g[i] = load_vector<EIGHTS>(gradients + gradient_at(result, lane_line() * EIGHTS));
            }
            EACH_OF (m, EIGHTS / 2)
                EACH_OF (k, SPAN * INPUTS) {
                    int group = k / INPUTS, c = k % INPUTS;
                    float *upper = sums[2 * m][c] + 2 * group, *lower = sums[2 * m + 1][c] + 2 * group;
                    const Pixel *own = x[group];
                    warp_mma<Element>(
                        upper[0], upper[1], lower[0], lower[1],
                        {halves(g[0].part[m], g[1].part[m], 0), halves(g[0].part[m], g[1].part[m], 1),
                         halves(g[2].part[m], g[3].part[m], 0), halves(g[2].part[m], g[3].part[m], 1)},
                        {halves(own[0].part[c / 2], own[1].part[c / 2], c % 2),
                         halves(own[2].part[c / 2], own[3].part[c / 2], c % 2)});
                }
        }
    }
    float *partial = a.partials + (blockIdx.x * SHARES + share) * OUTPUTS * TAPS * INPUTS;
    EACH_OF (i, EIGHTS)
        EACH_OF (k, 2 * SPAN) {
            int output = blockIdx.y * WIDE + lane_line() * EIGHTS + i,
                tap = first_tap + k / 2 * 8 + 2 * lane_part() + k % 2;
            EACH_OF (c, INPUTS)
                if (output < OUTPUTS && tap < TAPS)
                    partial[weight_at(output, tap, c)] = sums[i][c][k];
        }
}
