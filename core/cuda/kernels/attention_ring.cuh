// The way of flash_attention.cu's streamed tiles into shared memory: a ring of STAGES, each with two tiles
// and NOTES rows of words. `plan` gives a turn's `Delivery`. Every warp takes each turn, and gives it back
// once its matmuls have read it.

struct Delivery {
    int batch, head, first;
    Span rows;        // the positions outside it read as zeros
    const int *notes; // rows that lie `padded_queries` apart
};

template <int NOTES> struct Stages {
    char *start;

    DEVICE Streamed tile(unsigned turn, int i) const
    {
        return {start + (2 * (turn % STAGES) + i) * Streamed::BYTES};
    }

    template <class T = int> DEVICE T *notes(unsigned turn, int note) const
    {
        return (T *)tile(0, 2 * STAGES).start + (turn % STAGES * NOTES + note) * STEP;
    }
};

#if BOXED && defined(__CUDA_ARCH_FEAT_SM90_ALL)
// The last warp to give a stage back has the copy engine fill it again, so warps never wait for each other,
// and some multiply while others work out weights.
template <int NOTES, class Plan> struct Ring : Stages<NOTES> {
    const Arguments &a;
    Plan plan;
    int turns;

    // A barrier must follow.
    DEVICE Ring(const Arguments &a, char *start, int turns, Plan plan)
        : Stages<NOTES>{start}, a(a), plan(plan), turns(turns)
    {
        if (threadIdx.x == 0) {
            EACH_OF (stage, STAGES) {
                is_full(stage).set_up(1);
                *returns(stage) = 0;
            }
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
            for (int turn = 0; turn < min(turns, STAGES); turn++)
                fill(turn);
        }
    }

    static DEVICE Barrier is_full(unsigned turn)
    {
        __shared__ uint64_t barriers[STAGES];
        return {shared_address(barriers + turn % STAGES)};
    }

    static DEVICE unsigned *returns(unsigned turn)
    {
        __shared__ unsigned counts[STAGES];
        return counts + turn % STAGES;
    }

    DEVICE void fill(int turn) const
    {
        Delivery d = plan(turn);
        is_full(turn).arrive_expecting(2 * Streamed::BYTES + NOTES * STEP * sizeof(int));
        EACH_OF (i, 2)
            EACH_OF (panel, Streamed::PANELS)
                load_box(shared_address(this->tile(turn, i).start) + panel * Streamed::PANEL_BYTES,
                         &a.boxes[i], {64 * panel, d.first, d.head, d.batch}, is_full(turn));
        EACH_OF (note, NOTES)
            load_bytes(shared_address(this->notes(turn, note)), d.notes + note * a.padded_queries,
                       STEP * sizeof(int), is_full(turn));
    }

    DEVICE void take(int turn) const
    {
        is_full(turn).wait((unsigned)turn / STAGES);
        if (NOTES) // the streamed queries end with their tensor, past which the engine reads zeros
            return;
        Delivery d = plan(turn);
        if (d.rows.from <= d.first && d.rows.to >= min(d.first + STEP, a.call.keys))
            return;
#pragma unroll 1
        for (int i = threadIdx.x; i < 2 * Streamed::BYTES / 16; i += THREADS)
            if (!d.rows.has(d.first + i / 8 % STEP))
                ((float4 *)this->tile(turn, 0).start)[i] = {};
        finish_copies();
    }

    DEVICE void give_back(int turn) const
    {
        if (turn >= 0 && turn + STAGES < turns && threadIdx.x % 32 == 0 &&
            atomicInc(returns(turn), WARPS - 1) == WARPS - 1)
            fill(turn + STAGES);
        __syncwarp();
    }
};
#else
// All warps meet before each turn, and then copy a part of the next.
template <int NOTES, class Plan> struct Ring : Stages<NOTES> {
    const Arguments &a;
    Plan plan;
    int turns;

    DEVICE Ring(const Arguments &a, char *start, int turns, Plan plan)
        : Stages<NOTES>{start}, a(a), plan(plan), turns(turns)
    {
        if (turns > 0)
            fill(0);
    }

    DEVICE void fill(int turn) const
    {
        Delivery d = plan(turn);
        EACH_OF (i, 2) {
            const ty_heads &x = NOTES ? i ? a.d_out : a.call.q : i ? a.call.v : a.call.k;
            this->tile(turn, i).fetch(row_of<Element>(x, d.batch, d.head, d.first), x.stride[2],
                                      d.rows.to - d.first, i ? VALUE_WIDTH : WIDTH,
                                      MASK ? d.rows.from - d.first : 0);
        }
        int note = threadIdx.x / (STEP / 4), at = threadIdx.x % (STEP / 4) * 4;
        static_assert(NOTES * STEP / 4 <= THREADS);
        if (note < NOTES)
            start_copy(this->notes(turn, note) + at, d.notes + note * a.padded_queries + at, true);
    }

    DEVICE void take(int turn) const
    {
        if (turn > 0)
            finish_copies();
        if (turn + 1 < turns)
            fill(turn + 1);
    }

    DEVICE void give_back(int) const
    {
    }
};
#endif

template <int NOTES, class Plan>
DEVICE Ring<NOTES, Plan> ring_of(const Arguments &a, char *start, int turns, Plan plan)
{
    Ring<NOTES, Plan> ring(a, start, turns, plan);
    finish_copies();
    return ring;
}

// Calls `work` with each turn in `own`, which are those of the warp's group, and room for its scores. In the
// last `narrow_turns`, only the first NARROW positions count. `work` gives the turn before back.
template <class Ring, class Work>
DEVICE void take_turns(const Ring &ring, Span own, int narrow_turns, Work work)
{
    int turn = 0;
    auto until = [&](int end, auto each) {
#pragma unroll 1
        for (; turn < end; turn++) {
            ring.take(turn);
            each();
        }
    };
    auto pass = [&] { ring.give_back(turn - 1); };
    if (WARPS > 4)
        until(min(own.from, ring.turns), pass);
    until(own.to - (NARROW ? narrow_turns : 0), [&] { work(turn, Sums<STEP>{}); });
#if NARROW
    until(own.to, [&] { work(turn, Sums<NARROW>{}); });
#endif
    if (WARPS > 4)
        until(ring.turns, pass);
    __syncthreads();
}
