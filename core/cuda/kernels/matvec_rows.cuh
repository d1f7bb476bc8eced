// The ROWS rows of a, for a kernel that has declared Element and Arguments. In each block, the first WORKERS
// threads work out a prologue.
#include "programs.cuh"

DEVICE void meet_workers()
{
#ifdef __CUDA_ARCH__
    asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory");
#else // the emulator, where the other threads have ended
    __syncthreads();
#endif
}

// Loads the inputs that no earlier kernel writes, or the others.
template <bool EARLY, class Program>
DEVICE void load_inputs(Program &program, const Arguments &a, int64_t row, int column, int count)
{
    program.each_input([&](auto &x) {
        if (x.EARLY == EARLY)
            x.load(a.operand, row, column, count);
    });
}

#if HAS_PROLOGUE
template <class O> using PrologueInput = RowInput<O, LANES>;

// The rows of a, as the workers work them out. A thread has SLOTS vectors of each.
struct Rows {
    static constexpr int SLOTS = (LENGTH + WORKERS * LANES - 1) / (WORKERS * LANES);
    static constexpr int BUSY_WARPS = SLOTS > 1 ? WORKERS / 32 : (LENGTH + 32 * LANES - 1) / (32 * LANES);
    Prologue<PrologueInput> part[ROWS][SLOTS];
    float total[ROWS][TOTALS] = {};

    static DEVICE int column_of(int slot)
    {
        return (slot * WORKERS + threadIdx.x) * LANES;
    }

    static DEVICE Element *at(const Arguments &, int row)
    {
        __shared__ vector<Element, LANES> rows[ROWS][LENGTH / LANES];
        return (Element *)rows[row];
    }

    template <bool EARLY> DEVICE void load(const Arguments &a)
    {
        EACH_OF (row, ROWS)
            EACH_OF (slot, SLOTS)
                load_inputs<EARLY>(part[row][slot], a, row, column_of(slot), LENGTH - column_of(slot));
    }

    template <int STAGE, class F> static DEVICE void each_total(F f)
    {
        EACH_OF (row, ROWS)
            Prologue<PrologueInput>::each_reduction([&](auto op, int i, int stage) {
                if (stage == STAGE)
                    f(op, row, i);
            });
    }

    template <int STAGE = 0> DEVICE void work_out(const Arguments &a)
    {
        each_total<STAGE>([&](auto op, int row, int i) { total[row][i] = op.template identity<float>(); });
        EACH_OF (row, ROWS)
            EACH_OF (slot, SLOTS)
                if (column_of(slot) < LENGTH) {
                    float y[LANES];
                    EACH_OF (e, LANES)
                        y[e] = part[row][slot].template run<STAGE>(a.operand, total[row], row,
                                                                   column_of(slot) + e, e);
                    if (STAGE == STAGES)
                        store(at(a, row) + column_of(slot), y);
                }
        share_totals<STAGE>();
        if constexpr (STAGE < STAGES)
            work_out<STAGE + 1>(a);
    }

    template <int STAGE> DEVICE void share_totals()
    {
        __shared__ float shares[ROWS][TOTALS][WORKERS / 32];
        each_total<STAGE>([&](auto op, int row, int i) {
            float of_warp = warp_reduce<decltype(op)>(total[row][i]);
            if (threadIdx.x % 32 == 0)
                shares[row][i][threadIdx.x / 32] = of_warp;
        });
        meet_workers();
        each_total<STAGE>([&](auto op, int row, int i) {
            total[row][i] = shares[row][i][0];
            EACH_OF (warp, BUSY_WARPS - 1)
                total[row][i] = op.combine(total[row][i], shares[row][i][1 + warp]);
        });
    }
};
#else
struct Rows {
    static DEVICE const Element *at(const Arguments &a, int row)
    {
        return (const Element *)a.a + row * a.a_row;
    }

    template <bool EARLY> DEVICE void load(const Arguments &)
    {
    }

    DEVICE void work_out(const Arguments &)
    {
    }
};
#endif
