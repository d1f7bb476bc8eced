// How large_matmul.cu deals out tiles, and brings their factors into shared memory.
#include "boxes.cuh"
#include "groups.cuh"

using Arguments = ty_large_matmul_arguments;

constexpr int TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, FINISHERS = TY_LARGE_FINISHERS;
constexpr int TILE_COLUMNS = WIDTH / PRODUCTS;
constexpr bool ROW_GROUPS = GROUPS == 1, SUM_GROUPS = GROUPS == 2;
// A cluster's tiles lie one above the other and share b. Groups of rows would waste more of so many rows.
constexpr bool SHARES_A = ROW_GROUPS;

// Each row of results is padded, so that neighbouring rows start in different banks.
using Passed = element_of<PASSED_DTYPE>;
constexpr int PITCH = (WIDTH + 8) * sizeof(Passed);
constexpr int BOX_BYTES = LINE * 128, B_BOXES = WIDTH / LINE, STAGE_BYTES = (2 + B_BOXES) * BOX_BYTES;
constexpr int STAGES = (TY_LARGE_SHARED_BYTES - 2048 - TILE * PITCH) / STAGE_BYTES;
// Each tile takes a step or more, so the dealer cannot get this many ahead of those who read its notes.
constexpr int NOTES = 16;
static_assert(STAGES >= 3 && STAGES <= 8);

// A finisher's thread has eight columns of every TEAMS-th row or pair of rows.
constexpr int TEAM = TILE_COLUMNS / 8, TEAMS = FINISHERS * 32 / TEAM;

struct Tile {
    int row, column, step; // the first of the block's steps that it takes
    int group, first, end; // of the group's rows or sums

    DEVICE bool exists() const
    {
        return group >= 0;
    }

    DEVICE Tile of_block(int block) const
    {
        return {row + !SHARES_A * block * TILE,
                column + SHARES_A * block * TILE_COLUMNS,
                step,
                group,
                first,
                end};
    }

    // Lets the compiler know that a warp's lanes agree.
    DEVICE Tile made_uniform() const
    {
        auto same = [](int x) { return __shfl_sync(ALL_LANES, x, 0); };
        return {same(row), same(column), same(step), same(group), same(first), same(end)};
    }

    // Even an empty group takes a step.
    DEVICE int length(const Arguments &a, int term) const
    {
        return SUM_GROUPS ? max(end - first, 1) : a.length[term];
    }

    // The groups' matrices count as one series of rows.
    DEVICE int result_row(const Arguments &a) const
    {
        return SUM_GROUPS ? group * a.rows + row : row;
    }

    DEVICE int result_end(const Arguments &a) const
    {
        return SUM_GROUPS ? (group + 1) * a.rows : ROW_GROUPS ? end : a.rows;
    }
};

// The stages, each a's two boxes and then b's; a tile of results; notes of tiles; the barriers.
struct Shared {
    unsigned start = (shared_address(dynamic_shared()) + 1023) & ~1023;

    DEVICE unsigned box(int step, int i) const
    {
        return start + (unsigned)step % STAGES * STAGE_BYTES + i * BOX_BYTES;
    }

    DEVICE unsigned result(int row, int column) const
    {
        return start + STAGES * STAGE_BYTES + row * PITCH + column * sizeof(Passed);
    }

    DEVICE unsigned note(int turn) const
    {
        return result(TILE, 0) + (unsigned)turn % NOTES * 32;
    }

    DEVICE Barrier barrier(int number) const
    {
        return {result(TILE, 0) + NOTES * 32 + number * 8};
    }

    DEVICE Barrier noted(int turn) const
    {
        return barrier((unsigned)turn % NOTES);
    }

    DEVICE Barrier filled(int step) const
    {
        return barrier(16 + (unsigned)step % STAGES);
    }

    DEVICE Barrier emptied(int step) const
    {
        return barrier(24 + (unsigned)step % STAGES);
    }

    // These two are for the upper or lower half of the results.
    DEVICE Barrier passed(int half) const
    {
        return barrier(32 + half);
    }

    DEVICE Barrier taken(int half) const
    {
        return barrier(34 + half);
    }

    DEVICE void set_up_barriers() const
    {
        int number = threadIdx.x;
        if (number >= 36)
            return;
        barrier(number).set_up(number < 24 ? 1 : number < 32 ? 16 : number < 34 ? 4 : FINISHERS * 32);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    // The whole warp calls it, when it has finished with the step's factors.
    DEVICE void release(int step) const
    {
        if (threadIdx.x % 32 < 2)
            emptied(step).arrive_in_block(threadIdx.x % 32);
    }

    DEVICE void send(Tile tile, int turn, int block) const
    {
        asm volatile(
            "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, "
            "%2;"
            "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [done], 24;"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [done];"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [to + 16], {%7, %8}, [done]; }" ::
                "r"(note(turn)),
            "r"(noted(turn).address), "r"(block), "r"(tile.row), "r"(tile.column), "r"(tile.step),
            "r"(tile.group), "r"(tile.first), "r"(tile.end)
            : "memory");
    }

    // The block's tile number `turn`, once it has been sent.
    DEVICE Tile tile(int turn) const
    {
        Tile tile;
        noted(turn).wait(turn / NOTES);
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%6]; ld.shared.v2.b32 {%4, %5}, [%6 + 16];"
                     : "=r"(tile.row), "=r"(tile.column), "=r"(tile.step), "=r"(tile.group), "=r"(tile.first),
                       "=r"(tile.end)
                     : "r"(note(turn))
                     : "memory");
        return tile;
    }
};

// Finds a cluster's tiles by their numbers, which must rise. They go down a band of rows before they go
// across, so that both factors stay in the cache.
struct Dealer {
    static constexpr unsigned HEIGHT = TILE << !SHARES_A, BREADTH = TILE_COLUMNS << SHARES_A;
    static constexpr unsigned BAND = KEEPS_COLUMNS ? 1 : 2048 / HEIGHT;
    Span span;
    unsigned before = 0; // tiles of earlier groups

    DEVICE Dealer(const Arguments &a) : span(ROW_GROUPS ? span_of(a.groups, 0) : Span{0, 0, 0})
    {
    }

    DEVICE Tile find(const Arguments &a, unsigned number)
    {
        unsigned across = (a.columns + BREADTH - 1) / BREADTH, down;
        for (;;) {
            down = ((ROW_GROUPS ? span.end - span.first : a.rows) + HEIGHT - 1) / HEIGHT;
            if (!ROW_GROUPS || number - before < down * across || span.group == a.groups.count)
                break;
            before += down * across;
            span = span_of(a.groups, span.group + 1);
        }
        if (SUM_GROUPS) {
            span = span_of(a.groups, min(number / (down * across), a.groups.count - 1));
            before = span.group * down * across;
        }
        number -= before;
        if (number >= down * across)
            return {0, 0, 0, -1, 0, 0};
        unsigned top = number / (BAND * across) * BAND, height = min(BAND, down - top),
                 within = number - top * across;
        int row = (top + within % height) * HEIGHT, column = within / height * BREADTH;
        return {ROW_GROUPS ? span.first + row : row, column, 0, span.group, span.first, span.end};
    }
};

// `across` counts a's rows, or b's columns.
DEVICE Box factor_box(bool by_rows, int across, int k, int matrix)
{
    return {by_rows ? k : across, by_rows ? across : k, matrix};
}

// The blocks take turns to load the boxes that they share.
template <bool SHARED> DEVICE void load_factor(Shared shared, int step, int i, const ty_box_map *map, Box box)
{
    if (!SHARED || (step + i) % 2 == blockIdx.z)
        load_box<SHARED>(shared.box(step, i), map, box, shared.filled(step));
}

DEVICE void load_step(const Arguments &a, Shared shared, Tile tile, int term, int k, int step)
{
    shared.emptied(step).wait((unsigned)step / STAGES - 1);
    shared.filled(step).arrive_expecting(STAGE_BYTES);
    k += SUM_GROUPS * tile.first;
    EACH_OF (i, 2)
        load_factor<SHARES_A>(shared, step, i, &a.a[term], factor_box(A_ROWS, tile.row + i * LINE, k, 0));
    EACH_OF (i, B_BOXES) {
        int product = i * LINE / TILE_COLUMNS, column = tile.column + i * LINE % TILE_COLUMNS;
        load_factor<!SHARES_A>(shared, step, 2 + i, &a.b[term + product],
                               factor_box(B_ROWS >> term & 1, column, k, ROW_GROUPS * tile.group));
    }
}

// The cluster's first block also deals the tiles.
DEVICE void stream_factors(const Arguments &a, Shared shared)
{
    Dealer dealer(a);
    unsigned number = blockIdx.x;
    for (int turn = 0, step = 0;; turn++) {
        Tile tile;
        if (blockIdx.z == 0) {
            tile = dealer.find(a, number);
            tile.step = step;
            shared.send(tile.of_block(1), turn, 1);
            shared.send(tile, turn, 0);
        } else {
            tile = shared.tile(turn);
        }
        if (!tile.exists())
            break;
#pragma unroll 1
        for (int term = 0; term < TERMS; term++)
#pragma unroll 1
            for (int k = 0; k < tile.length(a, term); k += LINE)
                load_step(a, shared, tile, term, k, step++);
        if (blockIdx.z == 0)
            number = gridDim.x + (a.counters ? atomicAdd(a.counters, 1U) : number);
    }
    if (blockIdx.z == 0 && a.counters && atomicInc(a.counters + 1, gridDim.x - 1) == gridDim.x - 1)
        *a.counters = 0;
}
