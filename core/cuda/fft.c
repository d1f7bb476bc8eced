#include "cuda/fft.h"

#include "cuda/abi/cufft.h"
#include "cuda/operands.h"
#include "device/allocator.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_IDLE_PLANS = 256 }; /* a plan holds its tables in the GPU's memory */

static struct {
    TY_CUFFT_CALLS(TY_CUDA_POINTER)
} cufft;

static ty_cuda_version read_version(void)
{
    int number = 0;
    cufft.cufftGetVersion(&number);
    return (ty_cuda_version){number / 1000, number / 100 % 10, number % 100};
}

ty_cuda_library ty_cufft_library = {.title = "cuFFT",
                                    .files = {{"libcufft.so.12", 13}, {"libcufft.so.11", 12}},
                                    .remedy = "pip install nvidia-cufft (nvidia-cufft-cu12 for CUDA 12)",
                                    .symbols = TY_CUFFT_CALLS(TY_CUDA_SYMBOL),
                                    .table = &cufft,
                                    .read_version = read_version,
                                    .oldest = {11, 0, 0}};

static ty_status check(cufftResult result, const char *call)
{
    if (result == CUFFT_SUCCESS)
        return TY_OK;
    if (result == CUFFT_ALLOC_FAILED)
        return ty_fail(TY_ERR_MEMORY, "the GPU is out of memory for cuFFT's plan");
    return ty_fail(TY_ERR_LIBRARY, "cuFFT failed in %s with error %d%s", call, result,
                   result == CUFFT_INVALID_SIZE ? ": the transform is too large; make it in parts" : "");
}

#define CUFFT(call, ...) check(cufft.call(__VA_ARGS__), #call)

/* ---- Plans ---- */

/* It has no padding, and so serves as a key. */
typedef struct {
    ty_device *device;
    long long type, batch, rank, length[TY_MAX_FFT_RANK];
} problem;

typedef struct plan {
    problem problem;
    cufftHandle handle;
    size_t work_bytes;
    atomic_int holders; /* the captures and running calls that use it */
    struct plan *older;
} plan;

static plan *newest;
/* For the list, and for a plan's stream and work area. Nothing waits for the GPU while it is held, since that
 * waits for other threads' captures too. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static problem problem_of(const ty_task *task)
{
    static const cufftType types[][2] = {[TY_FFT_FORWARD] = {CUFFT_C2C, CUFFT_Z2Z},
                                         [TY_FFT_INVERSE] = {CUFFT_C2C, CUFFT_Z2Z},
                                         [TY_FFT_OF_REALS] = {CUFFT_R2C, CUFFT_D2Z},
                                         [TY_FFT_TO_REALS] = {CUFFT_C2R, CUFFT_Z2D}};
    const ty_fft_parameters *fft = &task->as.fft;
    problem p = {task->device, types[fft->kind][task->operand->dtype == TY_FLOAT64], task->operand->size[0]};
    for (int d = 0; d < fft->rank; d++)
        if (fft->length[d] > 1 || d == fft->rank - 1)
            p.length[p.rank++] = fft->length[d];
    return p;
}

/* Destroys the device's plans that nothing holds, but for the `kept` newest. */
static void forget_plans(const ty_device *device, int kept)
{
    plan *doomed = NULL;
    pthread_mutex_lock(&lock);
    for (plan **link = &newest, *p; (p = *link);)
        if (p->problem.device != device || p->holders > 0 || kept-- > 0) {
            link = &p->older;
        } else {
            *link = p->older;
            p->older = doomed;
            doomed = p;
        }
    pthread_mutex_unlock(&lock);
    if (doomed)
        ty_cuda_wait_quietly(device);
    for (plan *p; (p = doomed); free(p)) {
        doomed = p->older;
        cufft.cufftDestroy(p->handle);
    }
}

static cufftResult try_plan(plan *p)
{
    cufftResult result = cufft.cufftCreate(&p->handle);
    if (result)
        return result;
    result = cufft.cufftSetAutoAllocation(p->handle, false);
    if (!result)
        result =
            cufft.cufftMakePlanMany64(p->handle, (int)p->problem.rank, p->problem.length, NULL, 1, 0, NULL, 1,
                                      0, (cufftType)p->problem.type, p->problem.batch, &p->work_bytes);
    if (result)
        cufft.cufftDestroy(p->handle);
    return result;
}

/* A graph that is being warmed up or captured needs all of its plans, so only other work forgets any. */
static ty_status make_plan(const problem *wanted, bool may_forget, plan **out)
{
    if (may_forget)
        forget_plans(wanted->device, MOST_IDLE_PLANS - 1);
    plan *p = ty_calloc(1, sizeof *p);
    if (!p)
        return ty_failure();
    p->problem = *wanted;
    cufftResult result = try_plan(p);
    if (result && !ty_cuda_is_capturing()) { /* a lack of memory has several codes */
        if (may_forget)
            forget_plans(wanted->device, 0);
        ty_empty_cache(wanted->device);
        result = try_plan(p);
    }
    if (result)
        free(p);
    else
        *out = p;
    return check(result, "cufftMakePlanMany64");
}

/* Takes the plan out of the list, or makes it, and puts it back as the newest, held. */
static ty_status hold_plan(const ty_task *task, const ty_execution *execution, plan **out)
{
    problem wanted = problem_of(task);
    pthread_mutex_lock(&lock);
    plan **link = &newest;
    while (*link && memcmp(&(*link)->problem, &wanted, sizeof wanted) != 0)
        link = &(*link)->older;
    if ((*out = *link)) {
        *link = (*out)->older;
    } else {
        pthread_mutex_unlock(&lock);
        TY_TRY(make_plan(&wanted, !execution->warm_up && !ty_cuda_is_capturing(), out));
        pthread_mutex_lock(&lock);
    }
    (*out)->holders++;
    (*out)->older = newest;
    newest = *out;
    pthread_mutex_unlock(&lock);
    return TY_OK;
}

static void release_plan(void *held)
{
    ((plan *)held)->holders--;
}

/* ---- Running ---- */

static ty_status transform(const ty_task *task, ty_execution *execution, plan *p, void *input)
{
    void *work = NULL;
    if (p->work_bytes)
        TY_TRY(ty_scratch(execution, p->work_bytes, &work));
    if (execution->warm_up)
        return TY_OK;
    if (ty_cuda_is_capturing()) {
        if (!ty_cuda_add_to_capture(release_plan, p))
            return ty_failure();
        p->holders++;
    }
    bool is_inverse = task->as.fft.kind == TY_FFT_INVERSE || task->as.fft.kind == TY_FFT_TO_REALS;
    pthread_mutex_lock(&lock);
    ty_status status = CUFFT(cufftSetStream, p->handle, ty_cuda_stream(execution));
    if (!status && work)
        status = CUFFT(cufftSetWorkArea, p->handle, work);
    if (!status)
        status = CUFFT(cufftXtExec, p->handle, input, ty_operand_data(&task->operand[1]),
                       is_inverse ? CUFFT_INVERSE : CUFFT_FORWARD);
    pthread_mutex_unlock(&lock);
    return status;
}

ty_status ty_cuda_fft(const ty_task *task, ty_execution *execution)
{
    TY_TRY(ty_cuda_load(&ty_nvrtc_library)); /* cuFFT compiles some plans */
    TY_TRY(ty_cuda_load(&ty_cufft_library));
    TY_TRY(ty_cuda_enter(task->device));
    const ty_operand *x = &task->operand[0];
    void *input = ty_operand_data(x);
    size_t element = ty_dtype_size(x->dtype), bytes = (size_t)ty_product(x->size, x->rank) * element;
    if ((size_t)ty_cuda_alignment(x) < 2 * element) { /* it reads real numbers in pairs too */
        TY_TRY(ty_scratch(execution, bytes, &input));
        if (!execution->warm_up)
            TY_TRY(task->device->driver->copy(task->device, input, ty_operand_data(x), bytes,
                                              TY_BETWEEN_DEVICES, execution->stream));
    }
    plan *p = NULL;
    TY_TRY(hold_plan(task, execution, &p));
    ty_status status = transform(task, execution, p, input);
    release_plan(p);
    return status;
}
