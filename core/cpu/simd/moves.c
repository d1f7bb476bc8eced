/* Copies of small two-dimensional blocks: strided, transposed, broadcast, gathered and scattered. */
#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

#define LONGEST_OWN_COPY 2048 /* bytes */

/* `piece` is a constant, no more than `bytes`. The last piece may overlap the one before. */
TY_INLINE void copy_in_pieces(char *to, const char *from, size_t bytes, size_t piece)
{
    for (size_t i = 0; i + piece < bytes; i += piece) {
        memcpy(to + i, from + i, piece);
        __asm__ volatile(""); /* or the compiler turns the loop back into a call */
    }
    memcpy(to + bytes - piece, from + bytes - piece, piece);
}

TY_INLINE void copy_rows_in_pieces(ty_grid to, ty_grid from, int rows, size_t bytes, size_t piece)
{
    for (int i = 0; i < rows; i++, to.data += to.row_stride, from.data += from.row_stride)
        copy_in_pieces(to.data, from.data, bytes, piece);
}

/* Reverses the order of short rows that adjoin, such as an image's pixels, 16 bytes at a time.
 * Returns how many rows it has done. */
static int mirror_rows(char *to, const char *from, int rows, int bytes)
{
    int done = 0;
#ifdef TY_INTRINSIC
    char order[16];
    for (int i = 0, start = 16 - bytes; i < 16; start -= bytes)
        for (int k = 0; k < bytes && i < 16; k++)
            order[i++] = (char)TY_MAX(start + k, 0);
    for (int step = 16 / bytes; (rows - done) * bytes >= 16; done += step) {
        __m128i latest = _mm_loadu_si128((const __m128i *)(from - (ptrdiff_t)(done - 1) * bytes - 16));
        _mm_storeu_si128((__m128i *)(to + (ptrdiff_t)done * bytes),
                         _mm_shuffle_epi8(latest, _mm_loadu_si128((const __m128i *)order)));
    }
#else
    (void)to, (void)from, (void)rows, (void)bytes;
#endif
    return done;
}

/* Strides count bytes. */
TY_INLINE void copy_rows(ty_grid to, ty_grid from, int rows, size_t bytes)
{
    if (bytes && bytes < 8 && rows > 16 && to.row_stride == (int64_t)bytes &&
        from.row_stride == -to.row_stride) {
        int done = mirror_rows(to.data, from.data, rows, (int)bytes);
        to.data += done * to.row_stride, from.data += done * from.row_stride, rows -= done;
    }
    if (bytes > LONGEST_OWN_COPY)
        for (int i = 0; i < rows; i++)
            memcpy(to.data + i * to.row_stride, from.data + i * from.row_stride, bytes);
    else if (bytes >= TY_VECTOR_BYTES)
        copy_rows_in_pieces(to, from, rows, bytes, TY_VECTOR_BYTES);
    else if (bytes >= 32)
        copy_rows_in_pieces(to, from, rows, bytes, 32);
    else if (bytes >= 16)
        copy_rows_in_pieces(to, from, rows, bytes, 16);
    else if (bytes >= 8)
        copy_rows_in_pieces(to, from, rows, bytes, 8);
    else if (bytes >= 4)
        copy_rows_in_pieces(to, from, rows, bytes, 4);
    else if (bytes >= 2)
        copy_rows_in_pieces(to, from, rows, bytes, 2);
    else if (bytes)
        copy_rows_in_pieces(to, from, rows, bytes, 1);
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
    static void move_##T(ty_grid to, ty_grid from, int rows, int columns) \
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

static ty_grid swapped(ty_grid grid)
{
    return (ty_grid){grid.data, grid.column_stride, grid.row_stride};
}

static ty_grid words_from(ty_grid grid, int row, int column)
{
    grid.data += (row * grid.row_stride + column * grid.column_stride) * 4;
    return grid;
}

/* Rows of `to` and columns of `from` are contiguous. The last blocks may overlap those before. */
static void transpose_words(ty_grid to, ty_grid from, int rows, int columns)
{
    for (int next_row = 0; next_row < rows; next_row += 8)
        for (int next = 0, i = TY_MIN(next_row, rows - 8); next < columns; next += 8) {
            int j = TY_MIN(next, columns - 8);
            ty_transpose_8x8((float *)words_from(to, i, j).data, to.row_stride,
                             (const float *)words_from(from, i, j).data, from.column_stride);
        }
}

static bool is_one_row(const ty_grid *grid, int columns)
{
    return grid->row_stride == grid->column_stride * columns;
}

static void move(const ty_grid *target, const ty_grid *source, int rows, int columns, size_t size)
{
    ty_grid to = *target, from = *source;
    if (is_one_row(&to, columns) && is_one_row(&from, columns))
        columns *= rows, rows = 1;
    bool copies = to.column_stride == 1 && from.column_stride == 1;
    bool interleaves = to.column_stride == 1 && is_one_row(&to, columns) && from.row_stride == 1;
    bool runs_down = to.column_stride != 1 && to.row_stride == 1 && rows > 1;
    if (columns == 1 || runs_down || (columns < 8 && rows > columns && !copies && !interleaves)) {
        to = swapped(to), from = swapped(from);
        int across = rows;
        rows = columns, columns = across;
    }
    if (to.column_stride == 1 && from.column_stride == 1)
        copy_rows((ty_grid){to.data, to.row_stride * (int64_t)size},
                  (ty_grid){from.data, from.row_stride * (int64_t)size}, rows, (size_t)columns * size);
    else if (rows == 1 && to.column_stride == 1 && !from.column_stride &&
             !memcmp(from.data, from.data + 1, size - 1))
        memset(to.data, *from.data, (size_t)columns * size);
    else if (size == 4 && rows >= 8 && columns >= 8 && to.column_stride == 1 && from.row_stride == 1 &&
             from.column_stride > 1)
        transpose_words(to, from, rows, columns);
    else
        (size == 4   ? move_uint32_t
         : size == 8 ? move_uint64_t
         : size == 2 ? move_uint16_t
                     : move_uint8_t)(to, from, rows, columns);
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

TY_INLINE void pick_singly(char *to, const char *row, int64_t stride, const int64_t *offset, int j, int end,
                           int64_t size)
{
    for (; !stride && j + TY_LANES <= end; j += TY_LANES)
        if (size != 4 || !pick_nearby((float *)to + j, (const float *)row, offset + j))
            TY_UNROLL for (int k = 0; k < TY_LANES; k++)
                memcpy(to + (j + k) * size, row + offset[j + k] * size, (size_t)size);
    for (; j < end; j++)
        memcpy(to + j * size, row + (j * stride + offset[j]) * size, (size_t)size);
}

TY_INLINE void pick_sized(char *to, ty_grid from, ty_offsets offsets, int rows, int columns, int64_t size)
{
    const ty_run_of_columns none = {columns, columns};
    for (int i = 0; i < rows; i++, to += columns * size) {
        char *row = from.data + i * from.row_stride * size;
        const int64_t *offset = (const int64_t *)offsets.grid.data + i * offsets.grid.row_stride;
        if (!offsets.grid.column_stride && from.column_stride == 1) {
            copy_rows((ty_grid){to}, (ty_grid){row + *offset * size}, 1, (size_t)(columns * size));
        } else if (!offsets.grid.column_stride) {
            move_singly((ty_grid){to, 0, 1}, (ty_grid){row + *offset * size, 0, from.column_stride}, 1,
                        columns, size);
        } else {
            const ty_run_of_columns *run = offsets.runs ? offsets.runs : &none;
            for (int j = 0; j < columns; j = run++->end) {
                pick_singly(to, row, from.column_stride, offset, j, run->start, size);
                if (run->start < columns)
                    copy_rows((ty_grid){to + run->start * size}, (ty_grid){row + offset[run->start] * size},
                              1, (size_t)((run->end - run->start) * size));
            }
        }
    }
}

static void pick(void *to, const ty_grid *from, const ty_offsets *offsets, int rows, int columns, size_t size)
{
    if (size == 4)
        pick_sized(to, *from, *offsets, rows, columns, 4);
    else if (size == 8)
        pick_sized(to, *from, *offsets, rows, columns, 8);
    else if (size == 2)
        pick_sized(to, *from, *offsets, rows, columns, 2);
    else
        pick_sized(to, *from, *offsets, rows, columns, 1);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* `combined` joins the old element a and the new one b. */
#define PUT(name, T, combined) \
    TY_INLINE void name##_run_##T(T *to, const T *value, int count) \
    { \
        TY_INDEPENDENT for (int j = 0; j < count; j++) \
        { \
            __attribute__((unused)) T a = to[j], b = value[j]; \
            to[j] = (T)(combined); \
        } \
    } \
    static void name##_##T(const ty_grid *to, const ty_grid *values, const ty_offsets *offsets, int rows, \
                           int columns) \
    { \
        const ty_run_of_columns none = {columns, columns}; \
        int64_t step = to->column_stride, value_step = values->column_stride, \
                offset_step = offsets->grid.column_stride; \
        for (int i = 0; i < rows; i++) { \
            T *row = (T *)to->data + i * to->row_stride; \
            const T *value = (const T *)values->data + i * values->row_stride; \
            const int64_t *offset = (const int64_t *)offsets->grid.data + i * offsets->grid.row_stride; \
            if (!offset_step && step == 1 && value_step == 1) { \
                name##_run_##T(row + *offset, value, columns); \
                continue; \
            } \
            const ty_run_of_columns *run = offsets->runs && value_step == 1 ? offsets->runs : &none; \
            for (int64_t j = 0; j < columns; j = run++->end) { \
                _Pragma("GCC unroll 4") for (int64_t end = run->start; j < end; j++) \
                { \
                    T *target = row + j * step + offset[j * offset_step]; \
                    __attribute__((unused)) T a = *target, b = value[j * value_step]; \
                    *target = (T)(combined); \
                } \
                if (j < columns) \
                    name##_run_##T(row + offset[j], value + j, run->end - run->start); \
            } \
        } \
    }
#define PUTS(T, Wrapping, larger, smaller) \
    PUT(put, T, b) \
    PUT(add, T, (Wrapping)a + (Wrapping)b) \
    PUT(mul, T, (Wrapping)a *(Wrapping)b) \
    PUT(max, T, a != a ? a : (larger)) \
    PUT(min, T, a != a ? a : (smaller))
/* As vectors, or the compiler makes a branch of the comparison. */
PUTS(float, float, ty_larger(ty_splat(a), ty_splat(b))[0], ty_smaller(ty_splat(a), ty_splat(b))[0])
PUTS(double, double, a > b ? a : b, a < b ? a : b)
PUTS(int64_t, uint64_t, TY_MAX(a, b), TY_MIN(a, b))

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
    static const ty_tile_kernels own = {.put = {ANY(put), ANY(add), ANY(mul), ANY(max), ANY(min)}};
    memcpy(table->put, own.put, sizeof own.put);
    table->move = move;
    table->pick = pick;
    table->spread = spread;
    table->count_from = count_from;
}
