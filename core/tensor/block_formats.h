/* GGUF's block formats, each described once for every device's kernels. The GPU's compile this file too.
 *
 * A block holds `length` neighbours in a row. An element is scale * (code - zero) + offset, where a group of
 * elements shares the scale and the offset. */
#ifndef TY_TENSOR_BLOCK_FORMATS_H
#define TY_TENSOR_BLOCK_FORMATS_H

/* Some of the bits of every code. They fill the lowest `bits` of `run` bytes, then the next bits of the same
 * bytes, and so on; then the next `run` bytes. Codes of 8 bits are signed. */
typedef struct {
    int at, bits, run;
} ty_bit_plane;

/* `scale_at`, `offset_at` and `factors_at` are places in the block, or -1. The first two hold a float16. Each
 * group multiplies these by factors of its own, if there are any: one int8, or with an offset, 6 bits for the
 * scale and 6 for the negated offset. */
typedef struct {
    int length, bytes, group, zero, scale_at, offset_at, factors_at;
    ty_bit_plane low, high;
} ty_block_format;

/* In the order of ty_dtype. */
// clang-format off
#define TY_BLOCK_FORMATS(X) \
    /*              length bytes group zero scale offset factors low          high */ \
    X(TY_Q8_0, "q8_0",  32,  34,   32,   0,    0,    -1,    -1,  { 2, 8, 32}, {  0, 0,  1}) \
    X(TY_Q4_0, "q4_0",  32,  18,   32,   8,    0,    -1,    -1,  { 2, 4, 16}, {  0, 0,  1}) \
    X(TY_Q4_1, "q4_1",  32,  20,   32,   0,    0,     2,    -1,  { 4, 4, 16}, {  0, 0,  1}) \
    X(TY_Q5_0, "q5_0",  32,  22,   32,  16,    0,    -1,    -1,  { 6, 4, 16}, {  2, 1,  1}) \
    X(TY_Q5_1, "q5_1",  32,  24,   32,   0,    0,     2,    -1,  { 8, 4, 16}, {  4, 1,  1}) \
    X(TY_Q4_K, "q4_k", 256, 144,   32,   0,    0,     2,     4,  {16, 4, 32}, {  0, 0,  1}) \
    X(TY_Q5_K, "q5_k", 256, 176,   32,   0,    0,     2,     4,  {48, 4, 32}, { 16, 1, 32}) \
    X(TY_Q6_K, "q6_k", 256, 210,   16,  32,  208,    -1,   192,  { 0, 4, 64}, {128, 2, 32})
// clang-format on

enum { TY_LONGEST_BLOCK = 256, TY_MOST_GROUPS = 16 };

#endif
