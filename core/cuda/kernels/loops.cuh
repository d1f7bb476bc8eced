// What generated loops are made of. The source defines index_t first.
#include "passing.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)
#define PAIRED _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")

// ---- Indices ----

// Divides numbers below 2^31 with a multiplication.
struct divisor {
    unsigned multiplier, shift;
};

DEVICE int quotient(int n, divisor by)
{
    return (__umulhi(n, by.multiplier) + n) >> by.shift;
}

DEVICE index_t quotient(index_t n, index_t by)
{
    return sizeof n == 4 ? (index_t)((unsigned)n / (unsigned)by) : (index_t)((uint64_t)n / (uint64_t)by);
}

// How far `sought` lies past the start of a slot, or else a number that no slot is wide enough for.
DEVICE unsigned place_in_slot(int64_t sought, index_t start)
{
    if constexpr (sizeof start == 4)
        return (sought == (int)sought ? (unsigned)sought : 0x7fffffffU) - start;
    else
        return minimum<uint64_t>((uint64_t)sought - start, 64);
}

// `sorted` starts with 0.
template <int N> DEVICE int last_not_above(const unsigned (&sorted)[N], unsigned x)
{
    int found = 0;
#pragma unroll
    for (int step = 2048; step > 0; step /= 2)
        if (step < N && found + step < N && sorted[found + step] <= x)
            found += step;
    return found;
}

// ---- Memory ----

template <class T, int N> struct elements {
    T part[N];

    template <class To> DEVICE To as(int i) const
    {
        return convert<To>(part[i]);
    }
};

template <int N, class T> DEVICE bool is_aligned(const T *address)
{
    return (uint64_t)address % alignof(vector<T, N>) == 0;
}

template <int N, class T> DEVICE elements<T, N> load_strided(const T *address, index_t stride)
{
    elements<T, N> loaded;
    UNROLLED(e, N) loaded.part[e] = address[e * stride];
    return loaded;
}

template <int N, class T> DEVICE elements<T, N> load_anywhere(const T *address)
{
    if (!is_aligned<N>(address))
        return load_strided<N>(address, 1);
    vector<T, N> whole = load_vector<N>(address);
    elements<T, N> loaded;
    UNROLLED(e, N) loaded.part[e] = whole[e];
    return loaded;
}

template <class T> DEVICE uint64_t bits_of(T value)
{
    union {
        uint64_t bits;
        T value;
    } both = {0};
    both.value = value;
    return both.bits;
}

template <int N, class T, class From>
DEVICE void store_changes(T *address, const From (&values)[N], const vector<T, N> &before)
{
    vector<T, N> now = pack<T>(values);
    bool changes = false;
    UNROLLED(i, sizeof now.part / sizeof now.part[0])
    changes |= bits_of(now.part[i]) != bits_of(before.part[i]);
    if (changes)
        *(vector<T, N> *)address = now;
}

template <int N, class T, class From>
DEVICE void store_strided(T *address, index_t stride, const From (&values)[N])
{
    UNROLLED(e, N) address[e * stride] = convert<T>(values[e]);
}

// A maximum or minimum that changes nothing, as most do, needs no atomic.
template <class Op, class Bits, class T> DEVICE void atomic_combine(Bits *address, T value)
{
    union {
        Bits bits;
        T value;
    } seen = {*(volatile Bits *)address}, wanted;
    for (;;) {
        Bits expected = seen.bits;
        wanted.value = Op::combine(seen.value, value);
        if (wanted.bits == expected || (seen.bits = atomicCAS(address, expected, wanted.bits)) == expected)
            return;
    }
}

// Op is a reduction, or void to overwrite.
template <class Op, class T, class From> DEVICE void put(T *address, From value)
{
    if constexpr (is_same<Op, void>)
        *address = convert<T>(value);
    else if constexpr (is_same<Op, Sum>)
        atomic_add(address, value);
    else if constexpr (sizeof(T) == 4)
        atomic_combine<Op>((unsigned *)address, value);
    else
        atomic_combine<Op>((uint64_t *)address, value);
}

template <class Op, int N, class T, class From> DEVICE void put_slot(T *address, const From (&values)[N])
{
    if (is_aligned<N>(address)) {
        if constexpr (is_same<Op, void>)
            return store(address, values);
        else if constexpr (is_same<Op, Sum> && is_same<T, float> && N == 4)
            return atomic_add4(address, pack<float>(values).part);
    }
    UNROLLED(e, N) put<Op>(address + e, values[e]);
}

// ---- Reductions ----

typedef Sum reduce_sum;
typedef Product reduce_prod;
typedef Max reduce_amax;
typedef Min reduce_amin;

template <class Op, class T, int N> DEVICE void clear(T (&total)[N])
{
    UNROLLED(e, N) total[e] = Op::template identity<T>();
}

template <class Op, class T> DEVICE void accumulate(T &total, T x)
{
    total = Op::combine(total, x);
}

// A row's lanes are neighbours. Each SITE has its own shared memory, so one barrier is enough.
template <class Op, int LANES, int SITE, class T> DEVICE T combine_row(T x)
{
    constexpr int WARPS = LANES / 32;
    x = warp_reduce<Op, (LANES < 32 ? LANES : 32)>(x);
    if constexpr (WARPS > 1) {
        __shared__ T of_warp[THREADS / 32];
        if (threadIdx.x % 32 == 0)
            of_warp[threadIdx.x / 32] = x;
        __syncthreads();
        x = warp_reduce<Op, WARPS>(of_warp[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS]);
    }
    return x;
}

// A block's columns meet in shared memory, where each warp leaves a row. A column's lanes are THREADS / LANES
// threads apart.
template <class T, int LANES, int N> struct column_table {
    static constexpr int GROUPS = THREADS / LANES, SPAN = GROUPS < 32 ? 32 : GROUPS, ROWS = THREADS / SPAN;
    vector<T, N> row[ROWS][GROUPS];

    template <class Op> DEVICE void write(T (&total)[N])
    {
#pragma unroll
        for (int distance = GROUPS; distance < 32; distance *= 2)
            UNROLLED(e, N) accumulate<Op>(total[e], __shfl_xor_sync(ALL_LANES, total[e], distance));
        if (threadIdx.x % SPAN < GROUPS)
            row[threadIdx.x / SPAN][threadIdx.x % SPAN] = pack<T>(total);
    }

    template <class Op> DEVICE T read(unsigned column)
    {
        T x[ROWS];
        UNROLLED(r, ROWS) x[r] = row[r][column / N].part[column % N];
#pragma unroll
        for (int distance = 1; distance < ROWS; distance *= 2)
            UNROLLED(r, ROWS / (2 * distance)) accumulate<Op>(x[2 * r * distance], x[(2 * r + 1) * distance]);
        return x[0];
    }
};

// One for all of a kernel's reductions.
template <class Table> DEVICE Table &common_table()
{
    __shared__ Table table;
    return table;
}

template <class Op, int LANES, class T, int N> DEVICE void combine_columns(T (&total)[N])
{
    if constexpr (LANES > 1) {
        auto &table = common_table<column_table<T, LANES, N>>();
        __syncthreads();
        table.template write<Op>(total);
        __syncthreads();
        for (unsigned column = threadIdx.x; column < THREADS / LANES * N; column += THREADS)
            table.row[0][column / N].part[column % N] = table.template read<Op>(column);
        __syncthreads();
        load(total, table.row[0][threadIdx.x % (THREADS / LANES)].part);
    }
}

// Gives every lane of a group the same combined result.
template <class Op, int LANES, bool COLUMNS, int SITE, class T, int N>
DEVICE void combine_lanes(T (&total)[N])
{
    if constexpr (COLUMNS)
        combine_columns<Op, LANES>(total);
    else
        total[0] = combine_row<Op, LANES, SITE>(total[0]);
}

// Scratch is a row of cells, each with room for 8 bytes from every column or row.
template <class T, int N> DEVICE T *in_cell(char *scratch, index_t cell, index_t groups, index_t group)
{
    return (T *)(scratch + (int64_t)cell * groups * N * 8) + group * N;
}

template <class T, int N>
DEVICE void store_cell(char *scratch, index_t cell, index_t groups, index_t group, const T (&values)[N])
{
    store(in_cell<T, N>(scratch, cell, groups, group), values);
}

template <class T, int N>
DEVICE void load_cell(char *scratch, index_t cell, index_t groups, index_t group, T (&values)[N])
{
    load(values, in_cell<T, N>(scratch, cell, groups, group));
}

template <class Op, class T, int N>
DEVICE void accumulate_cell(char *scratch, index_t cell, index_t groups, index_t group, T (&total)[N])
{
    T values[N];
    load_cell(scratch, cell, groups, group, values);
    UNROLLED(e, N) accumulate<Op>(total[e], values[e]);
}

// `parts` has a row for each block.
template <int LANES, class T, int UNROLL, int N>
DEVICE void store_sums(T *parts, int slots, T (&sums)[UNROLL][N])
{
    constexpr int GROUPS = THREADS / LANES;
    T *start = parts + (int64_t)blockIdx.x * slots * N;
    if constexpr (GROUPS == 1) {
        UNROLLED(u, UNROLL)
        if (u * LANES + threadIdx.x < slots)
            store(start + (u * LANES + threadIdx.x) * N, sums[u]);
    } else {
        auto &table = common_table<vector<T, N>[GROUPS][UNROLL * LANES]>();
        __syncthreads();
        UNROLLED(u, UNROLL) table[threadIdx.x / LANES][u * LANES + threadIdx.x % LANES] = pack<T>(sums[u]);
        __syncthreads();
        ROLLED for (int slot = threadIdx.x; slot < slots; slot += THREADS)
        {
            T total[N] = {};
            PAIRED for (int group = 0; group < GROUPS; group++) UNROLLED(e, N) total[e] +=
                table[group][slot].part[e];
            store(start + slot * N, total);
        }
    }
}

#include "primitives.cuh"
