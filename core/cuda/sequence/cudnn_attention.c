/* cuDNN's flash attention. It recognises the kernel from a graph of small operations, and only from one that
 * has them in just this order. */
#include "cuda/dnn/dnn.h"
#include "cuda/gpu.h"
#include "cuda/sequence/attention.h"

#include <math.h>
#include <string.h>

/* A task's operands are the first slots. */
enum { SCALE = TY_ATTENTION_OPERANDS, HIDDEN_SCORE, ONE, ROW_DOT, D_Q_SUM, SLOTS };

typedef struct {
    ty_dnn_shape q, k, v, gradient[3];
    ty_dtype dtype;
    bool causal, training;
} problem_key;

typedef struct {
    ty_dnn_graph *graph;
    const problem_key *key;
    ty_dnn_shape scores, rows;
} builder;

static ty_dnn_shape row_major(int64_t a, int64_t b, int64_t c, int64_t d)
{
    return (ty_dnn_shape){4, {a, b, c, d}, {b * c * d, c * d, d, 1}};
}

static ty_dnn_shape side_by_side(ty_dnn_shape x, int64_t width)
{
    const int64_t *n = x.size;
    return (ty_dnn_shape){4, {n[0], n[1], n[2], width}, {n[1] * n[2] * width, width, n[1] * width, 1}};
}

static ty_dnn_shape swapped(ty_dnn_shape x)
{
    return (ty_dnn_shape){4,
                          {x.size[0], x.size[1], x.size[3], x.size[2]},
                          {x.stride[0], x.stride[1], x.stride[3], x.stride[2]}};
}

static builder builder_for(ty_dnn_graph *graph, const problem_key *key)
{
    const int64_t *n = key->q.size;
    return (builder){graph, key, row_major(n[0], n[1], n[2], key->k.size[2]), row_major(n[0], n[1], n[2], 1)};
}

static ty_dnn_tensor operand(const builder *b, int slot, ty_dnn_shape shape)
{
    return ty_dnn_real(b->graph, slot, b->key->dtype, shape, 16);
}

static ty_dnn_tensor floats(const builder *b, int slot, ty_dnn_shape shape)
{
    return ty_dnn_real(b->graph, slot, TY_FLOAT32, shape, 16);
}

static ty_dnn_tensor temporary(const builder *b, ty_dnn_shape shape)
{
    return ty_dnn_virtual(b->graph, TY_FLOAT32, shape);
}

static ty_dnn_tensor into(const builder *b, int mode, ty_dnn_tensor x, ty_dnn_tensor other, ty_dnn_tensor y)
{
    return ty_dnn_pointwise(b->graph, (ty_dnn_elementwise){.mode = mode, .x = x, .b = other}, y);
}

static ty_dnn_tensor map(const builder *b, int mode, ty_dnn_tensor x, ty_dnn_tensor other)
{
    return into(b, mode, x, other, temporary(b, x.shape));
}

static ty_dnn_tensor transpose(const builder *b, ty_dnn_tensor x)
{
    return ty_dnn_reshape(b->graph, x, ty_dnn_virtual(b->graph, b->key->dtype, swapped(x.shape)));
}

static ty_dnn_tensor scores_of(const builder *b, ty_dnn_tensor q, ty_dnn_tensor k_swapped,
                               ty_dnn_tensor scale)
{
    return map(b, CUDNN_POINTWISE_MUL, ty_dnn_matmul(b->graph, q, k_swapped, temporary(b, b->scores)), scale);
}

static ty_dnn_tensor hide_future(const builder *b, ty_dnn_tensor s)
{
    if (!b->key->causal)
        return s;
    ty_dnn_tensor index[2];
    for (int i = 0; i < 2; i++)
        index[i] = ty_dnn_pointwise(
            b->graph, (ty_dnn_elementwise){.mode = CUDNN_POINTWISE_GEN_INDEX, .axis = 2 + i, .x = s},
            ty_dnn_virtual(b->graph, TY_INT32, s.shape));
    ty_dnn_elementwise test = {.mode = CUDNN_POINTWISE_CMP_GE, .math = TY_BOOL, .x = index[0], .b = index[1]};
    ty_dnn_elementwise choice = {.mode = CUDNN_POINTWISE_BINARY_SELECT, .x = s};
    choice.condition = ty_dnn_pointwise(b->graph, test, ty_dnn_virtual(b->graph, TY_BOOL, s.shape));
    choice.b = ty_dnn_scalar(b->graph, HIDDEN_SCORE);
    return ty_dnn_pointwise(b->graph, choice, temporary(b, s.shape));
}

static void build_forward(ty_dnn_graph *graph, const void *problem)
{
    const problem_key *key = problem;
    const builder *b = (builder[]){builder_for(graph, key)};
    ty_dnn_tensor q = operand(b, TY_ATTENTION_Q, key->q), k = operand(b, TY_ATTENTION_K, swapped(key->k));
    ty_dnn_tensor s = hide_future(b, scores_of(b, q, k, ty_dnn_scalar(graph, SCALE)));
    ty_dnn_tensor top = ty_dnn_reduce(graph, CUDNN_REDUCE_TENSOR_MAX, s, temporary(b, b->rows));
    ty_dnn_tensor e = map(b, CUDNN_POINTWISE_EXP, map(b, CUDNN_POINTWISE_SUB, s, top), TY_DNN_NONE);
    ty_dnn_tensor total = ty_dnn_reduce(graph, CUDNN_REDUCE_TENSOR_ADD, e, temporary(b, b->rows));
    ty_dnn_tensor log_total = map(b, CUDNN_POINTWISE_LOG, total, TY_DNN_NONE);
    into(b, CUDNN_POINTWISE_ADD, top, log_total,
         key->training ? floats(b, TY_ATTENTION_LOG_SUM, b->rows) : temporary(b, b->rows));

    ty_dnn_tensor p = into(b, CUDNN_POINTWISE_DIV, e, total, ty_dnn_virtual(graph, key->dtype, b->scores));
    ty_dnn_tensor v = operand(b, TY_ATTENTION_V, key->v);
    ty_dnn_matmul(graph, p, v, operand(b, TY_ATTENTION_OUT, side_by_side(key->q, key->v.size[3])));
}

static ty_dnn_tensor gradient_operand(const builder *b, int slot)
{
    return operand(b, slot, b->key->gradient[slot - TY_ATTENTION_D_Q]);
}

/* d = weights' x rows, summed over the heads that share a key head. */
static void gradient_by_key(const builder *b, ty_dnn_tensor weights, ty_dnn_tensor rows, ty_dnn_tensor d)
{
    const int64_t *n = d.shape.size, heads = b->key->q.size[1];
    ty_dnn_tensor by_key = transpose(b, weights);
    if (heads == n[1]) {
        ty_dnn_matmul(b->graph, by_key, rows, d);
        return;
    }
    ty_dnn_tensor each = ty_dnn_virtual(b->graph, b->key->dtype, row_major(n[0], heads, n[2], n[3]));
    ty_dnn_reduce(b->graph, CUDNN_REDUCE_TENSOR_ADD, ty_dnn_matmul(b->graph, by_key, rows, each), d);
}

static void build_backward(ty_dnn_graph *graph, const void *problem)
{
    const problem_key *key = problem;
    const builder *b = (builder[]){builder_for(graph, key)};
    const int64_t *n = key->q.size, width = key->v.size[3];
    ty_dnn_tensor q = operand(b, TY_ATTENTION_Q, key->q), k = operand(b, TY_ATTENTION_K, swapped(key->k));
    ty_dnn_tensor out = operand(b, TY_ATTENTION_OUT, side_by_side(key->q, width));
    ty_dnn_tensor d_out = operand(b, TY_ATTENTION_D_OUT, out.shape), scale = ty_dnn_scalar(graph, SCALE);

    ty_dnn_tensor dot =
        into(b, CUDNN_POINTWISE_MUL, d_out, out, temporary(b, row_major(n[0], n[1], n[2], width)));
    dot = ty_dnn_reduce(graph, CUDNN_REDUCE_TENSOR_ADD, dot, temporary(b, b->rows));
    dot = into(b, CUDNN_POINTWISE_MUL, dot, ty_dnn_scalar(graph, ONE), floats(b, ROW_DOT, b->rows));

    ty_dnn_tensor s = scores_of(b, q, k, scale);
    s = map(b, CUDNN_POINTWISE_SUB, s, floats(b, TY_ATTENTION_LOG_SUM, b->rows));
    ty_dnn_tensor p = map(b, CUDNN_POINTWISE_EXP, hide_future(b, s), TY_DNN_NONE);
    gradient_by_key(b, p, d_out, gradient_operand(b, TY_ATTENTION_D_V));

    ty_dnn_tensor v = operand(b, TY_ATTENTION_V, swapped(key->v));
    ty_dnn_tensor d_s = ty_dnn_matmul(graph, d_out, v, temporary(b, b->scores));
    d_s = map(b, CUDNN_POINTWISE_MUL, map(b, CUDNN_POINTWISE_SUB, d_s, dot), p);
    d_s = map(b, CUDNN_POINTWISE_MUL, d_s, scale);
    gradient_by_key(b, d_s, q, gradient_operand(b, TY_ATTENTION_D_K));

    /* d_q is added up in float32 memory, in an order that varies from run to run. */
    ty_dnn_tensor d_q = gradient_operand(b, TY_ATTENTION_D_Q);
    ty_dnn_tensor sum = floats(b, D_Q_SUM, row_major(n[0], n[1], n[2], n[3]));
    ty_dnn_matmul(graph, d_s, transpose(b, k), sum);
    into(b, CUDNN_POINTWISE_IDENTITY, sum, TY_DNN_NONE, d_q);
}

/* Dimensions of size 1 get a stride that cuDNN accepts. */
static void read_shape(const ty_operand *x, ty_dnn_shape *shape)
{
    shape->rank = 4;
    int64_t span = 1;
    for (int d = 3; d >= 0; d--) {
        shape->size[d] = x->size[d];
        shape->stride[d] = shape->size[d] == 1 ? span : x->stride[d];
        span = TY_MAX(span, shape->size[d] * shape->stride[d]);
    }
}

static ty_dnn_problem problem_for(const ty_task *task, problem_key *key)
{
    const ty_operand *x = task->operand;
    bool backward = task->kernel == TY_KERNEL_ATTENTION_GRAD;
    memset(key, 0, sizeof *key);
    read_shape(&x[TY_ATTENTION_Q], &key->q);
    read_shape(&x[TY_ATTENTION_K], &key->k);
    read_shape(&x[TY_ATTENTION_V], &key->v);
    key->dtype = x[TY_ATTENTION_Q].dtype;
    key->causal = task->as.attention.causal;
    for (int i = 0; backward && i < 3; i++)
        read_shape(&x[TY_ATTENTION_D_Q + i], &key->gradient[i]);
    key->training = backward || x[TY_ATTENTION_LOG_SUM].kind != TY_ABSENT;
    return (ty_dnn_problem){.name = backward ? "attention gradient 2" : "attention 2",
                            .build = backward ? build_backward : build_forward,
                            .key = key,
                            .key_bytes = sizeof *key};
}

/* NVIDIA's own front end refuses 9.10.0 and 9.10.1 for their wrong results. The gradient does not hide the
 * keys that pad its last tile of 128, so a query whose scores are all far below 0 gets NaN. The repeatable
 * gradient needs a [queries, keys] workspace, and is refused on Blackwell before 9.18. */
static bool is_trusted(const ty_task *task)
{
    ty_cuda_version version = ty_cudnn_library.version;
    if (version.major == 9 && version.minor == 10 && version.patch < 2)
        return false;
    return task->kernel == TY_KERNEL_ATTENTION ||
           (task->operand[TY_ATTENTION_K].size[2] % 128 == 0 && !task->as.attention.deterministic);
}

static bool has_flash_kernel(const ty_task *task)
{
    const ty_operand *x = task->operand;
    bool fits = ty_is_half(x[TY_ATTENTION_Q].dtype) && ty_is_plain_attention(task) &&
                task->as.attention.diagonal == 0;
    for (int i = TY_ATTENTION_Q; i <= TY_ATTENTION_V; i++)
        fits &= x[i].size[3] <= 128 && !ty_overlaps_itself(&x[i].view);
    return fits;
}

bool ty_cudnn_attention_suits(const ty_task *task)
{
    problem_key key;
    ty_dnn_problem problem = problem_for(task, &key);
    return has_flash_kernel(task) && ty_dnn_is_present() && is_trusted(task) &&
           ty_dnn_supports(task->device, &problem);
}

ty_status ty_run_cudnn_attention(const ty_task *task, ty_execution *execution)
{
    float scale = (float)task->as.attention.scale, hidden = -INFINITY, one = 1;
    void *address[SLOTS] = {[SCALE] = &scale, [HIDDEN_SCORE] = &hidden, [ONE] = &one};
    for (int i = 0; i < task->input_count + task->output_count; i++)
        address[i] = ty_operand_data(&task->operand[i]);
    problem_key key;
    ty_dnn_problem problem = problem_for(task, &key);
    if (task->kernel == TY_KERNEL_ATTENTION_GRAD) {
        size_t row_bytes = (size_t)ty_product(key.q.size, 3) * sizeof(float);
        TY_TRY(ty_scratch(execution, row_bytes, &address[ROW_DOT]));
        TY_TRY(ty_scratch(execution, row_bytes * (size_t)key.q.size[3], &address[D_Q_SUM]));
    }
    return ty_dnn_run(&problem, address, execution);
}
