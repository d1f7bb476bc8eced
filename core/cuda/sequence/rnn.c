/* cuDNN's recurrent layers, for the sizes and dtypes that our own kernel does not take. */
#include "cuda/abi/cudnn_rnn.h"
#include "cuda/dnn/dnn.h"
#include "cuda/gpu.h"
#include "cuda/sequence/sequence.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

static struct {
    TY_CUDNN_RNN_CALLS(TY_CUDA_POINTER)
} calls;
static bool lacks_calls;

/* A layer's descriptors. They cost microseconds, so each task makes its own. */
typedef struct {
    void *handle, *dropout, *rnn, *x, *y, *state;
    size_t weight_bytes, work_bytes, reserve_bytes;
} layer;

#define CALL(name, ...) TY_TRY(ty_dnn_check(calls.name(__VA_ARGS__), #name))

static void find_calls(void)
{
    void *library = dlopen(ty_cudnn_library.path, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(result, name, parameters) lacks_calls |= !(*(void **)&calls.name = dlsym(library, #name));
    TY_CUDNN_RNN_CALLS(FIND)
}

static bool has_calls(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return !ty_cuda_load(&ty_cudnn_library) && !pthread_once(&once, find_calls) && !lacks_calls;
}

static ty_status describe_sequences(void **descriptor, const ty_operand *x, int64_t width)
{
    int steps = (int)x->size[0], batch = (int)x->size[1];
    CALL(cudnnCreateRNNDataDescriptor, descriptor);
    int *lengths = ty_calloc((size_t)batch, sizeof *lengths);
    if (!lengths)
        return ty_failure();
    for (int i = 0; i < batch; i++)
        lengths[i] = steps;
    int status = calls.cudnnSetRNNDataDescriptor(*descriptor, ty_dnn_data_type(x->dtype),
                                                 CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, steps, batch,
                                                 (int)width, lengths, NULL);
    free(lengths);
    return ty_dnn_check(status, "cudnnSetRNNDataDescriptor");
}

/* Call close_layer afterwards, whether this fails or not. */
static ty_status open_layer(layer *l, const ty_task *task, ty_stream *stream, int mode)
{
    static const int cells[] = {[TY_CELL_RELU] = CUDNN_RNN_RELU,
                                [TY_CELL_TANH] = CUDNN_RNN_TANH,
                                [TY_CELL_LSTM] = CUDNN_LSTM,
                                [TY_CELL_GRU] = CUDNN_GRU};
    const ty_operand *x = &task->operand[TY_RNN_X];
    int batch = (int)x->size[1], hidden = (int)task->operand[TY_RNN_H].size[1],
        type = ty_dnn_data_type(x->dtype);
    int math = x->dtype == TY_FLOAT32 && !task->as.rnn.tf32 ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
    TY_TRY(ty_dnn_handle(task->device, stream, &l->handle));
    CALL(cudnnCreateDropoutDescriptor, &l->dropout);
    CALL(cudnnSetDropoutDescriptor, l->dropout, l->handle, 0, NULL, 0, 0);
    CALL(cudnnCreateRNNDescriptor, &l->rnn);
    CALL(cudnnSetRNNDescriptor_v8, l->rnn, CUDNN_RNN_ALGO_STANDARD, cells[task->as.rnn.cell],
         CUDNN_RNN_DOUBLE_BIAS, CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT, type, type, math, (int)x->size[2],
         hidden, hidden, 1, l->dropout, 0);
    TY_TRY(describe_sequences(&l->x, x, x->size[2]));
    TY_TRY(describe_sequences(&l->y, x, hidden));
    CALL(cudnnCreateTensorDescriptor, &l->state);
    CALL(cudnnSetTensorNdDescriptor, l->state, type, 3, (int[]){1, batch, hidden},
         (int[]){batch * hidden, hidden, 1});
    CALL(cudnnGetRNNWeightSpaceSize, l->handle, l->rnn, &l->weight_bytes);
    CALL(cudnnGetRNNTempSpaceSizes, l->handle, l->rnn, mode, l->x, &l->work_bytes, &l->reserve_bytes);
    return TY_OK;
}

static void close_layer(layer *l)
{
    if (l->state)
        calls.cudnnDestroyTensorDescriptor(l->state);
    if (l->y)
        calls.cudnnDestroyRNNDataDescriptor(l->y);
    if (l->x)
        calls.cudnnDestroyRNNDataDescriptor(l->x);
    if (l->rnn)
        calls.cudnnDestroyRNNDescriptor(l->rnn);
    if (l->dropout)
        calls.cudnnDestroyDropoutDescriptor(l->dropout);
}

bool ty_cuda_rnn_supports(const ty_task *task)
{
    const ty_operand *x = &task->operand[TY_RNN_X];
    int64_t hidden = task->operand[TY_RNN_H].size[1], rows = ty_gate_count(task->as.rnn.cell) * hidden;
    int64_t weights = rows * (x->size[2] + hidden + 2);
    if (weights > INT32_MAX || x->size[0] * x->size[1] * TY_MAX(rows, x->size[2]) > INT32_MAX || !has_calls())
        return false;
    layer l = {0};
    /* Weights of the expected size have no gaps, and so lie as the task has them. */
    bool fits = !open_layer(&l, task, ty_current_stream(task->device), CUDNN_FWD_MODE_TRAINING) &&
                l.weight_bytes == (size_t)weights * ty_dtype_size(x->dtype) &&
                l.reserve_bytes <= (size_t)task->operand[TY_RNN_RESERVE].size[0];
    close_layer(&l);
    return fits;
}

static ty_status run_gradient(layer *l, const ty_task *task, ty_execution *execution, void *const *data,
                              void *work)
{
    /* cuDNN overwrites the reserve, which a second backward pass would need again. */
    void *reserve;
    TY_TRY(ty_scratch(execution, l->reserve_bytes, &reserve));
    if (execution->warm_up)
        return TY_OK;
    TY_TRY(task->device->driver->copy(task->device, reserve, data[TY_RNN_RESERVE], l->reserve_bytes,
                                      TY_BETWEEN_DEVICES, execution->stream));
    TY_TRY(TY_CU(cuMemsetD8Async, (CUdeviceptr)data[TY_RNN_D_WEIGHTS], 0, l->weight_bytes,
                 ty_cuda_stream(execution)));
    CALL(cudnnRNNBackwardData_v8, l->handle, l->rnn, NULL, l->y, data[TY_RNN_Y], data[TY_RNN_D_Y], l->x,
         data[TY_RNN_D_X], l->state, data[TY_RNN_H], data[TY_RNN_D_LAST_H], data[TY_RNN_D_H], l->state,
         data[TY_RNN_C], data[TY_RNN_D_LAST_C], data[TY_RNN_D_C], l->weight_bytes, data[TY_RNN_WEIGHTS],
         l->work_bytes, work, l->reserve_bytes, reserve);
    CALL(cudnnRNNBackwardWeights_v8, l->handle, l->rnn, CUDNN_WGRAD_MODE_ADD, NULL, l->x, data[TY_RNN_X],
         l->state, data[TY_RNN_H], l->y, data[TY_RNN_Y], l->weight_bytes, data[TY_RNN_D_WEIGHTS],
         l->work_bytes, work, l->reserve_bytes, reserve);
    return TY_OK;
}

static ty_status run_layer(layer *l, const ty_task *task, ty_execution *execution)
{
    bool training = task->operand[TY_RNN_RESERVE].kind != TY_ABSENT;
    int mode = training ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE;
    void *data[TY_RNN_OPERANDS] = {0}, *work;
    for (int i = 0; i < task->input_count + task->output_count; i++)
        data[i] = ty_operand_data(&task->operand[i]);
    TY_TRY(open_layer(l, task, execution->stream, mode));
    TY_TRY(ty_scratch(execution, l->work_bytes, &work));
    if (task->kernel == TY_KERNEL_RNN_GRAD)
        return run_gradient(l, task, execution, data, work);
    if (!execution->warm_up)
        CALL(cudnnRNNForward, l->handle, l->rnn, mode, NULL, l->x, data[TY_RNN_X], l->y, data[TY_RNN_Y],
             l->state, data[TY_RNN_H], data[TY_RNN_LAST_H], l->state, data[TY_RNN_C], data[TY_RNN_LAST_C],
             l->weight_bytes, data[TY_RNN_WEIGHTS], l->work_bytes, work, training ? l->reserve_bytes : 0,
             data[TY_RNN_RESERVE]);
    return TY_OK;
}

ty_status ty_cuda_rnn(const ty_task *task, ty_execution *execution)
{
    layer l = {0};
    ty_status status = run_layer(&l, task, execution);
    close_layer(&l);
    return status;
}
