// Matmuls of a few rows with quantised weights, at the speed of memory.
//
// A block takes some tiles of the weights' rows. In each round, every warp multiplies one span of each tile.
// The blocks' bytes come through a ring of DEPTH stages in shared memory, which for READ_ONLY weights fills
// while earlier kernels still run. Tensor cores sum the activations times the codes, and each group's scale
// and offset are applied to those sums in float32. ALIGNMENT divides the addresses of the weights' rows. With
// GROUPED, each group of rows has its own matrix.
//
// samples: spec/cuda/fused_matmuls.lua
#include "quantized_matvec.h"

#include "codes.cuh"
#include "groups.cuh"
#include "tensor_cores.cuh"

#define WAITS_ITSELF READ_ONLY
#define BLOCKS_PER_MULTIPROCESSOR 1

using Element = element_of<DTYPE>;
using Arguments = ty_quantized_matvec_arguments;
constexpr int WORKERS = THREADS - 32 * FEEDER;

#include "matvec_rows.cuh"

constexpr int TILE = TY_WEIGHT_TILE, SPAN = TY_WEIGHT_SPAN, WARPS = WORKERS / 32;
constexpr int ROUNDS = (LENGTH + WARPS * SPAN - 1) / (WARPS * SPAN);

// The tensor cores' result has 8 columns, and each row of a gets a TEAM of them. Few rows leave room to
// SPREAD neighbouring groups over columns, by zeroing all but one group's activations in each. A lane then
// has fewer scales to decode. Among many rows, a float32 is the sum of two TERMS in bfloat16, with a column
// each.
constexpr int SPREAD = ROWS <= 4 ? 8 / ROWS : 1, TERMS = is_half<Element> || SPREAD > 1 ? 1 : 2;
constexpr int TEAM = TERMS * SPREAD, RESULTS = (ROWS * TEAM + 7) / 8;
// A line of lanes holds a STEP of codes in a word each. A set is the groups that share a result.
constexpr int STEP = 16, GROUP_STEPS = BLOCK.group / STEP, SET = SPREAD * BLOCK.group, SETS = SPAN / SET;

// What column 2 * pair + odd of the results stands for.
struct Role {
    unsigned row, group, term;

    DEVICE Role(unsigned pair, int odd)
        : row(TEAM > 1 ? 2 * pair / TEAM : 2 * pair + odd), group(SPREAD > 1 ? 2 * pair % SPREAD | odd : 0),
          term(odd % TERMS)
    {
    }
};

// Keeps the compiler from working a value out again at each use.
DEVICE unsigned held(unsigned x)
{
    asm volatile("" : "+r"(x));
    return x;
}

DEVICE int warp_number()
{
    return threadIdx.x / 32;
}

// The up to ROWS rows of a that the block takes.
struct Batch {
    int first = HAS_PROLOGUE ? 0 : blockIdx.y * ROWS, rows = ROWS;
    int64_t matrix = 0;   // bytes in front of theirs
    bool is_zero = false; // they come after the last group

    DEVICE Batch(const Arguments &a)
    {
        if (GROUPED) {
            Span piece = find_piece<ROWS>(a.groups, blockIdx.y);
            first = piece.first, rows = piece.end - piece.first, is_zero = piece.group == a.groups.count;
            matrix = is_zero ? 0 : piece.group * a.b_group;
        } else if (ROWS > 4) {
            rows = min(ROWS, a.rows - first);
        }
    }
};

#include "block_ring.cuh"

// ---- Multiplying a span ----

// The lane's activations for a span, as they lie in memory: a quarter of each step of its column's groups.
struct Activations {
    static constexpr int WIDTH = LANES < 4 ? LANES : 4;
    vector<Element, WIDTH> piece[RESULTS][SETS][GROUP_STEPS][4 / WIDTH];

    static DEVICE Role role(int result)
    {
        return Role(4 * result + lane_line() / 2, lane_line() % 2);
    }

    DEVICE void load(const Arguments &a, Batch batch, int first)
    {
        EACH_OF (r, RESULTS) {
            const Element *row = Rows::at(a, batch.first + min((int)role(r).row, batch.rows - 1));
            EACH_OF (set, SETS) {
                int group = first + set * SET + role(r).group * BLOCK.group;
                // Past the end, any will do, as the scales are zero.
                const Element *from =
                    row + (LENGTH % (WARPS * SPAN) && group >= LENGTH ? 0 : group) + 4 * lane_part();
                EACH_OF (step, GROUP_STEPS)
                    EACH_OF (i, 4 / WIDTH)
                        piece[r][set][step][i] = load_vector<WIDTH>(from + step * STEP + i * WIDTH);
            }
        }
    }

    DEVICE float at(int r, int set, int step, int i) const
    {
        return piece[r][set][step][i / WIDTH].template as<float>(i % WIDTH);
    }
};

#if ROWS <= 4
#include "byte_factors.cuh"
#else
#include "half_factors.cuh"
#endif

DEVICE void multiply_span(float (&sums)[RESULTS][4], const uint8_t *const (&span)[2], const Factors &x,
                          int first)
{
    EACH_OF (set, SETS) {
        float dots[RESULTS][4] = {};
        x.multiply(dots, span, set);
        EACH_OF (i, 4) {
            constexpr int GROUPS = BLOCK.length / BLOCK.group;
            unsigned group = set * SPREAD + Role(lane_part(), i % 2).group;
            const uint8_t *block = span[i / 2] + group / GROUPS * BLOCK.bytes;
            ty_group_fit fit = fit_of_group<Ring::HAS_ALIGNED_WORDS>(block, group % GROUPS);
            float scale = fit.scale, offset = fit.offset - (Factors::BIAS + BLOCK.zero) * scale;
            if (LENGTH % SPAN && first + group * BLOCK.group >= LENGTH)
                scale = offset = 0;
            EACH_OF (r, RESULTS) {
                sums[r][i] += scale * dots[r][i];
                if (!HAS_SIGNED_CODES)
                    sums[r][i] += offset * x.total[r][set][i % 2];
            }
        }
    }
}

// ---- Each warp's sums so far, which follow the ring in shared memory ----

struct PartialSums {
    static constexpr int OF_TILE = WARPS * ROWS * TILE;
    // Where the lane's sums in the first tile go. A team's lanes take turns, so that each has one to add.
    unsigned own =
        held(place(warp_number(), Role(lane_part(), 0).row, lane_line() + (TEAM > 2) * lane_part() % 2 * 8));

    static DEVICE float *all()
    {
        return (float *)(dynamic_shared() + DEPTH * Ring::STAGE_BYTES);
    }

    // The twist spares bank conflicts.
    static DEVICE unsigned place(unsigned warp, unsigned row, unsigned weight_row)
    {
        return weight_row / TILE * OF_TILE + (warp * ROWS + row) * TILE + (weight_row % TILE ^ (row & 2) * 4);
    }

    DEVICE void add(const float (&sums)[RESULTS][4], int tile, int round) const
    {
        auto add_at = [&](unsigned place, float sum) {
            float &total = all()[tile * OF_TILE + place];
            total = ROUNDS > 1 && round ? total + sum : sum;
        };
        if (TEAM > 2) {
            float upper = sums[0][0] + sums[0][1], lower = sums[0][2] + sums[0][3];
            bool is_odd = lane_part() % 2;
            float sum = (is_odd ? lower : upper) + __shfl_xor_sync(ALL_LANES, is_odd ? upper : lower, 1);
            if (TEAM == 8)
                sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (TEAM == 4 || lane_part() < 2)
                add_at(own, sum);
            return;
        }
        EACH_OF (r, RESULTS)
            EACH_OF (i, 4)
                if (i % TEAM == 0 && Role(4 * r + lane_part(), i % 2).row < ROWS)
                    add_at((own ^ i / 2 * 8) + (8 * r / TEAM + i % 2) * TILE,
                           sums[r][i] + (TEAM == 2 ? sums[r][i | 1] : -0.0F));
    }
};

template <class O> using Input = RowInput<O, 1>;
template <class O, class Value> using Output = RowOutput<O, Value, 1>;

// One of the block's results, and the epilogue that finishes it.
struct Result {
    Batch batch;
    int row, own_column, column;
    bool exists;
    Epilogue<Input, Output> epilogue;

    DEVICE void place(const Arguments &a, int number)
    {
        row = ROWS > 1 ? number / a.block_columns : 0, own_column = number - row * a.block_columns;
        column = blockIdx.x * a.block_columns + own_column;
        exists = number < batch.rows * a.block_columns && column < a.columns;
    }

    template <bool EARLY> DEVICE void load(const Arguments &a)
    {
        load_inputs<EARLY>(epilogue, a, batch.first + row, column, exists);
    }

    DEVICE void finish(const Arguments &a)
    {
        if (!exists)
            return;
        float products[PRODUCTS] = {};
        EACH_OF (i, PRODUCTS)
            EACH_OF (warp, WARPS)
                products[i] += PartialSums::all()[PartialSums::place(warp, row, own_column * PRODUCTS + i)];
        epilogue.begin(a.operand, products, 0);
        epilogue.run(a.operand, products, batch.first + row, column, 0);
        epilogue.each_output([&](auto &y) { y.write(a.operand, batch.first + row, column, 1); });
    }
};

DEVICE void quantized_matvec(const Arguments &a)
{
    if (READ_ONLY)
        start_next_kernel();
    int tiles = (a.block_columns * PRODUCTS + TILE - 1) / TILE;
    Batch batch(a);
    if (batch.rows == 0)
        return;
    Ring ring = {{batch.matrix, tiles}};
    ring.start(a);
    if (threadIdx.x >= WORKERS)
        return;
    PartialSums partial;
    Rows rows;
    Result result = {batch};
    result.place(a, threadIdx.x);
    rows.load<true>(a), result.load<true>(a);
    if (READ_ONLY)
        wait_for_earlier_kernels();
    rows.load<false>(a), result.load<false>(a);
    rows.work_out(a);

    Activations next;
    next.load(a, batch, warp_number() * SPAN);
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
        int first = (round * WARPS + warp_number()) * SPAN;
        Factors x(next);
        if (SPREAD > 1 && round + 1 < ROUNDS) // otherwise there are no registers to spare
            next.load(a, batch, first + WARPS * SPAN);
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++) {
            float sums[RESULTS][4] = {};
            ring.take(a);
            if ((LENGTH % (WARPS * SPAN) == 0 || first < LENGTH) && !batch.is_zero)
                multiply_span(sums, {ring.span(a, tile, round, 0), ring.span(a, tile, round, 1)}, x, first);
            ring.give_back();
            partial.add(sums, tile, round);
        }
        if (SPREAD == 1 && round + 1 < ROUNDS)
            next.load(a, batch, first + WARPS * SPAN);
    }
    meet_workers();

    for (int number = threadIdx.x;;) {
        result.finish(a);
        number += WORKERS;
        if (number >= batch.rows * a.block_columns)
            break;
        result.place(a, number);
        result.load<true>(a), result.load<false>(a);
    }
}
