// Matmuls of 32-row tiles on the tensor cores, by one warp and straight from global memory.
//
// A sum may take its terms in any order, so each lane loads whole vectors and feeds them to the instruction
// as they come, with no trip through shared memory. Lane 4 * line + part holds rows 4 * line to 4 * line + 3
// of a tile, and quarter `part` of each. Elements are of half precision, or floats that are rounded to TF32.
#include "tensor_cores.cuh"

constexpr int TILE = 32;

// TILE rows of 64 bytes, which are DEPTH elements.
template <class T> struct Factor {
    static constexpr int EACH = 16 / sizeof(T), DEPTH = 4 * EACH;
    vector<T, EACH> row[4];
};

// TILE x TILE floats.
struct Sums {
    float row[4][8];
};

// ---- Loading. What lies past `rows` or `depth` is zero. LANES elements are aligned, and all in or out. ----

template <int LANES, int N, class T> DEVICE vector<T, N> load_some(const T *from, int count)
{
    constexpr int STEP = LANES < N ? LANES : N;
    vector<T, N> all = {};
#pragma unroll
    for (int i = 0; i < N; i += STEP) {
        vector<T, STEP> some = {};
        if (i < count)
            some = load_vector<STEP>(from + i);
        if constexpr (is_half<T> && STEP == 1) {
            all.part[i / 2] |= (unsigned)some[0].bits << i % 2 * 16;
        } else {
#pragma unroll
            for (int word = 0; word < some.WORDS; word++)
                all.part[i * sizeof(T) / 4 + word] = some.part[word];
        }
    }
    return all;
}

// From memory in which a row's elements are neighbours, and rows are `step` apart.
template <int LANES, class T> DEVICE Factor<T> load_rows(const T *corner, int step, int rows, int depth)
{
    Factor<T> tile;
    int first = lane_part() * tile.EACH;
#pragma unroll
    for (int r = 0; r < 4; r++) {
        int row = 4 * lane_line() + r;
        tile.row[r] =
            load_some<LANES, Factor<T>::EACH>(corner + (row * step + first), row < rows ? depth - first : 0);
    }
    return tile;
}

// A tile as it lies in memory where a column's elements are neighbours.
template <class T> struct Columns {
    vector<T, 4> column[Factor<T>::EACH];
};

template <int LANES, class T> DEVICE Columns<T> load_columns(const T *corner, int step, int rows, int depth)
{
    Columns<T> tile;
    int first = 4 * lane_line();
#pragma unroll
    for (int c = 0; c < Factor<T>::EACH; c++) {
        int column = lane_part() * Factor<T>::EACH + c;
        tile.column[c] =
            load_some<LANES, 4>(corner + (column * step + first), column < depth ? rows - first : 0);
    }
    return tile;
}

// The tile at `row` and `k` of a factor whose sums run along its rows, if ROWS, or else across them.
template <bool ROWS, int LANES, class T, class Index>
DEVICE auto load_tile(const T *x, Index step, int row, int rows, int k, int length)
{
    if constexpr (ROWS)
        return load_rows<LANES>(x + (row * step + k), step, rows - row, length - k);
    else
        return load_columns<LANES>(x + (k * step + row), step, rows - row, length - k);
}

template <class T> DEVICE Factor<T> as_factor(const Factor<T> &tile)
{
    return tile;
}

template <class T> DEVICE Factor<T> as_factor(const Columns<T> &tile)
{
    Factor<T> turned;
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int r = i / 4, word = i % 4;
        if constexpr (is_half<T>) {
            unsigned low = tile.column[2 * word].part[r / 2], high = tile.column[2 * word + 1].part[r / 2];
#ifdef __CUDA_ARCH__
            turned.row[r].part[word] = __byte_perm(low, high, r % 2 ? 0x7632 : 0x5410);
#else
            turned.row[r].part[word] = r % 2 ? low >> 16 | (high & 0xffff0000U) : (low & 0xffff) | high << 16;
#endif
        } else {
            turned.row[r].part[word] = tile.column[word].part[r];
        }
    }
    return turned;
}

// Rounds a result to half precision, as the factor of another matmul.
template <class T> DEVICE Factor<T> as_factor(const Sums &sums)
{
    return {{pack<T>(sums.row[0]), pack<T>(sums.row[1]), pack<T>(sums.row[2]), pack<T>(sums.row[3])}};
}

// ---- Multiplying: sums += a times the transpose of b ----

// A warp's shared memory for one factor, by columns.
template <class T> using Staging = vector<float, 4>[Factor<T>::DEPTH][TILE / 4 + 1];

// Without the tensor cores, through two stagings.
template <class T>
DEVICE void multiply_add_exactly(Sums &sums, const Factor<T> &a, const Factor<T> &b, Staging<T> *staged)
{
    EACH_OF (i, 2 * a.EACH) {
        const Factor<T> &x = i < a.EACH ? a : b;
        EACH_OF (r, 4)
            staged[i / a.EACH][lane_part() * a.EACH + i % a.EACH][lane_line()].part[r] =
                x.row[r].template as<float>(i % a.EACH);
    }
    __syncwarp();
#pragma unroll 4
    for (int k = 0; k < a.DEPTH; k++) {
        vector<float, 4> left = staged[0][k][lane_line()];
        vector<float, 4> right[] = {staged[1][k][2 * lane_part()], staged[1][k][2 * lane_part() + 1]};
        EACH_OF (i, 32)
            sums.row[i / 8][i % 8] += left[i / 8] * right[i % 8 / 4][i % 4];
    }
    __syncwarp();
}

#if HAS_TENSOR_CORES
template <class T> DEVICE void multiply_add(Sums &sums, const Factor<T> &a, const Factor<T> &b)
{
    unsigned left[4][4], right[4][4];
#pragma unroll
    for (int i = 0; i < 16; i++) {
        left[i / 4][i % 4] = for_tensor_cores(a.row[i / 4].part[i % 4]);
        right[i / 4][i % 4] = for_tensor_cores(b.row[i / 4].part[i % 4]);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int k = i / 8 * 2, r = i / 4 % 2 * 2, c = i % 4;
        warp_mma<T>(sums.row[r][c], sums.row[r][c + 4], sums.row[r + 1][c], sums.row[r + 1][c + 4],
                    {left[r][k], left[r + 1][k], left[r][k + 1], left[r + 1][k + 1]},
                    {right[c][k], right[c][k + 1]});
    }
}
#else
template <class T> DEVICE void multiply_add(Sums &sums, const Factor<T> &a, const Factor<T> &b)
{
#ifndef __CUDA_ARCH__ // the emulator; GPUs without the instruction never get here
    __shared__ Staging<T> staged[THREADS / 32][2];
    multiply_add_exactly(sums, a, b, staged[threadIdx.x / 32]);
#endif
}
#endif
