/* The arguments of scan.cu and sort.cu. */
#ifndef TY_CUDA_KERNELS_ORDERING_H
#define TY_CUDA_KERNELS_ORDERING_H

/* x is [outer, length, inner], and its lines are cut into `chunks` of `chunk` elements. */
typedef struct {
    const void *x;
    void *y;      /* NULL to find only the totals */
    void *totals; /* [outer, chunks, inner]: written if there is no y, else their running totals, or NULL */
    int64_t outer, length, inner, chunk, chunks;
} ty_scan_arguments;

/* The items that a block merges. It divides the length of every run that is merged. */
#define TY_MERGED_TILE 1024

/* An item is an element's key and position. Each row has `count` of them. */
typedef struct {
    const void *x;    /* [rows, length] */
    const void *from; /* items, or NULL to make them from x */
    void *to;         /* items, or NULL to write the results */
    void *values;
    int64_t *positions; /* both [rows, kept] */
    int64_t rows, length, kept, count;
    int64_t run;  /* a power of two: the length of the runs to sort, select from or merge in pairs */
    int64_t take; /* how many of each sorted run go on */
    int descending, origin;
} ty_sort_arguments;

#endif
