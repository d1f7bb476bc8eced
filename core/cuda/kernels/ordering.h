/* The arguments of scan.cu, sort.cu, nonzero.cu and tally.cu. */
#ifndef TY_CUDA_KERNELS_ORDERING_H
#define TY_CUDA_KERNELS_ORDERING_H

/* x is [outer, length, inner], and its lines are cut into `chunks` of `chunk` elements. */
typedef struct {
    const void *x;
    void *y;      /* NULL to find only the totals */
    void *totals; /* [outer, chunks, inner]: written if there is no y; else read, as running totals if LANES
                     is 1 */
    int64_t outer, length, inner, chunk, chunks;
} ty_scan_arguments;

/* Of the items that a block orders by one digit at a time. */
#define TY_SORTED_TILE_BYTES 32768

/* An item is an element's key and position. Each row has `count` of them. */
typedef struct {
    const void *x;    /* [rows, length] */
    const void *from; /* items, or NULL to make them from x */
    void *to;         /* items, or NULL to write the results */
    void *values;
    int64_t *positions; /* both [rows, kept - skipped] */
    int64_t rows, length, skipped, kept, count;
    int64_t run, runs; /* the items that a block takes, and the blocks of a row */
    uint32_t *counts;  /* [rows, runs, 256]: of the digits at bit `shift` of the keys */
    uint64_t *varying; /* [rows, runs]: the bits in which keys differ from their row's first */
    void *spare;       /* items */
    unsigned *counters;
    int shift, descending, origin;
} ty_sort_arguments;

typedef struct {
    const uint8_t *mask;
    int64_t *positions; /* [rows, rank] */
    uint32_t *counts;   /* for each warp */
    int64_t length, run, rows, size[8];
    int origin;
} ty_nonzero_arguments;

typedef struct {
    const uint32_t *bins;
    int64_t *tallies, length;
    uint32_t count;
} ty_tally_arguments;

#endif
