/* The part of oneDNN's C interface that we use, for versions 2.6 and 3. The library is opened on first use,
 * so building needs none of its headers. */
#ifndef TY_CPU_DNNL_H
#define TY_CPU_DNNL_H

#include "base/text.h"
#include "cpu/library.h"

#define TY_DNNL_MAX_DIMS 12

/* The values are the same in both versions. */
enum { TY_DNNL_FORWARD, TY_DNNL_BACKWARD_DATA, TY_DNNL_BACKWARD_WEIGHTS };
enum {
    TY_DNNL_SRC = 1,
    TY_DNNL_DST = 17,
    TY_DNNL_WEIGHTS = 33,
    TY_DNNL_BIAS = 41,
    TY_DNNL_SCRATCHPAD = 80,
    TY_DNNL_DIFF = 128, /* added to one of the first three, for its gradient */
};

/* An array of float32. With no strides, the library chooses the layout. */
typedef struct {
    int rank;
    int64_t size[TY_DNNL_MAX_DIMS], stride[TY_DNNL_MAX_DIMS];
} ty_dnnl_array;

typedef struct {
    int direction;
    ty_dnnl_array src, weights, bias, dst;                   /* a bias of rank 0 is absent */
    int64_t stride[TY_DNNL_MAX_DIMS], gap[TY_DNNL_MAX_DIMS]; /* a gap is the dilation less 1 */
    int64_t pad_before[TY_DNNL_MAX_DIMS], pad_after[TY_DNNL_MAX_DIMS];
} ty_dnnl_convolution;

/* A primitive, made for one thread. Any number of threads may run it at once. */
typedef struct {
    void *description, *primitive;
} ty_dnnl_primitive;

typedef struct {
    int role;
    void *data;
} ty_dnnl_argument;

/* Whether the library loads. Call it before the rest. */
bool ty_dnnl_open(void);
void ty_dnnl_report(ty_text *report);

/* These two return false if the library has no fast code for the job. Destroy the result either way. */
bool ty_dnnl_make_convolution(const ty_dnnl_convolution *job, ty_dnnl_primitive *out);
/* The copy from `plain` to the weights as a convolution wants them or, for their gradient, the other way. */
bool ty_dnnl_make_reorder(const ty_dnnl_primitive *convolution, const ty_dnnl_array *plain, bool gradient,
                          ty_dnnl_primitive *out);
void ty_dnnl_destroy(ty_dnnl_primitive *primitive);

/* The size of an argument. */
size_t ty_dnnl_bytes(const ty_dnnl_primitive *primitive, int role);
/* Returns NULL, or the library's word for the failure. Arguments whose data is NULL are left out. */
const char *ty_dnnl_run(const ty_dnnl_primitive *primitive, const ty_dnnl_argument *arguments, int count);

#endif
