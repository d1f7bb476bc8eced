#include "backend/preloading.h"
#include "backend/matmul.h"

#include "cuda/blas/cublaslt.h"
#include "cuda/window/window.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

/* glibc's. What it registers runs first at an exit, before the destructors of a library that is starting. */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *argument, void *in_library);

typedef struct {
    void *(*ask)(void *device);
    atomic_bool has_started;
    _Atomic pid_t owner; /* of a thread that is still to be joined, or 0. A forked child has no such thread */
    pthread_t thread;
} preloader;

/* A question about it makes a library read its tables. */
static ty_operand sample(int rank, const int64_t *size)
{
    ty_operand x = {.dtype = TY_BFLOAT16, .rank = rank};
    memcpy(x.size, size, (size_t)rank * sizeof *size);
    ty_row_major_strides(x.size, rank, x.stride);
    return x;
}

static void *ask_for_matmul(void *device)
{
    ty_operand operand[TY_MATMUL_OPERANDS] = {0};
    operand[TY_MATMUL_A] = operand[TY_MATMUL_B] = operand[TY_MATMUL_OUT] =
        sample(3, (const int64_t[]){1, 1000, 1000});
    ty_task matmul = ty_plain_matmul(device, "matmul", operand);
    ty_cublaslt_supports(&matmul);
    return NULL;
}

static void *ask_for_convolution(void *device)
{
    ty_operand x = sample(4, (const int64_t[]){8, 64, 16, 16});
    ty_operand operand[] = {x, sample(4, (const int64_t[]){64, 64, 3, 3}), {.kind = TY_ABSENT}, x};
    ty_cudnn_conv_suits(&(ty_task){
        TY_KERNEL_CONV, device, "conv", 3, 1, operand,
        .as.conv = {
            .pad_before = {1, 1}, .pad_after = {1, 1}, .stride = {1, 1}, .dilation = {1, 1}, .groups = 1}});
    return NULL;
}

static preloader preloaders[] = {{ask_for_matmul}, {ask_for_convolution}};

void ty_cuda_await_preloading(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    for (preloader *p = preloaders; p < preloaders + TY_COUNT(preloaders); p++) {
        if (!p->owner || p->owner != getpid())
            continue;
        pthread_mutex_lock(&lock);
        if (p->owner)
            pthread_join(p->thread, NULL);
        p->owner = 0;
        pthread_mutex_unlock(&lock);
    }
}

static void await_at_exit(void *unused)
{
    (void)unused;
    ty_cuda_await_preloading();
}

void ty_cuda_expect_weight(ty_device *device, int rank)
{
    preloader *p = rank == 2 ? &preloaders[0] : rank >= 4 ? &preloaders[1] : NULL;
    if (!p || atomic_exchange(&p->has_started, true))
        return;
    if (!__cxa_thread_atexit_impl(await_at_exit, NULL, preloaders) &&
        !pthread_create(&p->thread, NULL, p->ask, device))
        p->owner = getpid();
}
