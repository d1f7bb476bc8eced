// The lattices of connectionist temporal classification, one to a block. A backward lattice is the forward
// one of the reversed frames and states. With NARROW each thread has one state, and frames pass through
// shared memory.
// sample: ctc_lattice THREADS=128 DTYPE=TY_FLOAT32 NARROW=1
// sample: ctc_lattice THREADS=512 DTYPE=TY_FLOAT64 NARROW=0
#include "ctc.h"

typedef element_of<DTYPE> Real;

DEVICE Real log_sum(Real a, Real b, Real c)
{
    Real top = maximum(a, maximum(b, c));
    if (top == -INFINITY)
        return top;
    if constexpr (sizeof(Real) == 4)
        return top + logf(expf(a - top) + expf(b - top) + expf(c - top));
    else
        return top + log(exp(a - top) + exp(b - top) + exp(c - top));
}

DEVICE void ctc_lattice(const ty_ctc_arguments &a)
{
    const Real never = -INFINITY;
    int64_t n = blockIdx.x % a.batch, frames = a.frames[n], states = a.states[n];
    int64_t way = blockIdx.x < a.batch ? 1 : -1, first = way > 0 ? 0 : states - 1;
    int64_t start = way > 0 ? 0 : frames - 1, frame_stride = way * a.batch * a.classes,
            row_stride = way * a.width;
    Real *lattice = (Real *)a.lattices + blockIdx.x * a.time * a.width;
    for (int64_t s = threadIdx.x; s < a.width; s += THREADS)
        for (int64_t t = s < states ? frames : 0; t < a.time; t++)
            lattice[t * a.width + s] = never;

    const int64_t *label = a.labels + n * a.width + first;
    const Real *scores = (const Real *)a.scores + (start * a.batch + n) * a.classes;
    Real *rows = lattice + start * a.width + first;
#if NARROW
    constexpr int AHEAD = 8; // frames whose scores are in flight
    __shared__ Real recent[2][THREADS];
    int k = threadIdx.x;
    bool is_state = k < states, skips = is_state && k > 1 && label[k * way] != label[(k - 2) * way];
    scores += is_state ? label[k * way] : 0;
    Real own = never, coming[AHEAD], current[AHEAD];
    EACH_OF (j, AHEAD)
        coming[j] = j < frames ? scores[j * frame_stride] : 0;
    for (int64_t i = 0; i < frames; i += AHEAD) {
        EACH_OF (j, AHEAD) {
            current[j] = coming[j];
            coming[j] = i + AHEAD + j < frames ? scores[(i + AHEAD + j) * frame_stride] : 0;
        }
        EACH_OF (j, AHEAD)
            if (i + j < frames) {
                const Real *before = recent[~j & 1];
                own = i + j == 0 ? (k < 2 ? 0 : never)
                                 : log_sum(own, k ? before[k - 1] : never, skips ? before[k - 2] : never);
                recent[j & 1][k] = own += current[j];
                if (is_state)
                    rows[(i + j) * row_stride + k * way] = own;
                __syncthreads();
            }
    }
#else
    for (int64_t i = 0; i < frames; i++) {
        for (int64_t k = threadIdx.x; k < states; k += THREADS) {
            int64_t s = k * way;
            const Real *before = rows + (i - 1) * row_stride + s;
            bool skips = k > 1 && label[s] != label[s - 2 * way];
            Real paths = i == 0
                             ? (k < 2 ? 0 : never)
                             : log_sum(*before, k ? before[-way] : never, skips ? before[-2 * way] : never);
            rows[i * row_stride + s] = paths + scores[i * frame_stride + label[s]];
        }
        __syncthreads();
    }
#endif
}
