// What a matmul's prologue and epilogue are made of. blas/programs.c prints each as
//
//     template <template <class> class In, template <class, class> class Out> struct Epilogue {
//         In<Operand<...>> x3;          // for each input in memory
//         Out<Operand<...>, float> y4;  // for each output, with the type of its values
//         void each_input(f), each_output(f);
//         void begin(operands, products, e); // alpha, the bias, the addend and `out`
//         void run(operands, products, row, column, e);
//     };
//
// The kernel supplies In and Out, which hold a thread's elements, and says by `e` which of those to work on.
// A prologue's run<STAGE> gets the totals of its reductions in place of products, and adds to that stage's.
#include "primitives.cuh"
#include "programs.h"

using Operands = const ty_program_operand *;

// As an element: eight to a byte, the lowest first.
struct Bit {
    uint8_t eight;
};

// ALIGNED neighbours in a row can move as one; 0 means one element for the whole row. DOWN: rows differ.
// EARLY: no earlier kernel writes it. SUMMED: an output that takes the sums of columns.
template <int NUMBER_, class T, int ALIGNED_, bool DOWN_, bool EARLY_, bool SUMMED_> struct Operand {
    using Element = T;
    static constexpr int NUMBER = NUMBER_, ALIGNED = ALIGNED_;
    static constexpr bool DOWN = DOWN_, EARLY = EARLY_, SUMMED = SUMMED_;

    static DEVICE T *at(Operands all, int64_t row, int column)
    {
        return (T *)all[NUMBER].data + (DOWN ? row * all[NUMBER].down : 0) + (ALIGNED ? column : 0);
    }
};

DEVICE int64_t position_at(const ty_program_operand &x, int64_t row, int column)
{
    return x.position.first + row * x.position.down + column * x.position.across;
}

// ---- N neighbours in a row, of which the first `count` exist ----

template <class O, int N> struct RowInput : O {
    static constexpr int STEP = O::ALIGNED < 1   ? 1
                                : O::ALIGNED < N ? O::ALIGNED
                                                 : N,
                         PIECES = O::ALIGNED ? N / STEP : 1;
    vector<typename O::Element, STEP> piece[PIECES];

    DEVICE void load(Operands all, int64_t row, int column, int count)
    {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            piece[i] = {};
            if (i * STEP < count)
                piece[i] = load_vector<STEP>(O::at(all, row, column) + i * STEP);
        }
    }

    template <class To> DEVICE To as(int e) const
    {
        return piece[e / STEP % PIECES].template as<To>(e % STEP);
    }
};

template <class O, class Value, int N> struct RowOutput : O {
    static constexpr int STEP = O::ALIGNED < N ? O::ALIGNED : N;
    Value value[N / STEP][STEP];

    DEVICE void set(int e, Value x)
    {
        value[e / STEP][e % STEP] = x;
    }

    DEVICE Value rounded(int e) const
    {
        return pack<typename O::Element>(value[e / STEP]).template as<Value>(e % STEP);
    }

    DEVICE void write(Operands all, int64_t row, int column, int count) const
    {
#pragma unroll
        for (int i = 0; i < N / STEP; i++)
            if (i * STEP < count)
                store(O::at(all, row, column) + i * STEP, value[i]);
    }
};

// ---- For values that end up in half precision ----

// Within 1 unit in the last place. Results below 2^-126 become 0.
DEVICE float fast_reciprocal(float x)
{
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else // the emulator
    return 1 / x;
#endif
}

DEVICE float fast_sigmoid(float x)
{
    return fast_reciprocal(1 + fast_exp(-x));
}

// Relative error 1e-5. The polynomial is a minimax fit to log2(erfc(z) / t) + z^2 log2(e).
DEVICE float fast_erfc(float x)
{
    float t = fast_reciprocal(1 + 0.5F * fabsf(x));
    float fit =
        ((((0.32369955F * t - 1.00491897F) * t + 0.66489209F) * t + 0.37696776F) * t + 1.46639642F) * t -
        1.82704154F;
    float tail = t * fast_exp2(fit - 1.4426950408889634F * x * x);
    return x < 0 ? 2 - tail : tail;
}
