// Convolutions with too few channels to fill cuDNN's tiles, as matmuls of tiles, for one set of sizes.
// The names are those of the forward pass; TURNED makes narrow_conv the input's gradient, for a stride of 1.
//
// sample: narrow_conv THREADS=64 DTYPE=TY_FLOAT32 IMAGES=128 INPUTS=32 IN_H=14 IN_W=14 OUTPUTS=64 OUT_H=14 OUT_W=14 WINDOW_H=3 WINDOW_W=3 STRIDE_H=1 STRIDE_W=1 PAD_H=1 PAD_W=1 TURNED=0
// sample: narrow_conv THREADS=96 DTYPE=TY_BFLOAT16 IMAGES=128 INPUTS=32 IN_H=14 IN_W=14 OUTPUTS=64 OUT_H=14 OUT_W=14 WINDOW_H=3 WINDOW_W=3 STRIDE_H=1 STRIDE_W=1 PAD_H=1 PAD_W=1 TURNED=1
// sample: narrow_conv_partials THREADS=192 DTYPE=TY_BFLOAT16 IMAGES=256 INPUTS=12 IN_H=115 IN_W=115 OUTPUTS=64 OUT_H=112 OUT_W=112 WINDOW_H=4 WINDOW_W=4 STRIDE_H=1 STRIDE_W=1 PAD_H=0 PAD_W=0 TURNED=0
// sample: narrow_conv_partials THREADS=288 DTYPE=TY_FLOAT32 IMAGES=128 INPUTS=32 IN_H=14 IN_W=14 OUTPUTS=64 OUT_H=14 OUT_W=14 WINDOW_H=3 WINDOW_W=3 STRIDE_H=1 STRIDE_W=1 PAD_H=1 PAD_W=1 TURNED=0
#include "window.cuh"

#include "tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR (384 / THREADS)

using Arguments = ty_narrow_conv_arguments;

constexpr int EACH = Factor<Element>::EACH, DEPTH = Factor<Element>::DEPTH;
constexpr int TAPS = WINDOW_H * WINDOW_W, PATCH = TAPS * INPUTS;

// ---- The output, or the input's gradient. A block writes WIDE tiles of channels at TILE pixels, and its
// warps share the sums. ----

constexpr int READ = TURNED ? OUTPUTS : INPUTS, WRITTEN = TURNED ? INPUTS : OUTPUTS;
constexpr int FROM_H = TURNED ? OUT_H : IN_H, FROM_W = TURNED ? OUT_W : IN_W;
constexpr int TO_H = TURNED ? IN_H : OUT_H, TO_W = TURNED ? IN_W : OUT_W;
constexpr int WIDE = WRITTEN > TILE ? 2 : 1, STEPS = TAPS * READ / DEPTH;

// Where the windows of a lane's four pixels start.
struct Windows {
    const Element *corner[4];
    int top[4], left[4];

    DEVICE Windows(const Arguments &a, unsigned first)
    {
        EACH_OF (r, 4) {
            unsigned pixel = minimum(first + r, IMAGES * TO_H * TO_W - 1U);
            top[r] = pixel / TO_W % TO_H * STRIDE_H + (TURNED ? PAD_H : -PAD_H);
            left[r] = pixel % TO_W * STRIDE_W + (TURNED ? PAD_W : -PAD_W);
            int place = ((int)(pixel / (TO_H * TO_W)) * FROM_H + top[r]) * FROM_W + left[r];
            corner[r] = (const Element *)(TURNED ? a.y : a.x) + (place * READ + lane_part() * EACH);
        }
    }

    DEVICE Factor<Element> load(unsigned step) const
    {
        int tap = step * DEPTH / READ, channel = step * DEPTH % READ;
        int down = tap / WINDOW_W * (TURNED ? -1 : 1), across = tap % WINDOW_W * (TURNED ? -1 : 1);
        Factor<Element> tile;
        EACH_OF (r, 4) {
            bool inside = is_below(top[r] + down, FROM_H) & is_below(left[r] + across, FROM_W);
            tile.row[r] =
                load_some<EACH, EACH>(corner[r] + ((down * FROM_W + across) * READ + channel), inside);
        }
        return tile;
    }
};

DEVICE auto load_weights(const Arguments &a, int first, unsigned step)
{
    const Element *weight = (const Element *)a.weight;
    int count = WRITTEN % (WIDE * TILE) ? WRITTEN - first : TILE, k = step * DEPTH;
    if constexpr (TURNED)
        return load_columns<4>(weight + first + (k % READ * PATCH + k / READ * INPUTS), PATCH, count, DEPTH);
    else
        return load_rows<EACH>(weight + first * PATCH + k, PATCH, count, DEPTH);
}

DEVICE void narrow_conv(const Arguments &a)
{
    constexpr int WARPS = THREADS / 32;
    __shared__ vector<float, 4> shares[WARPS][4 * WIDE][2][32];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int pixel = blockIdx.x * TILE + 4 * lane_line(), first = blockIdx.y * WIDE * TILE;
    Windows windows(a, pixel);
    Sums sums[WIDE] = {};
#pragma unroll 1
    for (int step = warp; step < STEPS; step += WARPS) {
        Factor<Element> patches = windows.load(step);
        EACH_OF (w, WIDE)
            multiply_add(sums[w], patches, as_factor(load_weights(a, first + w * TILE, step)));
    }
    EACH_OF (i, 32 * WIDE)
        shares[warp][i / 8][i % 8 / 4][lane].part[i % 4] = sums[i / 32].row[i / 8 % 4][i % 8];
    __syncthreads();
    for (int i = warp; i < 4 * WIDE; i += WARPS) {
        float total[8] = {};
        EACH_OF (k, 8 * WARPS)
            total[k % 8] += shares[k / 8][i][k % 8 / 4][lane][k % 4];
        int row = pixel + i % 4, channel = first + i / 4 * TILE + 8 * lane_part();
        if (row < IMAGES * TO_H * TO_W && channel < WRITTEN)
            store((Element *)(TURNED ? a.x : a.y) + (row * WRITTEN + channel), total);
    }
}

// ---- The weight's gradient. A block takes a run of pixels, and a warp one tile of the patch for DOWN tiles
// of outputs. Neighbouring lanes load neighbouring pixels. ----

constexpr int PIXELS = IMAGES * OUT_H * OUT_W, DOWN = OUTPUTS > TILE ? 2 : 1;
constexpr int PATCH_TILES = (PATCH + TILE - 1) / TILE;
// Otherwise the last tile of outputs is partial, or a block has spare warps, whose outputs lie past the end.
constexpr bool ALL_OUTPUTS_EXIST =
    OUTPUTS % (DOWN * TILE) == 0 && PATCH_TILES * (OUTPUTS / (DOWN * TILE)) % (THREADS / 32) == 0;
constexpr bool PAIRED = DOWN == 2 && is_half<Element>; // one load serves both tiles of outputs
constexpr bool PADDED = PAD_H || PAD_W || (OUT_H - 1) * STRIDE_H + WINDOW_H > IN_H ||
                        (OUT_W - 1) * STRIDE_W + WINDOW_W > IN_W;

// What a lane loads of each pixel.
struct Share {
    int element, output; // the first of its four in the patch, and of its warp's outputs
    int down, across, offset;

    DEVICE Share(int warp)
        : element(warp % PATCH_TILES * TILE + 4 * lane_line()), output(warp / PATCH_TILES * DOWN * TILE)
    {
        int tap = minimum(element / INPUTS, TAPS - 1);
        down = tap / WINDOW_W - PAD_H;
        across = tap % WINDOW_W - PAD_W;
        offset = (down * IN_W + across) * INPUTS + element % INPUTS;
    }

    DEVICE int first_output(int tile) const
    {
        return output + (PAIRED ? 8 * lane_line() + 4 * tile : TILE * tile + 4 * lane_line());
    }
};

// DEPTH pixels.
struct Stretch {
    Columns<Element> patches, gradients[DOWN];

    DEVICE void load(const Arguments &a, const Share &share, unsigned first)
    {
        EACH_OF (c, EACH) {
            unsigned pixel = first + 4 * c + lane_part(), row = pixel / OUT_W,
                     image = pixel / (OUT_H * OUT_W);
            int y = (row - image * OUT_H) * STRIDE_H, x = (pixel - row * OUT_W) * STRIDE_W;
            bool exists = PIXELS % DEPTH == 0 || pixel < PIXELS;
            bool inside = !PADDED || (is_below(y + share.down, IN_H) & is_below(x + share.across, IN_W));
            int place = ((image * IN_H + y) * IN_W + x) * INPUTS + share.offset;
            patches.column[c] = load_some<4, 4>((const Element *)a.x + place, exists & inside);
            const Element *from = (const Element *)a.y + (first + lane_part()) * OUTPUTS + 4 * c * OUTPUTS;
            EACH_OF (tile, DOWN) {
                int output = share.first_output(PAIRED ? 0 : tile);
                bool wanted = exists & (ALL_OUTPUTS_EXIST || output < OUTPUTS);
                if constexpr (PAIRED) {
                    vector<Element, 8> both = load_some<8, 8>(from + output, wanted);
                    gradients[tile].column[c] = {{both.part[2 * tile], both.part[2 * tile + 1]}};
                } else {
                    gradients[tile].column[c] = load_some<4, 4>(from + output, wanted);
                }
            }
        }
    }

    DEVICE void add_to(Sums (&sums)[DOWN]) const
    {
        EACH_OF (tile, DOWN)
            multiply_add(sums[tile], as_factor(gradients[tile]), as_factor(patches));
    }
};

// Registers cannot hold enough loads to cover the way from memory.
DEVICE void prefetch_stretch(const Arguments &a, unsigned first)
{
    constexpr int LINE = 128 / sizeof(Element), LINES = (DEPTH * OUTPUTS + LINE - 1) / LINE;
    unsigned pixel = first + (threadIdx.x < LINES ? threadIdx.x * LINE / OUTPUTS : threadIdx.x % DEPTH);
    unsigned y = minimum(pixel / OUT_W % OUT_H * STRIDE_H + WINDOW_H - 1 - PAD_H, IN_H - 1U);
    unsigned x = minimum(pixel % OUT_W * STRIDE_W, IN_W - 1U);
    if (pixel < PIXELS && threadIdx.x < LINES + DEPTH)
        prefetch(threadIdx.x < LINES
                     ? (const Element *)a.y + (first * OUTPUTS + threadIdx.x * LINE)
                     : (const Element *)a.x + ((pixel / (OUT_H * OUT_W) * IN_H + y) * IN_W + x) * INPUTS);
}

DEVICE void narrow_conv_partials(const Arguments &a)
{
    Share share(blockIdx.y * (THREADS / 32) + threadIdx.x / 32);
    int first = blockIdx.x * a.run, end = minimum(first + a.run, PIXELS);
    Sums sums[DOWN] = {};
#pragma unroll 1
    for (; first < end; first += DEPTH) {
        Stretch stretch;
        stretch.load(a, share, first);
        if (PIXELS * OUTPUTS >= 1 << 23)
            prefetch_stretch(a, first + 4 * DEPTH);
        stretch.add_to(sums);
    }
    int element = share.element - 4 * lane_line() + 8 * lane_part();
    EACH_OF (i, 8 * DOWN) {
        int output = share.first_output(i / 8) + i / 2 % 4, column = i % 2 * 4;
        const float *from = sums[i / 8].row[i / 2 % 4] + column,
                    quad[4] = {from[0], from[1], from[2], from[3]};
        if (output < OUTPUTS && element + column < PATCH)
            store(a.partials + ((blockIdx.x * OUTPUTS + output) * PATCH + element + column), quad);
    }
}
