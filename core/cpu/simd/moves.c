/* Copies of small two-dimensional blocks: strided, transposed, broadcast, gathered and scattered. */
#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define LONGEST_OWN_COPY 2048 /* bytes */

/* Calls an inline function with `size`, as a constant, after the other arguments. */
#define WITH_CONSTANT_SIZE(function, ...) \
    (size == 4   ? function(__VA_ARGS__, 4) \
     : size == 8 ? function(__VA_ARGS__, 8) \
     : size == 2 ? function(__VA_ARGS__, 2) \
                 : function(__VA_ARGS__, 1))

/* `piece` is a constant, no more than `bytes`. The last piece may overlap the one before. */
TY_INLINE void copy_in_pieces(char *to, const char *from, size_t bytes, size_t piece)
{
    size_t i = 0;
    if (piece == TY_VECTOR_BYTES && bytes > 2 * piece) { /* stores that cross cache lines are slow */
        memcpy(to, from, piece);
        i = piece - (uintptr_t)to % piece;
    }
    for (; i + piece < bytes; i += piece) {
        memcpy(to + i, from + i, piece);
        __asm__ volatile(""); /* or the compiler turns the loop back into a call */
    }
    memcpy(to + bytes - piece, from + bytes - piece, piece);
}

/* Row i of `from` is moved by starts[i], if that is given. */
TY_INLINE void copy_rows_in_pieces(ty_grid to, ty_grid from, const int64_t *starts, int rows, int columns,
                                   int64_t size, size_t piece)
{
    size_t bytes = (size_t)(columns * size);
    for (int i = 0; i < rows; i++, to.data += to.row_stride * size, from.data += from.row_stride * size) {
        const char *row = from.data + (starts ? starts[i] * size : 0);
        if (piece)
            copy_in_pieces(to.data, row, bytes, piece);
        else
            memcpy(to.data, row, bytes);
    }
}

TY_INLINE void copy_rows(ty_grid to, ty_grid from, const int64_t *starts, int rows, int columns, int64_t size)
{
    int64_t bytes = columns * size;
    if (bytes > LONGEST_OWN_COPY)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 0);
    else if (bytes >= TY_VECTOR_BYTES)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, TY_VECTOR_BYTES);
    else if (bytes >= 32)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 32);
    else if (bytes >= 16)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 16);
    else if (bytes >= 8)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 8);
    else if (bytes >= 4)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 4);
    else if (bytes >= 2)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 2);
    else if (bytes)
        copy_rows_in_pieces(to, from, starts, rows, columns, size, 1);
}

TY_INLINE ty_grid part_from(ty_grid grid, int64_t row, int64_t column, int64_t size)
{
    grid.data += (row * grid.row_stride + column * grid.column_stride) * size;
    return grid;
}

/* Reverses the order of short rows that adjoin, such as an image's pixels, 16 bytes at a time.
 * Returns how many rows it has done. */
static int mirror_rows(char *to, const char *from, int rows, int bytes)
{
    int done = 0;
#ifdef TY_INTRINSIC
#define SOURCE(i, n) (16 - (n) - (i) / (n) * (n) + (i) % (n))
#define FOUR(i, n) SOURCE(i, n), SOURCE((i) + 1, n), SOURCE((i) + 2, n), SOURCE((i) + 3, n)
#define ORDER(n) \
    { \
        FOUR(0, n), FOUR(4, n), FOUR(8, n), FOUR(12, n) \
    }
    static const int8_t orders[][16] = {ORDER(1), ORDER(2), ORDER(3), ORDER(4), ORDER(5), ORDER(6), ORDER(7)};
    const __m128i order = _mm_loadu_si128((const __m128i *)orders[bytes - 1]);
    for (int step = 16 / bytes; (rows - done) * bytes >= 16; done += step) {
        __m128i latest = _mm_loadu_si128((const __m128i *)(from - (ptrdiff_t)(done - 1) * bytes - 16));
        _mm_storeu_si128((__m128i *)(to + (ptrdiff_t)done * bytes), _mm_shuffle_epi8(latest, order));
    }
#else
    (void)to, (void)from, (void)rows, (void)bytes;
#endif
    return done;
}

TY_INLINE void move_rows(ty_grid to, ty_grid from, int rows, int columns, int64_t size)
{
    int64_t bytes = columns * size;
    bool mirrors = bytes && bytes < 8 && rows > 16 && to.row_stride == columns && from.row_stride == -columns;
    int done = mirrors ? mirror_rows(to.data, from.data, rows, (int)bytes) : 0;
    copy_rows(part_from(to, done, 0, size), part_from(from, done, 0, size), NULL, rows - done, columns, size);
}

/* To every other element, as to one part of complex numbers. Those between may be another thread's, and are
 * left unwritten. Returns how many it has copied. */
TY_INLINE int store_apart(char *to, const char *from, int count, int64_t size)
{
    int done = 0;
#ifdef TY_INTRINSIC
    const __m256i twice =
        size == 4 ? _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3) : _mm256_setr_epi32(0, 1, 0, 1, 2, 3, 2, 3);
    for (int step = 16 / (int)size; done + step <= count; done += step) {
        __m256 spread = _mm256_permutevar8x32_ps(
            _mm256_castps128_ps256(_mm_loadu_ps((const float *)(from + done * size))), twice);
#ifdef TY_BUILD_AVX512
        _mm256_mask_storeu_ps(to + 2 * size * done, size == 4 ? 0x55 : 0x33, spread);
#else
        _mm256_maskstore_ps((float *)(to + 2 * size * done),
                            size == 4 ? _mm256_set1_epi64x(UINT32_MAX) : _mm256_setr_epi64x(-1, 0, -1, 0),
                            spread);
#endif
    }
#else
    (void)to, (void)from, (void)count, (void)size;
#endif
    return done;
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* The compiler makes vector code of each loop whose strides are constants. */
#define MOVES(T) \
    typedef T any_##T __attribute__((may_alias, aligned(1))); \
    TY_INLINE void collect_##T(ty_grid to, ty_grid from, int rows, int columns, int64_t stride) \
    { \
        for (int64_t i = 0; i < rows; i++) { \
            any_##T *restrict target = (any_##T *)to.data + i * to.row_stride; \
            const any_##T *restrict source = (const any_##T *)from.data + i * from.row_stride; \
            TY_INDEPENDENT for (int64_t j = 0; j < columns; j++) target[j] = source[j * stride]; \
        } \
    } \
    TY_INLINE void interleave_##T(any_##T *restrict to, ty_grid from, int rows, int columns) \
    { \
        const any_##T *restrict source = (const any_##T *)from.data; \
        TY_INDEPENDENT for (int64_t i = 0; i < rows; i++) TY_UNROLL for (int j = 0; j < columns; j++) \
            to[i * columns + j] = source[j * from.column_stride + i]; \
    } \
    TY_INLINE void move_##T(ty_grid to, ty_grid from, int rows, int columns) \
    { \
        bool interleaves = to.column_stride == 1 && to.row_stride == columns && from.row_stride == 1; \
        int64_t stride = to.column_stride == 1 && columns >= 8 ? from.column_stride : INT64_MAX; \
        if (interleaves && columns == 2) \
            interleave_##T((any_##T *)to.data, from, rows, 2); \
        else if (interleaves && columns == 3) \
            interleave_##T((any_##T *)to.data, from, rows, 3); \
        else if (interleaves && columns == 4) \
            interleave_##T((any_##T *)to.data, from, rows, 4); \
        else if (stride == -1) \
            collect_##T(to, from, rows, columns, -1); \
        else if (stride == 0) \
            collect_##T(to, from, rows, columns, 0); \
        else if (stride == 2) \
            collect_##T(to, from, rows, columns, 2); \
        else if (stride == 3) \
            collect_##T(to, from, rows, columns, 3); \
        else if (stride == 4) \
            collect_##T(to, from, rows, columns, 4); \
        else \
            move_singly(to, from, rows, columns, sizeof(T)); \
    }
// NOLINTEND(bugprone-macro-parentheses)

/* `size` is a constant wherever this is inlined, so each memcpy is one instruction. */
TY_INLINE void move_singly(ty_grid to, ty_grid from, int rows, int columns, int64_t size)
{
    bool spreads = size >= 4 && to.column_stride == 2 && from.column_stride == 1;
    for (int i = 0; i < rows; i++) {
        char *target = to.data + i * to.row_stride * size;
        const char *source = from.data + i * from.row_stride * size;
        _Pragma("GCC unroll 4") for (int j = spreads ? store_apart(target, source, columns, size) : 0;
                                     j < columns; j++)
            memcpy(target + j * to.column_stride * size, source + j * from.column_stride * size,
                   (size_t)size);
    }
}

MOVES(uint8_t)
MOVES(uint16_t)
MOVES(uint32_t)
MOVES(uint64_t)

TY_INLINE ty_grid swapped(ty_grid grid)
{
    return (ty_grid){grid.data, grid.column_stride, grid.row_stride};
}

typedef uint8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

/* The elements of the low or the high halves of a and b, taken in turn. */
TY_INLINE sixteen_bytes zip(sixteen_bytes a, sixteen_bytes b, int half, int size)
{
#if defined(TY_BUILD_NEON)
#define ZIP(bits, T) (sixteen_bytes)(half ? vzip2q_u##bits((T)a, (T)b) : vzip1q_u##bits((T)a, (T)b))
#elif defined(__SSE2__)
#define ZIP(bits, T) \
    (sixteen_bytes)(half ? _mm_unpackhi_epi##bits((__m128i)a, (__m128i)b) \
                         : _mm_unpacklo_epi##bits((__m128i)a, (__m128i)b))
#endif
#ifdef ZIP
    return size == 1 ? ZIP(8, uint8x16_t) : size == 2 ? ZIP(16, uint16x8_t) : ZIP(64, uint64x2_t);
#else
    sixteen_bytes both;
    for (int i = 0; i < 16; i++)
        both[i] = (i / size % 2 ? b : a)[half * 8 + i / size / 2 * size + i % size];
    return both;
#endif
}

/* A square with 16 bytes in each row. */
TY_INLINE void transpose_square(ty_grid to, ty_grid from, int size)
{
    int side = 16 / size;
    sixteen_bytes row[16], zipped[16];
    TY_EACH (i, side)
        row[i] = *(const sixteen_bytes *)(from.data + i * from.column_stride * size);
    TY_EACH (round, __builtin_ctz((unsigned)side)) {
        TY_EACH (i, side)
            zipped[i] = zip(row[i / 2], row[(i + side) / 2], (int)i % 2, size);
        TY_EACH (i, side)
            row[i] = zipped[i];
    }
    TY_EACH (i, side)
        *(sixteen_bytes *)(to.data + i * to.row_stride * size) = row[i];
}

static int side_of_block(size_t size)
{
    return size == 1 ? 16 : 8;
}

/* Rows of `to` and columns of `from` are contiguous. The last blocks may overlap those before. */
TY_INLINE void transpose_sized(ty_grid to, ty_grid from, int rows, int columns, int size)
{
    int side = side_of_block((size_t)size), step = 16 / size;
    for (int next_row = 0; next_row < rows; next_row += side)
        for (int next = 0, i = TY_MIN(next_row, rows - side); next < columns; next += side) {
            int j = TY_MIN(next, columns - side);
            ty_grid target = part_from(to, i, j, size), source = part_from(from, i, j, size);
            if (size == 4) {
                ty_transpose_8x8((float *)target.data, to.row_stride, (const float *)source.data,
                                 from.column_stride);
                continue;
            }
            for (int down = 0; down < side; down += step)
                TY_EACH (k, side / step)
                    transpose_square(part_from(target, down, k * step, size),
                                     part_from(source, down, k * step, size), size);
        }
}

TY_INLINE void transpose(ty_grid to, ty_grid from, int rows, int columns, size_t size)
{
    to.column_stride = from.row_stride = 1;
    WITH_CONSTANT_SIZE(transpose_sized, to, from, rows, columns);
}

TY_INLINE bool is_one_row(ty_grid grid, int columns)
{
    return grid.row_stride == grid.column_stride * columns;
}

/* All is inlined: copying a grid whole would wait for the stores that have just made it. */
static void move(const ty_grid *target, const ty_grid *source, int rows, int columns, size_t size)
{
    ty_grid to = *target, from = *source;
    if (is_one_row(to, columns) && is_one_row(from, columns))
        columns *= rows, rows = 1;
    bool copies = to.column_stride == 1 && from.column_stride == 1;
    bool interleaves = to.column_stride == 1 && is_one_row(to, columns) && from.row_stride == 1;
    bool runs_down = to.column_stride != 1 && to.row_stride == 1 && rows > 1;
    if (columns == 1 || runs_down || (columns < 8 && rows > columns && !copies && !interleaves)) {
        to = swapped(to), from = swapped(from);
        int across = rows;
        rows = columns, columns = across;
    }
    if (to.column_stride == 1 && from.column_stride == 1)
        move_rows(to, from, rows, columns, (int64_t)size);
    else if (rows == 1 && to.column_stride == 1 && !from.column_stride &&
             !memcmp(from.data, from.data + 1, size - 1))
        memset(to.data, *from.data, (size_t)columns * size);
    else if (TY_MIN(rows, columns) >= side_of_block(size) && to.column_stride == 1 && from.row_stride == 1 &&
             from.column_stride > 1)
        transpose(to, from, rows, columns, size);
    else if (size == 4)
        move_uint32_t(to, from, rows, columns);
    else if (size == 8)
        move_uint64_t(to, from, rows, columns);
    else if (size == 2)
        move_uint16_t(to, from, rows, columns);
    else
        move_uint8_t(to, from, rows, columns);
}

/* The offsets of a vector often lie between those of its ends, a vector apart at most, as they do for
 * padding, mirroring and repeating. One load and a permutation then serve. */
TY_INLINE bool pick_nearby(float *to, const float *row, const int64_t *offset)
{
#ifdef TY_INTRINSIC
    typedef int64_t longs __attribute__((vector_size(2 * TY_VECTOR_BYTES), aligned(8), may_alias));
    int64_t low = TY_MIN(offset[0], offset[TY_LANES - 1]),
            span = TY_MAX(offset[0], offset[TY_LANES - 1]) - low;
    if (span >= TY_LANES)
        return false;
    longs apart = *(const longs *)offset - low;
    ty_ints lane = __builtin_convertvector(apart, ty_ints);
    ty_ints outside = __builtin_convertvector(apart >> 31, ty_ints) | (lane > (int32_t)span);
    ty_floats near = ty_load_part(row + low, (int)span + 1);
#ifdef TY_BUILD_AVX512
    ty_store(to, _mm512_permutexvar_ps((__m512i)lane, near));
    return !_mm512_test_epi32_mask((__m512i)outside, (__m512i)outside);
#else
    ty_store(to, _mm256_permutevar8x32_ps(near, (__m256i)lane));
    return _mm256_testz_si256((__m256i)outside, (__m256i)outside);
#endif
#else
    (void)to, (void)row, (void)offset;
    return false;
#endif
}

/* A test for near offsets is slow where it fails at random, so it is tried only on long stretches or
 * those that all rows share, and only until it fails. */
TY_INLINE void pick_singly(char *to, const char *row, const int64_t *offset, int64_t j, int64_t end,
                           bool are_shared, int64_t size)
{
    bool tries = size == 4 && (are_shared || end - j >= 8 * TY_LANES);
    while (tries && j + TY_LANES <= end && pick_nearby((float *)to + j, (const float *)row, offset + j))
        j += TY_LANES;
    _Pragma("GCC unroll 4") for (; j < end; j++) memcpy(to + j * size, row + offset[j] * size, (size_t)size);
}

/* A few columns, each with one offset. */
TY_INLINE void pick_columns(ty_grid to, ty_grid from, const int64_t *offset, int rows, int columns,
                            int64_t size)
{
    for (int j = 0; j < columns; j++) {
        ty_grid source = part_from(from, 0, j, size);
        source.data += offset[j] * size;
        move_singly(swapped(part_from(to, 0, j, size)), swapped(source), 1, rows, size);
    }
}

/* Each run goes down all the rows at once. The other columns then find their rows in the cache. */
TY_INLINE void pick_from_starts(ty_grid to, ty_grid from, ty_offsets offsets, int rows, int columns,
                                int64_t size)
{
    const int64_t *offset = (const int64_t *)offsets.grid.data;
    const ty_run_of_columns none = {columns, columns}, *runs = offsets.runs ? offsets.runs : &none;
    for (const ty_run_of_columns *run = runs; run->start < columns; run++)
        copy_rows(part_from(to, 0, run->start, size),
                  (ty_grid){from.data + offset[run->start] * size, from.row_stride}, offsets.starts, rows,
                  run->end - run->start, size);
    for (int j = 0; j < columns; j = runs++->end)
        for (; j < runs->start; j++) {
            char *target = to.data + j * size;
            const char *source = from.data + (j * from.column_stride + offset[j]) * size;
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < rows; i++)
                memcpy(target + i * to.row_stride * size,
                       source + (i * from.row_stride + offsets.starts[i]) * size, (size_t)size);
        }
}

TY_INLINE void pick_sized(ty_grid to, ty_grid from, ty_offsets offsets, int rows, int columns, int64_t size)
{
    const int64_t *offset = (const int64_t *)offsets.grid.data;
    int64_t down = offsets.grid.row_stride, across = offsets.grid.column_stride;
    if (!across && from.column_stride == 1 && down == 1) {
        copy_rows(to, from, offset, rows, columns, size);
        return;
    }
    if (!down && across && columns < 8 && rows > columns) {
        pick_columns(to, from, offset, rows, columns, size);
        return;
    }
    for (int i = 0; i < rows; i++, offset += down) {
        char *target = to.data + i * to.row_stride * size, *row = from.data + i * from.row_stride * size;
        if (!across) {
            move_singly((ty_grid){target, 0, 1}, (ty_grid){row + *offset * size, 0, from.column_stride}, 1,
                        columns, size);
        } else if (from.column_stride) {
            _Pragma("GCC unroll 4") for (int64_t j = 0; j < columns; j++)
                memcpy(target + j * size, row + (j * from.column_stride + offset[j]) * size, (size_t)size);
        } else {
            int j = 0;
            for (const ty_run_of_columns *run = offsets.runs; run && run->start < columns; j = run++->end) {
                pick_singly(target, row, offset, j, run->start, !down, size);
                copy_rows((ty_grid){target + run->start * size}, (ty_grid){row}, offset + run->start, 1,
                          run->end - run->start, size);
            }
            pick_singly(target, row, offset, j, columns, !down, size);
        }
    }
}

static void pick(const ty_grid *to, const ty_grid *from, const ty_offsets *offsets, int rows, int columns,
                 size_t size)
{
    ty_grid target = {to->data, to->row_stride, 1}, source = *from;
    if (offsets->starts) {
        WITH_CONSTANT_SIZE(pick_from_starts, target, source, *offsets, rows, columns);
        return;
    }
    if (offsets->grid.row_stride || offsets->grid.column_stride) {
        WITH_CONSTANT_SIZE(pick_sized, target, source, *offsets, rows, columns);
        return;
    }
    source.data += *(const int64_t *)offsets->grid.data * (int64_t)size;
    move(&target, &source, rows, columns, size);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* `combined` joins the old element a and the new one b. The steps are constants in the usual cases. */
#define PUT(name, T, combined) \
    TY_INLINE void name##_run_##T(T *to, const T *value, int count) \
    { \
        TY_INDEPENDENT for (int j = 0; j < count; j++) \
        { \
            __attribute__((unused)) T a = to[j], b = value[j]; \
            to[j] = (T)(combined); \
        } \
    } \
    TY_INLINE void name##_singly_##T(T *to, int64_t step, const int64_t *offset, int64_t offset_step, \
                                     const T *value, int64_t value_step, int count) \
    { \
        _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j++) \
        { \
            T *target = to + j * step + offset[j * offset_step]; \
            __attribute__((unused)) T a = *target, b = value[j * value_step]; \
            *target = (T)(combined); \
        } \
    } \
    static void name##_##T(const ty_grid *target, const ty_grid *source, const ty_offsets *where, int rows, \
                           int columns) \
    { \
        const ty_grid to = *target, values = *source, offsets = where->grid; \
        T *row = (T *)to.data; \
        const T *value = (const T *)values.data; \
        const int64_t *offset = (const int64_t *)offsets.data; \
        if (values.column_stride == 1 && !offsets.column_stride && to.column_stride == 1) \
            EACH_ROW name##_run_##T(row + *offset, value, columns); \
        else if (values.column_stride != 1 || !offsets.column_stride || to.column_stride) \
            EACH_ROW name##_singly_##T(row, to.column_stride, offset, offsets.column_stride, value, \
                                       values.column_stride, columns); \
        else \
            EACH_ROW \
            { \
                int j = 0; \
                for (const ty_run_of_columns *run = where->runs; run && run->start < columns; \
                     j = run++->end) { \
                    name##_singly_##T(row, 0, offset + j, 1, value + j, 1, run->start - j); \
                    name##_run_##T(row + offset[run->start], value + run->start, run->end - run->start); \
                } \
                name##_singly_##T(row, 0, offset + j, 1, value + j, 1, columns - j); \
            } \
    }
#define EACH_ROW \
    for (int i = 0; i < rows; \
         i++, row += to.row_stride, value += values.row_stride, offset += offsets.row_stride)
#define PUTS(T, Wrapping, larger, smaller) \
    PUT(add, T, (Wrapping)a + (Wrapping)b) \
    PUT(mul, T, (Wrapping)a *(Wrapping)b) \
    PUT(max, T, a != a ? a : (larger)) \
    PUT(min, T, a != a ? a : (smaller))
/* As vectors, or the compiler makes a branch of the comparison. */
PUTS(float, float, ty_larger(ty_splat(a), ty_splat(b))[0], ty_smaller(ty_splat(a), ty_splat(b))[0])
PUTS(double, double, a > b ? a : b, a < b ? a : b)
PUTS(int64_t, uint64_t, TY_MAX(a, b), TY_MIN(a, b))
PUT(put, uint8_t, b)
PUT(put, uint16_t, b)
PUT(put, uint32_t, b)
PUT(put, uint64_t, b)

#define SPREAD(T) \
    for (ptrdiff_t i = 0; i < rows; i++) { \
        typedef T vector __attribute__((vector_size(TY_VECTOR_BYTES), aligned(sizeof(T)), may_alias)); \
        T element; \
        memcpy(&element, (const T *)from + i, sizeof element); \
        for (ptrdiff_t j = 0; j < columns; j += TY_VECTOR_BYTES / sizeof(T)) \
            *(vector *)((T *)to + i * columns + j) = element + (vector){0}; \
    }
// NOLINTEND(bugprone-macro-parentheses)

static void spread(void *to, const void *from, int rows, int columns, size_t size)
{
    if (size == 4) {
        SPREAD(uint32_t)
    } else if (size == 8) {
        SPREAD(uint64_t)
    } else if (size == 2) {
        SPREAD(uint16_t)
    } else {
        SPREAD(uint8_t)
    }
}

static void count_from(int64_t *to, int64_t first, int64_t step, int count)
{
    uint64_t next = (uint64_t)first;
    for (int j = 0; j < count; j++, next += (uint64_t)step)
        to[j] = (int64_t)next;
}

void TY_SIMD(ty_install_moves)(ty_tile_kernels *table)
{
#define ANY(name) \
    { \
        name##_float, name##_double, name##_int64_t \
    }
    static const ty_tile_kernels own = {.put = {put_uint8_t, put_uint16_t, put_uint32_t, put_uint64_t},
                                        .combine = {ANY(add), ANY(mul), ANY(max), ANY(min)}};
    memcpy(table->combine, own.combine, sizeof own.combine);
    memcpy(table->put, own.put, sizeof own.put);
    table->move = move;
    table->pick = pick;
    table->spread = spread;
    table->count_from = count_from;
}
