// How the finishers of large_matmul.cu run the epilogue, on results in shared memory.
#include "large_tiles.cuh"
#include "programs.cuh"

template <class O, class = typename O::Element> struct Input : RowInput<O, 8> {
};

template <class O> struct Input<O, Bit> : O {
    unsigned bits;

    static DEVICE const uint8_t *at(Operands all, int64_t row, int column)
    {
        return (const uint8_t *)all[O::NUMBER].data + row * all[O::NUMBER].down + column / 8;
    }

    DEVICE void load(Operands all, int64_t row, int column, int count)
    {
        bits = count ? *at(all, row, column) : 0;
    }

    template <class To> DEVICE To as(int e) const
    {
        return bits & 1U << e ? 1 : 0;
    }
};

template <class O, class Value> using Output = RowOutput<O, Value, 8>;
template <class O> using AnyInput = Input<O>;
using Program = Epilogue<AnyInput, Output>;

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
                sum[O::NUMBER - FIRST_SUM][e] += output.value[0][e];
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
    int row, rows, column, count; // the tile's first row and how many exist; likewise for its own columns

    DEVICE Part(const Arguments &a, Tile tile, int own_column)
        : row(tile.result_row(a)), rows(tile.exists() ? min(tile.result_end(a) - row, TILE) : 0),
          column(tile.column + own_column), count(a.columns - column)
    {
    }

    // The inputs that differ from row to row, or the others.
    template <bool DOWN> DEVICE void load(const Arguments &a, Program &program, int down) const
    {
        program.each_input([&](auto &x) {
            if (x.DOWN == DOWN)
                x.load(a.operand, row + down, column, down < rows && count > 0 ? 8 : 0);
        });
    }

    DEVICE void prefetch_row(const Arguments &a, int down) const
    {
        Program().each_input([&](auto &x) {
            if (x.DOWN && down < rows && count > 0)
                prefetch(x.at(a.operand, row + down, column));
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

DEVICE void finish_row(const Arguments &a, Program &program, const vector<Passed, 8> (&results)[PRODUCTS],
                       Part part, int down, Totals &totals)
{
    float given[8][PRODUCTS];
    EACH_OF (i, 8 * PRODUCTS)
        given[i % 8][i / 8] = results[i / 8].as<float>(i % 8);
    EACH_OF (e, 8)
        program.begin(a.operand, given[e], e);
    EACH_OF (e, 8)
        program.run(a.operand, given[e], part.row + down, part.column + e, e);
    if (down >= part.rows || part.count <= 0)
        return;
    program.each_output([&](auto &y) {
        if (!y.SUMMED)
            y.write(a.operand, part.row + down, part.column, 8);
        if (y.SUMMED || MOMENTS)
            totals.add(y);
    });
}

// A row's inputs are brought into the L2 cache half a tile ahead, and into registers during the rows before
// it.
DEVICE void finish_tiles(const Arguments &a, Shared shared, int thread)
{
    constexpr int STEP = TEAMS * AT_ONCE;
    int own_column = thread % TEAM * 8, down = thread < TEAMS * TEAM ? thread / TEAM * AT_ONCE : TILE;
    Tile tile = shared.tile(0), first = tile;
    Totals totals;
    for (int row = thread / TEAM; row < TILE / 2; row += TEAMS)
        Part(a, first, own_column).prefetch_row(a, row);
    for (int turn = 0; tile.exists(); turn++) {
        Part part(a, tile, own_column);
        Program next[AT_ONCE];
        part.load<false>(a, next[0], 0);
        EACH_OF (i, AT_ONCE) {
            next[i] = next[0];
            part.load<true>(a, next[i], down + i);
        }
        Part ahead = part;
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            if (half)
                ahead = Part(a, shared.tile(turn + 1), own_column);
            shared.passed(half).wait(turn);
#pragma unroll 1
            for (; down < (half + 1) * TILE / 2; down += STEP) {
                Program now[AT_ONCE];
                vector<Passed, 8> results[AT_ONCE][PRODUCTS];
                EACH_OF (i, AT_ONCE) {
                    now[i] = next[i];
                    part.load<true>(a, next[i], down + STEP + i);
                    ahead.prefetch_row(a, (down + i) ^ TILE / 2);
                    EACH_OF (product, PRODUCTS)
                        results[i][product] =
                            read_results(shared.result(down + i, own_column + product * TILE_COLUMNS));
                }
                EACH_OF (i, AT_ONCE)
                    finish_row(a, now[i], results[i], part, down + i, totals);
            }
            shared.taken(half).arrive();
        }
        down -= thread < TEAMS * TEAM ? TILE : 0;
        if (SUMS && !KEEPS_COLUMNS)
            totals.write(a, tile.row, part.column, thread / 32), totals = Totals();
        tile = shared.tile(turn + 1);
    }
    if (KEEPS_COLUMNS)
        totals.write(a, first.row, first.column + own_column, thread / 32);
}
