/* Convolution by oneDNN. Each thread takes a share of the images, and runs a primitive made for that many. */
#include "base/hash.h"
#include "cpu/conv.h"
#include "cpu/dnnl.h"
#include "cpu/parallel.h"

#include <stdlib.h>
#include <string.h>

#define MOST_KEPT_PLANS 1024 /* images of ever new sizes would otherwise fill the memory */

typedef struct {
    ty_dnnl_primitive convolution, reorder;
    size_t weight_bytes, scratchpad_bytes;
    bool usable, kept;
} plan;

/* ---- Plans ---- */

/* A channels-last array. `groups` above 1 becomes a dimension of its own, in front. */
static void set_array(ty_dnnl_array *array, const ty_image *image, int64_t batch, int64_t groups)
{
    int first = groups > 1;
    int64_t *size = array->size + first, *stride = array->stride + first, step = image->channels;
    array->rank = first + 4;
    size[0] = batch / groups;
    size[1] = image->channels;
    stride[1] = 1;
    for (int d = 1; d >= 0; d--) {
        size[2 + d] = image->size[1 + d];
        stride[2 + d] = step;
        step *= size[2 + d];
    }
    stride[0] = step;
    if (first) {
        array->size[0] = groups;
        array->stride[0] = step * size[0];
    }
}

static void describe(const ty_convolution *conv, int64_t images, ty_dnnl_convolution *job)
{
    memset(job, 0, sizeof *job); /* it is a key */
    job->direction = conv->kernel == TY_KERNEL_CONV              ? TY_DNNL_FORWARD
                     : conv->kernel == TY_KERNEL_CONV_INPUT_GRAD ? TY_DNNL_BACKWARD_DATA
                                                                 : TY_DNNL_BACKWARD_WEIGHTS;
    set_array(&job->src, &conv->x, images, 1);
    set_array(&job->dst, &conv->y, images, 1);
    set_array(&job->weights, &conv->weight, conv->weight.batch, conv->as.groups);
    job->bias.rank = conv->bias != NULL;
    job->bias.size[0] = conv->y.channels;
    job->bias.stride[0] = 1;
    for (int d = 0, from = 1; d < 2; d++, from++) {
        job->stride[d] = conv->as.stride[from];
        job->gap[d] = conv->as.dilation[from] - 1;
        job->pad_before[d] = conv->as.pad_before[from];
        job->pad_after[d] = conv->as.pad_after[from];
    }
}

static void make_plan(ty_dnnl_convolution job, plan *made)
{
    ty_dnnl_array plain = job.weights;
    bool gradient = job.direction == TY_DNNL_BACKWARD_WEIGHTS;
    job.weights.stride[0] = 0;
    made->usable = ty_dnnl_make_convolution(&job, &made->convolution) &&
                   ty_dnnl_make_reorder(&made->convolution, &plain, gradient, &made->reorder);
    if (!made->usable)
        return;
    size_t weights = ty_dnnl_bytes(&made->convolution, TY_DNNL_WEIGHTS + (gradient ? TY_DNNL_DIFF : 0));
    size_t scratchpad = TY_MAX(ty_dnnl_bytes(&made->convolution, TY_DNNL_SCRATCHPAD),
                               ty_dnnl_bytes(&made->reorder, TY_DNNL_SCRATCHPAD));
    made->weight_bytes = (size_t)ty_round_up((int64_t)weights, 256);
    made->scratchpad_bytes = (size_t)ty_round_up((int64_t)scratchpad, 256);
}

static void release_plan(plan *used)
{
    if (!used || used->kept)
        return;
    ty_dnnl_destroy(&used->convolution);
    ty_dnnl_destroy(&used->reorder);
    free(used);
}

/* NULL on failure. */
static plan *plan_for(const ty_convolution *conv, int64_t images)
{
    static ty_table plans = TY_TABLE_INIT;
    static atomic_int kept;
    ty_dnnl_convolution job;
    describe(conv, images, &job);
    plan *found = ty_table_get(&plans, &job, sizeof job), *made = found ? NULL : ty_calloc(1, sizeof *made);
    if (!made)
        return found;
    make_plan(job, made);
    if (kept >= MOST_KEPT_PLANS)
        return made;
    kept++;
    made->kept = true;
    found = ty_table_put(&plans, &job, sizeof job, made);
    if (found != made) {
        made->kept = false;
        release_plan(made);
    }
    return found;
}

/* ---- Running ---- */

typedef struct {
    const ty_convolution *conv;
    plan *plans[2]; /* for the smaller shares, and for those of one image more if there are any */
    char *weights, *scratchpads;
    size_t weight_bytes, scratchpad_bytes; /* of one */
    char *partial_sums;
    _Atomic(const char *) problem;
} job;

static void run(job *work, const ty_dnnl_primitive *primitive, const ty_dnnl_argument *arguments, int count)
{
    const char *problem = ty_dnnl_run(primitive, arguments, count);
    if (problem)
        work->problem = problem;
}

static void reorder(job *work, const plan *used, void *from, void *to, void *scratchpad)
{
    run(work, &used->reorder,
        (ty_dnnl_argument[]){{TY_DNNL_SRC, from}, {TY_DNNL_DST, to}, {TY_DNNL_SCRATCHPAD, scratchpad}}, 3);
}

static void convolve_share(void *context, int worker, int workers)
{
    job *work = context;
    const ty_convolution *conv = work->conv;
    int64_t first = ty_share_start(conv->x.batch, worker, workers);
    int which = worker < conv->x.batch % workers;
    bool of_weight = conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    char *weights = work->weights + (size_t)(of_weight ? worker : which) * work->weight_bytes;
    char *scratchpad = work->scratchpads + (size_t)worker * work->scratchpad_bytes;
    ty_dnnl_argument arguments[] = {
        {TY_DNNL_SRC + (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD ? TY_DNNL_DIFF : 0),
         (float *)conv->x_data + first * conv->x.pixels * conv->x.channels},
        {TY_DNNL_DST + (conv->kernel != TY_KERNEL_CONV ? TY_DNNL_DIFF : 0),
         (float *)conv->y_data + first * conv->y.pixels * conv->y.channels},
        {TY_DNNL_WEIGHTS + (of_weight ? TY_DNNL_DIFF : 0), weights},
        {TY_DNNL_BIAS, (void *)conv->bias},
        {TY_DNNL_SCRATCHPAD, scratchpad}};
    run(work, &work->plans[which]->convolution, arguments, TY_COUNT(arguments));
    if (of_weight)
        reorder(work, work->plans[which], weights, ty_partial_sum(conv, work->partial_sums, worker),
                scratchpad);
}

static ty_status convolve(job *work, int workers, ty_execution *execution)
{
    const ty_convolution *conv = work->conv;
    bool of_weight = conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    int plans = work->plans[1] ? 2 : 1;
    for (int i = 0; i < plans; i++) {
        work->weight_bytes = TY_MAX(work->weight_bytes, work->plans[i]->weight_bytes);
        work->scratchpad_bytes = TY_MAX(work->scratchpad_bytes, work->plans[i]->scratchpad_bytes);
    }
    TY_TRY(ty_scratch(execution, (size_t)(of_weight ? workers : plans) * work->weight_bytes,
                      (void **)&work->weights));
    TY_TRY(ty_scratch(execution, (size_t)workers * work->scratchpad_bytes, (void **)&work->scratchpads));
    TY_TRY(ty_reserve_partial_sums(conv, workers, execution, &work->partial_sums));
    for (int i = 0; !of_weight && i < plans; i++)
        reorder(work, work->plans[i], conv->weight_data, work->weights + (size_t)i * work->weight_bytes,
                work->scratchpads);
    ty_parallel_shares(workers, convolve_share, work);
    if (work->problem)
        return ty_fail(TY_ERR_LIBRARY, "oneDNN could not run the convolution: %s", work->problem);
    ty_add_partial_sums(conv, work->partial_sums, workers);
    return TY_OK;
}

/* Only the shapes that networks commonly use. Beyond them, 3.12 crashes on windows that lie wholly in the
 * padding, 2.6 gets the weight's gradient wrong for heavily padded volumes, and a strided 1 x 1 window over
 * few channels overruns its workspace (oneDNN's issue 6035). */
static bool is_ordinary(const ty_convolution *conv)
{
    for (int d = 0; d < 3; d++) {
        int64_t reach = (conv->weight.size[d] - 1) * conv->as.dilation[d];
        if (2 * TY_MAX(conv->as.pad_before[d], conv->as.pad_after[d]) > reach + (reach > 0) ||
            reach >= conv->x.size[d] || conv->as.stride[d] > conv->weight.size[d])
            return false;
    }
    return conv->x.size[0] == 1;
}

ty_status ty_convolve_with_dnnl(const ty_convolution *conv, ty_execution *execution, bool *taken)
{
    *taken = false;
    if (!is_ordinary(conv) || !ty_dnnl_open())
        return TY_OK;
    int64_t batch = conv->x.batch;
    int workers = ty_workers_for(batch, ty_conv_nanoseconds(conv) / (double)batch);
    job work = {conv, {plan_for(conv, batch / workers)}};
    if (batch % workers)
        work.plans[1] = plan_for(conv, batch / workers + 1);
    *taken = !ty_failure() && work.plans[0]->usable && (!work.plans[1] || work.plans[1]->usable);
    ty_status status = *taken ? convolve(&work, workers, execution) : ty_failure();
    release_plan(work.plans[0]);
    release_plan(work.plans[1]);
    return status;
}
