// A recurrent layer's whole loop over time as one kernel.
//
// Each block keeps the weights of one slice of the hidden units in its registers, and the overflow in shared
// memory, from the first step to the last. A team, one block for each slice, takes 16 sequences at a time and
// meets once a step: forwards to share the new state, backwards to add up each slice's share of its gradient,
// always in the same order.
//
// sample: recurrence_forward THREADS=256 CELL=2 HIDDEN=512 TF32=1 OLDEST=80
// sample: recurrence_backward THREADS=256 CELL=2 HIDDEN=512 TF32=1 OLDEST=80
// sample: recurrence_forward THREADS=256 CELL=3 HIDDEN=50 TF32=0 OLDEST=80
// sample: recurrence_backward THREADS=256 CELL=3 HIDDEN=50 TF32=0 OLDEST=80
// sample: recurrence_forward THREADS=256 CELL=2 HIDDEN=1024 TF32=0 OLDEST=80
// sample: recurrence_backward THREADS=256 CELL=2 HIDDEN=1024 TF32=0 OLDEST=80
#include "recurrence.h"

#include "team.cuh"
#include "tensor_cores.cuh"

enum { RELU, TANH, LSTM, GRU }; // as ty_cell

constexpr int TILE = TY_RECURRENCE_TILE, WARPS = THREADS / 32;
constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;
constexpr int SLICES = (HIDDEN + TILE - 1) / TILE;
constexpr int WARP_SLICES = (SLICES + WARPS - 1) / WARPS;
constexpr int PITCH = GATES * TILE + 16; // of rows in shared memory

// ---- Matmuls of a 16 x 16 matrix and a 16 x 8 one, by a warp ----

// Lane 4 * line + part holds elements 4 * part to 4 * part + 3 of rows `line` and `line + 8` on the left, and
// of column `line` on the right. Of the result it holds columns 2 * part and 2 * part + 1 of those two rows.

DEVICE float to_tf32(float x)
{
    return __uint_as_float(for_tensor_cores(x));
}

#if HAS_TENSOR_CORES
// What tensor cores ignore of x. Volatile, or the compiler would keep a second copy of every weight.
DEVICE float below_tf32(float x)
{
    unsigned bits;
    asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(bits) : "r"(__float_as_uint(x)));
    return x - __uint_as_float(bits);
}

DEVICE void multiply_add(float (&sum)[4], const float (&left)[2][4], const float (&right)[4])
{
#pragma unroll
    for (int k = 0; k < 4; k += 2)
        warp_mma<float>(sum[0], sum[1], sum[2], sum[3],
                        {__float_as_uint(left[0][k]), __float_as_uint(left[1][k]),
                         __float_as_uint(left[0][k + 1]), __float_as_uint(left[1][k + 1])},
                        {__float_as_uint(right[k]), __float_as_uint(right[k + 1])});
}
#else
DEVICE float below_tf32(float)
{
    return 0;
}

DEVICE void multiply_add(float (&sum)[4], const float (&left)[2][4], const float (&right)[4])
{
    for (int k = 0; k < 16; k++) {
        float row[2], column[2];
        for (int i = 0; i < 2; i++) {
            row[i] = __shfl_sync(ALL_LANES, left[i][k % 4], 4 * lane_line() + k / 4);
            column[i] = __shfl_sync(ALL_LANES, right[k % 4], 4 * (2 * lane_part() + i) + k / 4);
        }
        for (int i = 0; i < 4; i++)
            sum[i] += row[i / 2] * column[i % 2];
    }
}
#endif

DEVICE float as_weight(float x)
{
    return TF32 ? to_tf32(x) : x;
}

// A thread's weights, in fours.
struct Weights {
    static constexpr int COUNT = 2 * GATES * WARP_SLICES, HELD = TY_RECURRENCE_HELD(COUNT);
    vector<float, 4> held[HELD];

    DEVICE vector<float, 4> &operator[](int i)
    {
        return i < HELD ? held[i]
                        : ((vector<float, 4> *)dynamic_shared())[(i - HELD) * THREADS + threadIdx.x];
    }
};

// Without TF32, each factor is split in two, and three matmuls give float32's precision.
template <int N>
DEVICE void accumulate(float (&sum)[N][4], const float (&left)[2][4], Weights &weights, int first)
{
    float high[2][4], low[2][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        high[i / 4][i % 4] = to_tf32(left[i / 4][i % 4]);
        low[i / 4][i % 4] = left[i / 4][i % 4] - high[i / 4][i % 4];
    }
#pragma unroll
    for (int n = 0; n < N; n++) {
        const vector<float, 4> right = weights[first + n];
        if (!TF32) {
            const float rest[4] = {below_tf32(right[0]), below_tf32(right[1]), below_tf32(right[2]),
                                   below_tf32(right[3])};
            multiply_add(sum[n], high, rest);
            multiply_add(sum[n], low, right.part);
        }
        multiply_add(sum[n], high, right.part);
    }
}

// Writes a result to the 16 x 8 matrix at `corner`.
DEVICE void store_fragment(float *corner, int pitch, const float (&sum)[4])
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float pair[2] = {sum[2 * half], sum[2 * half + 1]};
        store(corner + (lane_line() + 8 * half) * pitch + 2 * lane_part(), pair);
    }
}

// The hidden unit and the sequence that a thread looks after. A thread with none may read the first.
struct Place {
    int unit, sequence, length;
    bool exists;

    DEVICE Place(const ty_recurrence_arguments &a, int first_sequence)
        : unit(blockIdx.x * TILE + threadIdx.x % TILE), sequence(first_sequence + threadIdx.x / TILE)
    {
        exists = unit < HIDDEN && sequence < a.batch;
        unit = exists ? unit : 0;
        sequence = exists ? sequence : 0;
        length = exists * (a.lengths ? (int)a.lengths[sequence] : a.steps);
    }

    // Its element of a [steps, batch, gates * hidden] array.
    DEVICE int64_t at(const ty_recurrence_arguments &a, int t, int gates = 1, int gate = 0) const
    {
        return (((int64_t)t * a.batch + sequence) * gates + gate) * HIDDEN + unit;
    }
};

struct Step {
    int t, before, after; // the last two are slots of the states

    DEVICE Step(const ty_recurrence_arguments &a, int number)
        : t(a.reverse ? a.steps - 1 - number : number), before(t + a.reverse), after(t + 1 - a.reverse)
    {
    }
};

// The weight from `input` to the block's row `row`, counted through its gates.
DEVICE float weight_at(const ty_recurrence_arguments &a, int row, int input)
{
    int unit = blockIdx.x * TILE + row % TILE;
    return unit < HIDDEN && input < HIDDEN
               ? as_weight(a.weight[(row / TILE * HIDDEN + unit) * HIDDEN + input])
               : 0;
}

// ---- Forwards ----

DEVICE float sigmoid_of(float x)
{
    return 1 / (1 + expf(-x));
}

// Moves h and c on by a step, and leaves in `gate` what the gradient needs.
DEVICE void advance(const float (&x)[4], const float (&recurrent)[4], float &h, float &c, float (&gate)[4])
{
    if (CELL == LSTM) {
#pragma unroll
        for (int g = 0; g < 4; g++)
            gate[g] = g == 2 ? tanhf(x[g] + recurrent[g]) : sigmoid_of(x[g] + recurrent[g]);
        c = gate[1] * c + gate[0] * gate[2];
        h = gate[3] * tanhf(c);
    } else if (CELL == GRU) {
        gate[0] = sigmoid_of(x[0] + recurrent[0]);
        gate[1] = sigmoid_of(x[1] + recurrent[1]);
        gate[2] = tanhf(x[2] + gate[0] * recurrent[2]);
        gate[3] = recurrent[2];
        h = gate[2] + gate[1] * (h - gate[2]);
    } else {
        h = CELL == RELU ? maximum(x[0] + recurrent[0], 0.0F) : tanhf(x[0] + recurrent[0]);
    }
}

DEVICE void load_state(float (&values)[4], const float *states, int sequence, int batch, int input)
{
    const float *from = states + (int64_t)sequence * HIDDEN + input;
#pragma unroll
    for (int i = 0; i < 4; i++)
        values[i] = HIDDEN % 4 != 0 && sequence < batch && input + i < HIDDEN ? from[i] : 0;
    if (HIDDEN % 4 == 0 && sequence < batch && input < HIDDEN)
        load(values, from);
}

// Adds the state's share of the thread's gates to `recurrent`. The warps divide the inputs among them.
DEVICE void add_recurrent(float (&recurrent)[4], Weights &weights, const float *states, int first_sequence,
                          int batch)
{
    __shared__ __align__(16) float shares[WARPS][TILE][PITCH];
    int warp = threadIdx.x / 32;
    float state[WARP_SLICES][2][4], sum[2 * GATES][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * WARP_SLICES; i++)
        load_state(state[i / 2][i % 2], states, first_sequence + lane_line() + i % 2 * 8, batch,
                   (warp * WARP_SLICES + i / 2) * TILE + 4 * lane_part());
#pragma unroll
    for (int s = 0; s < WARP_SLICES; s++)
        if (SLICES % WARPS == 0 || warp * WARP_SLICES + s < SLICES)
            accumulate(sum, state[s], weights, s * 2 * GATES);
#pragma unroll
    for (int n = 0; n < 2 * GATES; n++)
        store_fragment(&shares[warp][0][8 * n], PITCH, sum[n]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARPS * GATES; i++)
        recurrent[i % GATES] += shares[i / GATES][threadIdx.x / TILE][i % GATES * TILE + threadIdx.x % TILE];
}

DEVICE void recurrence_forward(const ty_recurrence_arguments &a)
{
    Weights weights;
#pragma unroll
    for (int s = 0; s < WARP_SLICES; s++)
#pragma unroll
        for (int i = 0; i < 8 * GATES; i++)
            weights[s * 2 * GATES + i / 4].part[i % 4] =
                weight_at(a, i / 4 * 8 + lane_line(),
                          (threadIdx.x / 32 * WARP_SLICES + s) * TILE + 4 * lane_part() + i % 4);

    Team team = {a.counters + blockIdx.y * TY_RECURRENCE_COUNTER_GAP, SLICES};
    for (int first = blockIdx.y * TILE; first < a.batch; first += gridDim.y * TILE) {
        Place place(a, first);
        float h = place.exists ? a.h[place.at(a, 0)] : 0, gate[4] = {};
        float c = place.exists && CELL == LSTM ? a.c[place.at(a, 0)] : 0;
        for (int number = 0; number <= a.steps; number++) {
            Step step(a, number);
            if (place.exists)
                a.states[place.at(a, step.before)] = h;
            if (number < a.steps)
                team.arrive();
            if (place.exists && CELL == LSTM)
                a.cells[place.at(a, step.before)] = c;
            if (place.exists && GATES > 1 && a.gates && number > 0)
#pragma unroll
                for (int g = 0; g < 4; g++)
                    a.gates[place.at(a, Step(a, number - 1).t, 4, g)] = gate[g];
            if (number == a.steps)
                break;

            float x[4] = {}, recurrent[4] = {};
#pragma unroll
            for (int g = 0; g < GATES; g++) {
                x[g] = place.exists ? a.projected[place.at(a, step.t, GATES, g)] : 0;
                recurrent[g] = place.exists && CELL == GRU && a.bias ? a.bias[g * HIDDEN + place.unit] : 0;
            }
            team.wait();
            add_recurrent(recurrent, weights, a.states + (int64_t)step.before * a.batch * HIDDEN, first,
                          a.batch);
            if (step.t < place.length)
                advance(x, recurrent, h, c, gate);
        }
    }
    team.leave();
}

// ---- Backwards ----

struct Saved {
    float gate[4], before, after; // the last two are of c for an LSTM, and otherwise of h
    float d_h, d_c;               // from outside the loop
};

// Of step `number`. Before the first step there are only the gradients.
// It has no branches: the compiler can merge one with the loop's own test, and then meets the loop's barriers
// with half a warp.
DEVICE Saved saved_at(const ty_recurrence_arguments &a, const Place &place, int number)
{
    Saved saved = {};
    Step step(a, number), kept(a, maximum(number, 0));
    const float *states = CELL == LSTM ? a.cells : a.states;
    saved.d_h = a.d_states[place.at(a, step.after)];
    saved.d_c = CELL == LSTM && a.d_cells ? a.d_cells[place.at(a, step.after)] : 0;
#pragma unroll
    for (int g = 0; g < 4; g++)
        saved.gate[g] = GATES > 1 ? a.gates[place.at(a, kept.t, 4, g)] : 0;
    saved.before = states[place.at(a, kept.before)];
    saved.after = states[place.at(a, kept.after)];
    return saved;
}

// Gives the gates' gradients, and leaves in d_h and d_c what reaches the earlier state past the weights.
DEVICE void retreat(const Saved &saved, float &d_h, float &d_c, float (&d_x)[4])
{
    const float *gate = saved.gate;
    if (CELL == LSTM) {
        float squashed = tanhf(saved.after), d_cell = d_c + d_h * gate[3] * (1 - squashed * squashed);
        d_x[0] = d_cell * gate[2] * gate[0] * (1 - gate[0]);
        d_x[1] = d_cell * saved.before * gate[1] * (1 - gate[1]);
        d_x[2] = d_cell * gate[0] * (1 - gate[2] * gate[2]);
        d_x[3] = d_h * squashed * gate[3] * (1 - gate[3]);
        d_c = d_cell * gate[1];
    } else if (CELL == GRU) {
        d_x[2] = d_h * (1 - gate[1]) * (1 - gate[2] * gate[2]);
        d_x[1] = d_h * (saved.before - gate[2]) * gate[1] * (1 - gate[1]);
        d_x[0] = d_x[2] * gate[3] * gate[0] * (1 - gate[0]);
    } else {
        d_x[0] = CELL == TANH ? d_h * (1 - saved.after * saved.after) : saved.after <= 0 ? 0 : d_h;
    }
    d_h = CELL == GRU ? d_h * gate[1] : 0;
}

// Sends each slice the gradient that reaches it through this block's gates. The warps divide the slices.
DEVICE void send_gradients(float *exchange, Weights &weights, const float (&d_recurrent)[4])
{
    __shared__ __align__(16) float rows[TILE][PITCH];
#pragma unroll
    for (int g = 0; g < GATES; g++)
        rows[threadIdx.x / TILE][g * TILE + threadIdx.x % TILE] = d_recurrent[g];
    __syncthreads();
    int first_slice = threadIdx.x / 32 * WARP_SLICES;
    if (first_slice >= SLICES)
        return;
    float sum[2 * WARP_SLICES][4] = {};
#pragma unroll
    for (int g = 0; g < GATES; g++) {
        float left[2][4];
        load(left[0], &rows[lane_line()][g * TILE + 4 * lane_part()]);
        load(left[1], &rows[lane_line() + 8][g * TILE + 4 * lane_part()]);
        accumulate(sum, left, weights, g * 2 * WARP_SLICES);
    }
#pragma unroll
    for (int n = 0; n < 2 * WARP_SLICES; n++)
        if (first_slice + n / 2 < SLICES)
            store_fragment(exchange + ((first_slice + n / 2) * SLICES + blockIdx.x) * THREADS + n % 2 * 8,
                           TILE, sum[n]);
}

DEVICE float receive_gradient(const float *exchange)
{
    float share[SLICES], total = 0;
#pragma unroll
    for (int s = 0; s < SLICES; s++)
        share[s] = exchange[(blockIdx.x * SLICES + s) * THREADS + threadIdx.x];
#pragma unroll
    for (int s = 0; s < SLICES; s++)
        total += share[s];
    return total;
}

DEVICE void recurrence_backward(const ty_recurrence_arguments &a)
{
    Weights weights;
#pragma unroll
    for (int g = 0; g < GATES; g++)
#pragma unroll
        for (int i = 0; i < 8 * WARP_SLICES; i++)
            weights[g * 2 * WARP_SLICES + i / 4].part[i % 4] =
                weight_at(a, g * TILE + 4 * lane_part() + i % 4,
                          threadIdx.x / 32 * WARP_SLICES * TILE + i / 4 * 8 + lane_line());

    Team team = {a.counters + blockIdx.y * TY_RECURRENCE_COUNTER_GAP, SLICES};
    for (int first = blockIdx.y * TILE; first < a.batch; first += gridDim.y * TILE) {
        Place place(a, first);
        Saved saved = saved_at(a, place, a.steps - 1);
        float d_h = saved.d_h, d_c = saved.d_c;
        for (int number = a.steps - 1; number >= 0; number--) {
            int t = Step(a, number).t;
            float d_x[4] = {};
            if (t < place.length)
                retreat(saved, d_h, d_c, d_x);
            const float d_recurrent[4] = {
                d_x[0], d_x[1], CELL == GRU && t < place.length ? d_x[2] * saved.gate[0] : d_x[2], d_x[3]};
            // Two buffers take turns, so that none is written while a slower block still reads it.
            float *exchange = a.exchange + (blockIdx.y * 2 + team.meetings % 2) * SLICES * SLICES * THREADS;
            send_gradients(exchange, weights, d_recurrent);
            team.arrive();
#pragma unroll
            for (int g = 0; g < GATES; g++) {
                if (place.exists)
                    a.d_projected[place.at(a, t, GATES, g)] = d_x[g];
                if (place.exists && CELL == GRU)
                    a.d_recurrent[place.at(a, t, GATES, g)] = d_recurrent[g];
            }
            saved = saved_at(a, place, number - 1);
            team.wait();
            d_h += receive_gradient(exchange) + saved.d_h;
            d_c += saved.d_c;
        }
        if (place.exists)
            a.d_h[place.at(a, 0)] = d_h;
        if (place.exists && CELL == LSTM)
            a.d_c[place.at(a, 0)] = d_c;
    }
    team.leave();
}
