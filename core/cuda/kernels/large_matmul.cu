// Large half-precision matmuls, and sums of TERMS of them, with an epilogue, for compute capability 9.0.
//
// One thread of a block streams the factors into shared memory, sharing b with the other block of its
// cluster. Two groups of warps take tiles in turn, so that one works through its epilogue while the other
// multiplies. If PAIRED they take neighbouring tiles at once and share a, which suits long sums.
// B_ROWS has a bit for each term whose b's transpose is row-major, and RESCALED for each that needs
// `rescale`. SLICES has two for each: how many of a step's four slices a very short term leaves out.
// The copy engine moves the epilogue's operands numbered INPUT_0 to OUTPUT_1, where those are not -1; an
// output takes over its input's boxes. Threads load and store the rest themselves.
// SUMS is 1 for an output that sums columns, 2 for the moments of `out`, or 3 for TOTALS outputs that sum
// columns, numbered from FIRST_TOTAL. From 2 on, the grid keeps each block in the same columns.
//
// samples: spec/cuda/fused_matmuls.lua
#include "large_matmul.h"

#include "hopper.cuh"
#include "programs.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 1

using Element = element_of<DTYPE>;
using Arguments = ty_large_matmul_arguments;

constexpr int TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, STRIP = TY_LARGE_STRIP;
constexpr int HALF_BYTES = TILE / 2 * 128, STAGE_BYTES = (4 + 2 * PAIRED) * HALF_BYTES,
              BOX_BYTES = STRIP * 128;
constexpr int INPUTS = (INPUT_0 >= 0) + (INPUT_1 >= 0), OUTPUTS = (OUTPUT_0 >= 0) + (OUTPUT_1 >= 0);
// A warp has room for SLOTS of its four places in a tile at once, with SLOT_BOXES boxes in each.
constexpr int STAGES = PAIRED ? 4 : 5, WARP_BOXES = PAIRED ? 2 : 4;
constexpr int SLOT_BOXES = INPUTS > OUTPUTS ? INPUTS : OUTPUTS, SLOTS = WARP_BOXES / SLOT_BOXES;

// The stages, each a's two halves and then b's; the boxes of eight warps; the barriers.
struct Shared {
    unsigned start = (shared_address(dynamic_shared()) + 1023) & ~1023;

    DEVICE unsigned half(int step, int i) const
    {
        return start + step % STAGES * STAGE_BYTES + i * HALF_BYTES;
    }

    DEVICE unsigned boxes(int warp, int place) const
    {
        return start + STAGES * STAGE_BYTES + (WARP_BOXES * warp + place % SLOTS * SLOT_BOXES) * BOX_BYTES;
    }

    DEVICE Barrier filled(int step) const
    {
        return {boxes(8, 0) + step % STAGES * 8};
    }

    DEVICE Barrier emptied(int step) const
    {
        return {boxes(8, 0) + (STAGES + step % STAGES) * 8};
    }

    DEVICE Barrier boxed_inputs(int warp, int place) const
    {
        return {boxes(8, 0) + (2 * STAGES + 4 * warp + place % SLOTS) * 8};
    }

    // The whole warp calls it, when it has finished with the step's factors.
    DEVICE void release(int step) const
    {
        if (threadIdx.x % 32 < 2)
            emptied(step).arrive_in_block(threadIdx.x % 32);
    }
};

// The block's tile, or pair, number `turn`. That of the cluster's other block is next to it in the same
// columns. Clusters go down a band of rows before they go across, so that both factors stay in the cache.
struct Tile {
    int row, column;
    bool exists;

    DEVICE Tile(const Arguments &a, int turn, int group = 0)
    {
        constexpr unsigned WIDTH = TILE << PAIRED, BAND = SUMS >= 2 ? 1 : 8;
        unsigned down = (a.rows + 2 * TILE - 1) / (2 * TILE), across = (a.columns + WIDTH - 1) / WIDTH;
        unsigned number = blockIdx.x + turn * gridDim.x, top = number / (BAND * across) * BAND;
        exists = number < down * across;
        unsigned height = exists ? min(BAND, down - top) : 1, within = number - top * across;
        row = ((top + within % height) * 2 + blockIdx.z) * TILE;
        column = within / height * WIDTH + PAIRED * group * TILE;
    }
};

DEVICE void stream_factors(const Arguments &a, Shared shared)
{
    for (int turn = 0, step = 0;; turn++) {
        Tile tile(a, turn);
        if (!tile.exists)
            return;
#pragma unroll 1
        for (int term = 0; term < TERMS; term++)
            for (int k = 0; k < a.length[term]; k += LINE, step++) {
                shared.emptied(step).wait(step / STAGES - 1);
                shared.filled(step).arrive_expecting(STAGE_BYTES);
                load_box(shared.half(step, 0), &a.a[term], k, tile.row, shared.filled(step));
                EACH_OF (i, 1 + PAIRED) {
                    int half = (blockIdx.z << PAIRED) + i, column = tile.column + half * LINE;
                    bool by_rows = B_ROWS >> term & 1;
                    load_box_twice(shared.half(step, 2 + half), &a.b[term], by_rows ? k : column,
                                   by_rows ? column : k, shared.filled(step));
                }
            }
    }
}

// Each warp has a strip of the tile's upper half and one of the lower.
using Sums = float[2][64];

// Adds the terms from TERM on, which start at `step`. The tile's first step was `first`.
template <int TERM>
DEVICE void multiply(const Arguments &arguments, Sums &sums, Shared shared, int group, int first, int step)
{
    constexpr bool BY_ROWS = B_ROWS >> TERM & 1;
#pragma unroll 1
    for (int k = 0; k < arguments.length[TERM]; k += LINE, step++) {
        shared.filled(step).wait(step / STAGES);
        uint64_t a = describe_factor(shared.half(step, 0), 16);
        uint64_t b = describe_factor(shared.half(step, 2 + 2 * PAIRED * group), BY_ROWS ? 16 : HALF_BYTES);
        open_wgmmas();
        EACH_OF (i, 8 - 2 * (SLICES >> 2 * TERM & 3))
            start_wgmma<Element, !BY_ROWS>(sums[i % 2], a + (i % 2 * HALF_BYTES + i / 2 * 32) / 16,
                                           b + i / 2 * (BY_ROWS ? 32 : 16 * 128) / 16, i > 1 || step > first);
        close_wgmmas();
        if (PAIRED) { // the other group keeps the tensor cores busy
            finish_wgmmas(sums);
            shared.release(step);
        } else if (step > first) {
            shared.release(step - 1);
        }
    }
    if constexpr (RESCALED >> TERM & 1) {
        finish_wgmmas(sums);
        EACH_OF (i, 128)
            sums[i / 64][i % 64] *= arguments.rescale[TERM];
    }
    if constexpr (TERM + 1 < TERMS)
        multiply<TERM + 1>(arguments, sums, shared, group, first, step);
}

// ---- The epilogue. A warp's place i is in half i % 2 of the rows and half i / 2 of the columns. ----

// A lane has 32 results in each box, 8 in each square; `e` numbers them through the tile.
DEVICE int row_of(int e)
{
    return e / 32 % 2 * TILE / 2 + e / 2 % 2 * 8 + threadIdx.x % 32 / 4;
}

DEVICE int column_of(int e)
{
    return e / 64 * LINE + e % 32 / 4 * 8 + threadIdx.x % 4 * 2 + e % 2;
}

// Where a warp's part of a tile starts.
struct Corner {
    const Arguments &a;
    int row, column;

    DEVICE bool has_row(int e) const
    {
        return row + row_of(e) < a.rows;
    }

    // How many columns from this one on exist.
    DEVICE int columns_from(int e) const
    {
        return a.columns - column - column_of(e);
    }

    template <class O> DEVICE auto address(int e) const
    {
        return O::at(a.operand, row + row_of(e), column + column_of(e));
    }
};

template <class O> struct Input : O {
    using T = typename O::Element;
    static constexpr bool IS_BOXED = O::NUMBER == INPUT_0 || O::NUMBER == INPUT_1;
    static constexpr bool IS_BIAS = !O::DOWN && O::ALIGNED && sizeof(T) == 2; // held for the whole tile
    // The totals leave too few registers for more than a square's share of a vector.
    static constexpr bool BY_SQUARES = SUMS == 3 && !O::DOWN && !IS_BIAS && O::ALIGNED;
    static constexpr int EACH = O::ALIGNED ? 2 : 1, HEIGHT = O::DOWN ? 2 : 1,
                         WIDTH = IS_BIAS      ? 16
                                 : BY_SQUARES ? 2
                                 : O::ALIGNED ? 8
                                              : 1;
    vector<T, EACH> pair[HEIGHT][WIDTH];
    vector<T, 8> square;

    // From element `first` on.
    DEVICE void load(Corner corner, int first)
    {
        EACH_OF (down, HEIGHT) {
            const T *from = corner.address<O>(first + 2 * down);
            int count = O::DOWN && !corner.has_row(first + 2 * down) ? 0
                        : O::ALIGNED                                 ? corner.columns_from(first)
                                                                     : 1;
            EACH_OF (i, WIDTH) {
                pair[down][i] = {};
                if (8 * i < count)
                    pair[down][i] = load_vector<EACH>(from + 8 * i);
            }
        }
    }

    DEVICE void start_tile(Corner corner)
    {
        int row = corner.row + threadIdx.x % 32 / STRIP * TILE / 2 + threadIdx.x % STRIP;
        if (IS_BIAS)
            load(corner, 0);
        else if (!IS_BOXED && O::DOWN && O::ALIGNED)
            EACH_OF (line, (int)sizeof(T))
                if (row < corner.a.rows && corner.column + line * 128 / (int)sizeof(T) < corner.a.columns)
                    prefetch(O::at(corner.a.operand, row, corner.column + line * 128 / sizeof(T)));
    }

    DEVICE void start_box(Corner corner, int i)
    {
        if (!IS_BIAS && !IS_BOXED && !BY_SQUARES)
            load(corner, 32 * i);
    }

    DEVICE void start_square(Corner corner, unsigned box, int first)
    {
        if constexpr (IS_BOXED)
            square = read_square<T>(box + (O::NUMBER == INPUT_1) * BOX_BYTES, first % 32 / 8);
        if (BY_SQUARES)
            load(corner, first);
    }

    template <class To> DEVICE To as(int e) const
    {
        if constexpr (IS_BOXED)
            return square.template as<To>(e % 8);
        else
            return pair[e / 2 % HEIGHT][(e / 64 * 8 + e % 32 / 4) % WIDTH].template as<To>(e % EACH);
    }
};

// Each of a row's four lanes loads a word of its bits.
template <int NUMBER, int ALIGNED, bool EARLY>
struct Input<Operand<NUMBER, Bit, ALIGNED, true, EARLY, false>> {
    unsigned own[4], of_box[2][2];

    DEVICE void start_tile(Corner corner)
    {
        const ty_program_operand &bits = corner.a.operand[NUMBER];
        int column = corner.column + threadIdx.x % 4 * 32;
        EACH_OF (r, 4) {
            int e = r / 2 * 32 + r % 2 * 2;
            own[r] = 0;
            if (corner.has_row(e) && column < corner.a.columns)
                own[r] = *(const unsigned *)((const char *)bits.data + (corner.row + row_of(e)) * bits.down +
                                             column / 8);
        }
    }

    DEVICE void start_box(Corner, int i)
    {
        EACH_OF (k, 4)
            of_box[k / 2][k % 2] =
                __shfl_sync(ALL_LANES, own[i % 2 * 2 + k / 2], i / 2 * 2 + k % 2, 4) >> threadIdx.x % 4 * 2;
    }

    DEVICE void start_square(Corner, unsigned, int)
    {
    }

    template <class To> DEVICE To as(int e) const
    {
        return of_box[e / 2 % 2][e % 32 / 16] & 1U << (e % 16 / 4 * 8 + e % 2) ? 1 : 0;
    }
};

// The lane keeps one of two sums and hands on the other, in exchange for its partner's share of the one it
// keeps.
DEVICE float trade(float lower, float upper, int distance)
{
    bool is_upper = threadIdx.x & distance;
    return (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, distance);
}

// Several sums down the columns of all of a warp's tiles. Two lanes share each column of a square.
struct Totals {
    float total[TOTALS ? TOTALS : 1][TILE / 16] = {};

    DEVICE void add(int which, int first, const float (&terms)[8])
    {
        float even = trade(terms[0] + terms[2], terms[4] + terms[6], 16);
        float odd = trade(terms[1] + terms[3], terms[5] + terms[7], 16);
        total[which][first / 64 * 4 + first % 32 / 8] += trade(even, odd, 8);
    }

    DEVICE void write(const Arguments &a, Tile tile, int warp) const
    {
        float *rows = (float *)a.partials + (tile.row / TILE * 8 + warp) * TOTALS * a.columns;
        EACH_OF (i, TOTALS * TILE / 16) {
            int which = i / (TILE / 16), square = i % (TILE / 16);
            int column = tile.column + square * 16 + (threadIdx.x & 16) / 2 + threadIdx.x % 4 * 2 +
                         (threadIdx.x & 8) / 8;
            float sum = total[which][square] + __shfl_xor_sync(ALL_LANES, total[which][square], 4);
            if (column < a.columns && !(threadIdx.x & 4))
                rows[which * a.columns + column] = sum;
        }
    }
};

template <class O, class Value> struct Output : O {
    using T = typename O::Element;
    Value value[8];

    DEVICE void set(int e, Value x)
    {
        value[e % 8] = x;
    }

    DEVICE Value rounded(int e) const
    {
        return pack<T>(value).template as<Value>(e % 8);
    }

    // Leaves in `terms` what is to be summed.
    DEVICE void end_square(Corner corner, unsigned box, int first, float *terms, Totals &totals) const
    {
        if constexpr (O::SUMMED && SUMS == 3) {
            float own[8];
            EACH_OF (k, 8)
                own[k] = corner.has_row(first + k) ? value[k] : 0;
            totals.add(O::NUMBER - FIRST_TOTAL, first, own);
        } else if constexpr (O::SUMMED) {
            EACH_OF (k, 8)
                terms[k] = corner.has_row(first + k) ? value[k] : 0;
        } else if constexpr (O::NUMBER == OUTPUT_0 || O::NUMBER == OUTPUT_1) {
            write_square(box + (O::NUMBER == OUTPUT_1) * BOX_BYTES, first % 32 / 8, pack<T>(value));
            EACH_OF (k, SUMS == 2 ? 8 : 0)
                terms[k] = rounded(k);
        } else {
            EACH_OF (k, 4) {
                int start = first / 32 * 32 + k % 2 * 2, along = column_of(first + 2 * k) - column_of(start);
                T *to = corner.address<O>(start);
                const Value both[] = {value[2 * k], value[2 * k + 1]};
                vector<T, 2> pair = pack<T>(both);
                if (along < (corner.has_row(start) ? corner.columns_from(start) : 0))
                    *(vector<T, 2> *)(to + along) = pair;
            }
        }
    }
};

struct Ending {
    Corner corner;
    int warp;
    Epilogue<Input, Output> epilogue;

    DEVICE int column_of_place(int i) const
    {
        return corner.column + i / 2 * LINE;
    }

    DEVICE int row_of_place(int i) const
    {
        return corner.row + i % 2 * TILE / 2;
    }

    // For the places from `first` up to `end`, once the stores have left their slots.
    DEVICE void load_inputs(const Arguments &a, Shared shared, int first, int end) const
    {
        wait_for_boxes<0>();
        for (int i = first; i < end && threadIdx.x % 32 == 0; i++) {
            shared.boxed_inputs(warp, i).arrive_expecting(INPUTS * BOX_BYTES);
            EACH_OF (k, INPUTS)
                load_box(shared.boxes(warp, i) + k * BOX_BYTES, &a.input[k], column_of_place(i),
                         row_of_place(i), shared.boxed_inputs(warp, i));
        }
        __syncwarp();
    }

    DEVICE Ending(const Arguments &a, Shared shared, Tile tile, int own_warp)
        : corner{a, tile.row + own_warp % 4 * STRIP, tile.column}, warp(own_warp)
    {
        epilogue.each_input([&](auto &x) { x.start_tile(corner); });
        for (int i = SLOTS; i < 4 && threadIdx.x % 32 == 0; i++)
            EACH_OF (k, INPUTS)
                prefetch_box(&a.input[k], column_of_place(i), row_of_place(i));
        if (INPUTS)
            load_inputs(a, shared, 0, SLOTS);
    }

    // Leaves in `sums` what is to be summed. The group has had `tiles` before this one.
    DEVICE void write_place(const Arguments &a, Shared shared, Sums &sums, Totals &totals, int tiles, int i)
    {
        unsigned box = shared.boxes(warp, i);
        epilogue.each_input([&](auto &x) { x.start_box(corner, i); });
        if (INPUTS)
            shared.boxed_inputs(warp, i).wait((4 * tiles + i) / SLOTS);
        else
            wait_for_boxes<(SLOTS - 1) * OUTPUTS>();
        // The branch also keeps the compiler from working on all boxes at once, for which registers are too
        // few.
        bool exists = row_of_place(i) < a.rows;
        EACH_OF (square, 4) {
            if (!exists)
                break;
            int first = 32 * i + 8 * square;
            float *x = sums[i % 2] + i / 2 * 32 + square * 8;
            epilogue.each_input([&](auto &input) { input.start_square(corner, box, first); });
            EACH_OF (k, 8)
                epilogue.begin(a.operand, x + k, first + k);
            EACH_OF (k, 8)
                epilogue.run(a.operand, x + k, corner.row + row_of(first + k),
                             corner.column + column_of(first + k), first + k);
            epilogue.each_output([&](auto &y) { y.end_square(corner, box, first, x, totals); });
        }
        EACH_OF (k, OUTPUTS)
            store_box(&a.output[k], column_of_place(i), row_of_place(i), box + k * BOX_BYTES);
        if (INPUTS && i + SLOTS < 4)
            load_inputs(a, shared, i + SLOTS, i + SLOTS + 1);
    }
};

// In the lane's row number `r` and column number `i`.
DEVICE float result_at(const Sums &sums, int r, int i)
{
    return sums[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2];
}

// A warp's sums down the columns of tiles. The lane has columns 2 * part and the next of each eight.
struct ColumnSums {
    float total[16] = {};

    // Half of the columns.
    DEVICE void add(const Sums &sums, int half)
    {
        auto of_lane = [&](int i) {
            return result_at(sums, 0, i) + result_at(sums, 1, i) + result_at(sums, 2, i) +
                   result_at(sums, 3, i);
        };
        EACH_OF (i, 8)
            total[8 * half + i] += trade(of_lane(16 * half + i), of_lane(16 * half + 8 + i), 16);
    }

    // Leaves the first four totals, which are the lane's pairs in two neighbouring eights of columns.
    DEVICE void gather()
    {
#pragma unroll
        for (int n = 0; n < 8 + 4; n++) {
            int kept = n < 8 ? 8 : 4;
            total[n % kept] = trade(total[n % kept], total[kept + n % kept], kept);
        }
    }

    static DEVICE int eight_of(int pair)
    {
        return (threadIdx.x & 8) + (threadIdx.x & 16) / 4 + (threadIdx.x & 4) / 2 + pair;
    }

    static DEVICE int column_of(int pair)
    {
        return 8 * eight_of(pair) + threadIdx.x % 4 * 2;
    }
};

DEVICE void write_sums(const Arguments &a, ColumnSums totals, Tile tile, int warp)
{
    float *row = (float *)a.partials + (int64_t)(tile.row / TILE * 4 + warp % 4) * a.columns + tile.column;
    totals.gather();
    EACH_OF (i, 2) {
        const float pair[] = {totals.total[2 * i], totals.total[2 * i + 1]};
        if (tile.column + totals.column_of(i) < a.columns)
            store(row + totals.column_of(i), pair);
    }
}

// Sums and sums of squares are taken about the warp's first row, so that a large mean costs them no digits.
struct Moments {
    ColumnSums totals, squares;
    vector<Element, 2> pivot[TILE / 8] = {};
    int count = 0;

    // `row` is the warp's first in the tile.
    DEVICE void add(const Arguments &a, const Sums &sums, int row, int half, bool is_first)
    {
        if (is_first)
            EACH_OF (i, 8) {
                int eight = 8 * half + i;
                const float pair[] = {result_at(sums, 0, 2 * eight), result_at(sums, 0, 2 * eight + 1)};
                pivot[eight].part[0] = __shfl_sync(ALL_LANES, pack<Element>(pair).part[0], threadIdx.x % 4);
            }
        float exists[4]; // rows past the last hold zeros
        EACH_OF (r, 4)
            exists[r] = row + r / 2 * TILE / 2 + r % 2 * 8 + threadIdx.x % 32 / 4 < a.rows;
        count += min(max(a.rows - row - half * TILE / 2, 0), STRIP);
        auto apart = [&](int r, int i) {
            return result_at(sums, r, i) - exists[r] * pivot[i / 2].as<float>(i % 2);
        };
        EACH_OF (i, 8) {
            float sum[2] = {}, square[2] = {};
            EACH_OF (k, 8) {
                float x = apart(k % 4, 16 * half + k / 4 * 8 + i);
                sum[k / 4] = k % 4 ? sum[k / 4] + x : x;
                square[k / 4] += x * x;
            }
            totals.total[8 * half + i] += trade(sum[0], sum[1], 16);
            squares.total[8 * half + i] += trade(square[0], square[1], 16);
        }
    }

    DEVICE void write(const Arguments &a, Tile tile, int warp)
    {
        double *row = (double *)a.partials + (tile.row / TILE * 8 + warp) * 2 * a.columns + tile.column;
        totals.gather();
        squares.gather();
        EACH_OF (i, 4) {
            int column = totals.column_of(i / 2) + i % 2;
            vector<Element, 2> own = {};
            EACH_OF (eight, TILE / 8) // an index would put them all in local memory
                own.part[0] |= pivot[eight].part[0] & -(eight == totals.eight_of(i / 2));
            float about = own.as<float>(i % 2);
            double sum = totals.total[i] + (double)count * about;
            if (tile.column + column >= a.columns)
                continue;
            row[column] = sum;
            row[a.columns + column] = squares.total[i] + about * (sum + totals.total[i]);
        }
    }
};

DEVICE void take_tiles(const Arguments &a, Shared shared, int warp)
{
    int group = warp / 4, steps = 0;
    EACH_OF (term, TERMS)
        steps += (a.length[term] + LINE - 1) / LINE;
    Moments moments;
    Totals several;
    for (int tiles = 0;; tiles++) {
        int turn = PAIRED ? tiles : 2 * tiles + group;
        Tile tile(a, turn, group);
        if (!tile.exists)
            break;
        Ending ending(a, shared, tile, warp);
        Sums sums = {};
        if (!PAIRED && turn > 0)
            asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
        multiply<0>(a, sums, shared, group, turn * steps, turn * steps);
        if (!PAIRED && Tile(a, turn + 1).exists)
            asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
        finish_wgmmas(sums);
        if (!PAIRED)
            shared.release((turn + 1) * steps - 1);
        __syncwarp();
        ColumnSums totals;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ending.write_place(a, shared, sums, several, tiles, i);
            if (SUMS == 1 && i % 2)
                totals.add(sums, i / 2);
            if (SUMS == 2 && i % 2)
                moments.add(a, sums, ending.corner.row, i / 2, tiles == 0);
        }
        if (SUMS == 1)
            write_sums(a, totals, tile, warp);
    }
    if (SUMS == 2)
        moments.write(a, Tile(a, 0), warp);
    if (SUMS == 3)
        several.write(a, Tile(a, 0), warp);
    finish_stores();
}

DEVICE void large_matmul(const Arguments &a)
{
    Shared shared;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); // so that the compiler knows it to be uniform
    if (threadIdx.x < 8 * SLOTS) {
        shared.boxed_inputs(threadIdx.x / SLOTS, threadIdx.x).set_up(1);
        if (threadIdx.x < STAGES)
            shared.filled(threadIdx.x).set_up(1), shared.emptied(threadIdx.x).set_up(8 << PAIRED);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256)
            stream_factors(a, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        take_tiles(a, shared, warp);
    }
    // The other block may still arrive at this one's barriers.
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
