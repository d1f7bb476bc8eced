// Convolutions in which each channel has a window of its own. A thread keeps the weights of LANES channels,
// or their gradients, in registers and walks over tiles of TALL x WIDE target pixels, so that each source
// pixel that it loads serves several products. With dilation, a tile's pixels lie that far apart, and so do
// its sources.
// sample: depthwise_conv THREADS=128 DTYPE=TY_BFLOAT16 LANES=4 CHANNELS=96 COLUMNS=24 HEIGHT=3 WIDTH=3 DOWN=1 ACROSS=1 SPACING=1 TALL=4 WIDE=4 BACKWARD=0 BLOCKS_PER_MULTIPROCESSOR=3
// sample: depthwise_conv THREADS=128 DTYPE=TY_FLOAT32 LANES=2 CHANNELS=70 COLUMNS=18 HEIGHT=5 WIDTH=5 DOWN=2 ACROSS=2 SPACING=1 TALL=4 WIDE=4 BACKWARD=1 BLOCKS_PER_MULTIPROCESSOR=3
// sample: depthwise_conv_partials THREADS=128 DTYPE=TY_FLOAT16 LANES=4 CHANNELS=512 COLUMNS=32 HEIGHT=1 WIDTH=4 DOWN=1 ACROSS=1 SPACING=8 TALL=1 WIDE=16 BACKWARD=0 BLOCKS_PER_MULTIPROCESSOR=3
#include "window.cuh"
#include "window_sums.cuh"

using Arguments = ty_depthwise_conv_arguments;

constexpr int TAPS = HEIGHT * WIDTH;
constexpr int TILES = THREADS / COLUMNS; // that a block takes at a time

// How a tile's targets and sources meet along one dimension. Backward, the targets are the input's pixels.
template <int WINDOW, int STRIDE, int TARGETS> struct Axis {
    static constexpr int BEHIND = BACKWARD ? (WINDOW - 1) / STRIDE : 0;
    static constexpr int SOURCES = BACKWARD ? BEHIND + TARGETS / STRIDE : (TARGETS - 1) * STRIDE + WINDOW;
    int target, source; // the first of each

    DEVICE Axis(int tile, int pad, int spacing)
    {
        int first = tile / spacing * spacing * TARGETS + tile % spacing;
        target = BACKWARD ? first - pad % STRIDE : first;
        source = BACKWARD ? first / STRIDE + pad / STRIDE - BEHIND * spacing : first * STRIDE - pad;
    }

    // The tap that joins them, if it is from 0 to WINDOW - 1.
    static DEVICE int tap(int target, int source)
    {
        return BACKWARD ? target - (source - BEHIND) * STRIDE : source - target * STRIDE;
    }
};

using Rows = Axis<HEIGHT, DOWN, TALL>;
using Columns = Axis<WIDTH, ACROSS, WIDE>;

struct Tile {
    Columns columns;
    Rows rows;
    int64_t image;

    DEVICE Tile(const Arguments &a, uint32_t number)
        : columns(peel(number, a.tiles_across), a.pad[1], SPACING),
          rows(peel(number, a.tiles_down), a.pad[0], a.row_spacing), image(number)
    {
    }

    // Calls visit(i, j, address) for each target inside the image.
    template <class Visit> DEVICE void each_target(const Arguments &a, int channel, Visit visit) const
    {
        EACH_OF (i, TALL) {
            int row = rows.target + i * a.row_spacing;
            Element *line = (Element *)a.target + channel +
                            ((image * a.target_size[0] + row) * a.target_size[1] + columns.target) * CHANNELS;
            EACH_OF (j, WIDE)
                if (is_below(row, a.target_size[0]) &
                    is_below(columns.target + j * SPACING, a.target_size[1]))
                    visit(i, j, line + (int64_t)j * SPACING * CHANNELS);
        }
    }

    // Calls visit(i, j, lane, tap, value) for each product of each target.
    template <class Visit> DEVICE void each_product(const Arguments &a, int channel, Visit visit) const
    {
        EACH_OF (r, Rows::SOURCES) {
            int row = rows.source + r * a.row_spacing;
            const Element *line =
                (const Element *)a.source + channel +
                ((image * a.source_size[0] + row) * a.source_size[1] + columns.source) * CHANNELS;
            EACH_OF (c, Columns::SOURCES) {
                vector<Element, LANES> value = {};
                if (is_below(row, a.source_size[0]) &
                    is_below(columns.source + c * SPACING, a.source_size[1]))
                    value = load_vector<LANES>(line + (int64_t)c * SPACING * CHANNELS);
                EACH_OF (i, TALL)
                    EACH_OF (j, WIDE) {
                        int down = Rows::tap(i, r), across = Columns::tap(j, c);
                        if (is_below(down, HEIGHT) && is_below(across, WIDTH))
                            EACH_OF (lane, LANES)
                                visit(i, j, lane, down * WIDTH + across, value.template as<float>(lane));
                    }
            }
        }
    }
};

DEVICE int first_channel()
{
    return (blockIdx.x * COLUMNS + threadIdx.x % COLUMNS) * LANES;
}

DEVICE uint32_t first_tile(const Arguments &a)
{
    bool works = threadIdx.x < TILES * COLUMNS && first_channel() < CHANNELS;
    return works ? blockIdx.y * TILES + threadIdx.x / COLUMNS : a.tiles;
}

// The result or, BACKWARD, the input's gradient.
DEVICE void depthwise_conv(const Arguments &a)
{
    int channel = first_channel();
    if (first_tile(a) >= a.tiles)
        return;
    float weight[TAPS][LANES], bias[LANES] = {};
    EACH_OF (i, TAPS) {
        vector<Element, LANES> run =
            load_vector<LANES>((const Element *)a.weight + channel * TAPS + i * LANES);
        EACH_OF (k, LANES)
            weight[(i * LANES + k) % TAPS][(i * LANES + k) / TAPS] = run.template as<float>(k);
    }
    if (!BACKWARD && a.bias)
        load(bias, (const Element *)a.bias + channel);
    for (uint32_t number = first_tile(a); number < a.tiles; number += gridDim.y * TILES) {
        Tile tile(a, number);
        float sum[TALL * WIDE][LANES];
        EACH_OF (i, TALL * WIDE * LANES)
            sum[i / LANES][i % LANES] = bias[i % LANES];
        tile.each_product(a, channel, [&](int i, int j, int lane, int tap, float value) {
            sum[i * WIDE + j][lane] += value * weight[tap][lane];
        });
        tile.each_target(a, channel,
                         [&](int i, int j, Element *address) { store(address, sum[i * WIDE + j]); });
    }
}

// The weight's gradient, by block. The targets are read: they hold the result's gradient.
DEVICE void depthwise_conv_partials(const Arguments &a)
{
    int channel = first_channel(), first = blockIdx.x * COLUMNS * LANES;
    float sum[LANES * TAPS] = {};
    for (uint32_t number = first_tile(a); number < a.tiles; number += gridDim.y * TILES) {
        Tile tile(a, number);
        vector<Element, LANES> grad[TALL * WIDE] = {};
        tile.each_target(a, channel, [&](int i, int j, Element *address) {
            grad[i * WIDE + j] = load_vector<LANES>(address);
        });
        tile.each_product(a, channel, [&](int i, int j, int lane, int tap, float value) {
            sum[lane * TAPS + tap] += value * grad[i * WIDE + j].template as<float>(lane);
        });
    }
    write_partials<COLUMNS>(a.partials + ((int64_t)blockIdx.y * CHANNELS + first) * TAPS, sum,
                            minimum(COLUMNS, (CHANNELS - first) / LANES));
}
