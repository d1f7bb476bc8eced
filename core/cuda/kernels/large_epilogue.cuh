// How the finishers of large_matmul.cu run the epilogue, on results in shared memory.
#include "large_tiles.cuh"
#include "passing.cuh"
#include "programs.cuh"

// A thread's eight columns of an operand, from a tile's first row on.
template <class O> struct Columns : O {
    using T = typename O::Element;
    static constexpr bool BITS = is_same<T, Bit>;
    static constexpr int SIZE = sizeof(T);
    char *corner;

    DEVICE void start(Operands all, int row, int column)
    {
        int64_t offset = (O::DOWN ? row * all[O::NUMBER].down : 0) + (BITS         ? column / 8
                                                                      : O::ALIGNED ? column
                                                                                   : 0);
        corner = (char *)all[O::NUMBER].data + offset * SIZE;
        asm("" : "+l"(corner)); // or the compiler would add `data` again for each row
        __builtin_assume(__isGlobal(corner));
    }

    DEVICE T *below(Operands all, int down) const
    {
        return (T *)(corner + (O::DOWN ? (int64_t)down * ((int)all[O::NUMBER].down * SIZE) : 0));
    }
};

template <class O> struct Input : Columns<O> {
    static constexpr int COUNT = O::ALIGNED && !Columns<O>::BITS ? 8 : 1;
    vector<typename O::Element, COUNT> held = {};

    DEVICE void load(Operands all, int down)
    {
        const auto *from = this->below(all, down);
        held = O::DOWN ? load_passing<COUNT>(from) : load_vector<COUNT>(from);
    }

    template <class To> DEVICE To as(int e) const
    {
        if constexpr (Columns<O>::BITS)
            return held.part[0].eight & 1U << e ? 1 : 0;
        else
            return held.template as<To>(e % COUNT);
    }
};

template <class O, class Value> struct Output : Columns<O> {
    Value value[8];

    DEVICE void set(int e, Value x)
    {
        value[e] = x;
    }

    // This is only asked of `out`, whose values come rounded unless they come as floats.
    DEVICE Value rounded(int e) const
    {
        return sizeof(Passed) == 2 ? value[e] : pack<typename O::Element>(value).template as<Value>(e);
    }
};

using Program = Epilogue<Input, Output>;

// The sums down a thread's columns. Moments are taken about its first row, so that a large mean costs them no
// digits.
struct Totals {
    static constexpr int COUNT = MOMENTS ? 2 : SUMS;
    float sum[COUNT ? COUNT : 1][8] = {}, pivot[8] = {};
    int rows = 0;

    template <class O> DEVICE void add(const O &output)
    {
        EACH_OF (e, 8) {
            if constexpr (MOMENTS) {
                pivot[e] = rows ? pivot[e] : output.rounded(e);
                float apart = output.rounded(e) - pivot[e];
                sum[0][e] += apart, sum[1][e] += apart * apart;
            } else if constexpr (O::SUMMED) {
                sum[O::NUMBER - FIRST_SUM][e] += output.value[e];
            }
        }
        rows++;
    }

    DEVICE auto total(int i, int e) const
    {
        if constexpr (MOMENTS) {
            double plain = sum[0][e] + (double)rows * pivot[e];
            return i == 0 ? plain : sum[1][e] + pivot[e] * (plain + sum[0][e]);
        } else {
            return sum[i][e];
        }
    }

    // The whole warp calls it. Its teams' totals become one row of the partial sums.
    DEVICE void write(const Arguments &a, int tile_row, int column, int warp) const
    {
        using Number = decltype(total(0, 0));
        Number *to =
            (Number *)a.partials + (int64_t)(tile_row / TILE * FINISHERS + warp) * COUNT * a.columns + column;
        EACH_OF (i, COUNT) {
            Number all[8];
            EACH_OF (e, 8) {
                all[e] = total(i, e);
#pragma unroll
                for (int distance = TEAM; distance < 32; distance *= 2)
                    all[e] += __shfl_xor_sync(ALL_LANES, all[e], distance);
            }
            if (threadIdx.x % 32 < TEAM && column < a.columns)
                store(to + i * a.columns, all);
        }
    }
};

// A thread's part of a tile.
struct Part {
    int row, column, rows; // that exist
    Program program;

    DEVICE Part(const Arguments &a, Tile tile, int own_column)
        : row(tile.result_row(a)), column(tile.column + own_column)
    {
        rows = tile.exists() && column < a.columns ? min(tile.result_end(a) - row, TILE) : 0;
        program.each_input([&](auto &x) { x.start(a.operand, row, column); });
        program.each_output([&](auto &y) { y.start(a.operand, row, column); });
    }

    // The inputs that differ from row to row, or the others.
    template <bool DOWN> DEVICE void load(const Arguments &a, int down)
    {
        program.each_input([&](auto &x) {
            if (x.DOWN == DOWN && down < rows)
                x.load(a.operand, down);
        });
    }

    DEVICE void prefetch_half(const Arguments &a, int half, int team)
    {
        bool has_rows = false;
        program.each_input([&](auto &x) { has_rows |= x.DOWN; });
#pragma unroll 1
        for (int down = half * TILE / 2 + team; has_rows && down < min(rows, (half + 1) * TILE / 2);
             down += TEAMS)
            program.each_input([&](auto &x) {
                if (x.DOWN)
                    prefetch(x.below(a.operand, down));
            });
    }

    // The inputs of row `next` take the place of those that are used.
    DEVICE void finish_row(const Arguments &a, const vector<Passed, 8> (&results)[PRODUCTS], int down,
                           int next, Totals &totals)
    {
        float given[8][PRODUCTS];
        EACH_OF (i, 8 * PRODUCTS)
            given[i % 8][i / 8] = results[i / 8].as<float>(i % 8);
        EACH_OF (e, 8)
            program.begin(a.operand, given[e], e);
        EACH_OF (e, 8)
            program.run(a.operand, given[e], row + down, column + e, e);
        load<true>(a, next);
        program.each_output([&](auto &y) {
            if (!y.SUMMED)
                store(y.below(a.operand, down), y.value);
            if (y.SUMMED || MOMENTS)
                totals.add(y);
        });
    }
};

DEVICE vector<Passed, 8> read_results(unsigned address)
{
    vector<unsigned, 2 * sizeof(Passed)> words;
    EACH_OF (i, (int)sizeof(Passed) / 2)
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.part[4 * i]), "=r"(words.part[4 * i + 1]), "=r"(words.part[4 * i + 2]),
                       "=r"(words.part[4 * i + 3])
                     : "r"(address + 16 * i)
                     : "memory");
    return (const vector<Passed, 8> &)words;
}

// A row's inputs are brought into the L2 cache half a tile ahead, and into registers during the rows before
// it.
DEVICE void finish_tiles(const Arguments &a, Shared shared, int thread)
{
    constexpr int STEP = TEAMS * AT_ONCE;
    int own_column = thread % TEAM * 8, team = thread < TEAMS * TEAM ? thread / TEAM : TILE,
        down = team * AT_ONCE;
    Tile tile = shared.tile(0), first = tile;
    Totals totals;
    Part(a, first, own_column).prefetch_half(a, 0, team);
    for (int turn = 0; tile.exists(); turn++) {
        Part own(a, tile, own_column);
        own.load<false>(a, 0);
        Part part[] = {own, own}; // for each of the rows in hand
        static_assert(AT_ONCE <= 2);
        EACH_OF (i, AT_ONCE)
            part[i].load<true>(a, down + i);
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            Part(a, shared.tile(turn + half), own_column).prefetch_half(a, 1 - half, team);
            shared.passed(half).wait(turn);
#pragma unroll 1
            for (; down < (half + 1) * TILE / 2; down += STEP) {
                vector<Passed, 8> results[AT_ONCE][PRODUCTS];
                EACH_OF (i, AT_ONCE)
                    EACH_OF (product, PRODUCTS)
                        results[i][product] =
                            read_results(shared.result(down + i, own_column + product * TILE_COLUMNS));
                EACH_OF (i, AT_ONCE)
                    if (down + i < own.rows)
                        part[i].finish_row(a, results[i], down + i, down + i + STEP, totals);
            }
            shared.taken(half).arrive();
        }
        down -= team < TEAMS ? TILE : 0;
        if (SUMS && !KEEPS_COLUMNS)
            totals.write(a, tile.row, own.column, thread / 32), totals = Totals();
        tile = shared.tile(turn + 1);
    }
    if (KEEPS_COLUMNS)
        totals.write(a, first.row, first.column + own_column, thread / 32);
}
