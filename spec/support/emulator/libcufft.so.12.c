/* cuFFT as sums by the definition, in float64. Like the real one it needs aligned data and a work area, and
 * spoils the input of a transform to reals, which must have a real signal's symmetry. */
#include "cuda/abi/cufft.h"
#include "emulator.h"

#include <complex.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DECLARE(result, name, parameters) result name parameters;
TY_CUFFT_CALLS(DECLARE)

enum { MOST_PLANS = 1024, WORK_BYTES = 1000, IS_DOUBLE = CUFFT_Z2Z - CUFFT_C2C, REFUSED = 4 };

typedef struct {
    bool is_made;
    int type, direction;
    long long batch, length[3];
    void *stream, *work, *input, *output;
} plan;

static plan plans[MOST_PLANS];

static double load(const plan *p, int64_t i)
{
    return p->type & IS_DOUBLE ? ((double *)p->input)[i] : ((float *)p->input)[i];
}

static void store(const plan *p, void *data, int64_t i, double value)
{
    if (p->type & IS_DOUBLE)
        ((double *)data)[i] = value;
    else
        ((float *)data)[i] = (float)value;
}

static double complex element(const plan *p, int64_t row, const int64_t *at)
{
    const long long *n = p->length;
    int type = p->type & ~IS_DOUBLE;
    int64_t width = type == CUFFT_C2R ? n[2] / 2 + 1 : n[2];
    if (at[2] >= width)
        return conj(element(p, row, (int64_t[]){(n[0] - at[0]) % n[0], (n[1] - at[1]) % n[1], n[2] - at[2]}));
    int64_t i = ((row * n[0] + at[0]) * n[1] + at[1]) * width + at[2];
    return type == CUFFT_R2C ? load(p, i) : load(p, 2 * i) + I * load(p, 2 * i + 1);
}

static void run(void *data)
{
    const plan *p = data;
    const long long *n = p->length;
    int type = p->type & ~IS_DOUBLE;
    int64_t width = type == CUFFT_R2C ? n[2] / 2 + 1 : n[2], lines = n[0] * n[1];
    memset(p->work, 0xff, WORK_BYTES);
    for (int64_t i = 0; i < p->batch * lines * width; i++) {
        const int64_t k[] = {i / width / n[1] % n[0], i / width % n[1], i % width};
        double complex sum = 0;
        for (int64_t j = 0; j < lines * n[2]; j++) {
            const int64_t at[] = {j / n[2] / n[1], j / n[2] % n[1], j % n[2]};
            double turns = 0;
            for (int d = 0; d < 3; d++)
                turns += (double)(k[d] * at[d] % n[d]) / (double)n[d];
            sum += element(p, i / width / lines, at) * cexp(I * (2 * M_PI * p->direction * turns));
        }
        if (type == CUFFT_C2R) {
            store(p, p->output, i, creal(sum) + cimag(sum));
        } else {
            store(p, p->output, 2 * i, creal(sum));
            store(p, p->output, 2 * i + 1, cimag(sum));
        }
    }
    for (int64_t i = 0; type == CUFFT_C2R && i < p->batch * lines * (n[2] / 2 + 1) * 2; i++)
        store(p, p->input, i, NAN);
}

cufftResult cufftGetVersion(int *version)
{
    *version = 12000;
    return CUFFT_SUCCESS;
}

cufftResult cufftCreate(cufftHandle *handle)
{
    for (*handle = 0; *handle < MOST_PLANS; ++*handle)
        if (!plans[*handle].is_made) {
            plans[*handle] = (plan){true, .length = {1, 1, 1}};
            return CUFFT_SUCCESS;
        }
    return CUFFT_ALLOC_FAILED;
}

cufftResult cufftDestroy(cufftHandle handle)
{
    plans[handle].is_made = false;
    return CUFFT_SUCCESS;
}

cufftResult cufftSetAutoAllocation(cufftHandle handle, int allocates)
{
    return plans[handle].is_made && !allocates ? CUFFT_SUCCESS : REFUSED;
}

cufftResult cufftMakePlanMany64(cufftHandle handle, int rank, long long *length, long long *input_layout,
                                long long input_stride, long long input_distance, long long *output_layout,
                                long long output_stride, long long output_distance, cufftType type,
                                long long batch, size_t *work_bytes)
{
    (void)input_stride, (void)input_distance, (void)output_stride, (void)output_distance;
    plan *p = &plans[handle];
    p->type = type;
    p->batch = batch;
    memcpy(p->length + 3 - rank, length, (size_t)rank * sizeof *length);
    *work_bytes = WORK_BYTES;
    return input_layout || output_layout ? REFUSED : CUFFT_SUCCESS;
}

cufftResult cufftSetStream(cufftHandle handle, void *stream)
{
    plans[handle].stream = stream;
    return CUFFT_SUCCESS;
}

cufftResult cufftSetWorkArea(cufftHandle handle, void *work)
{
    plans[handle].work = work;
    return CUFFT_SUCCESS;
}

cufftResult cufftXtExec(cufftHandle handle, void *input, void *output, int direction)
{
    plan p = plans[handle];
    if (!p.is_made || !p.work || ((uintptr_t)input | (uintptr_t)output) % (p.type & IS_DOUBLE ? 16 : 8))
        return REFUSED;
    p.input = input;
    p.output = output;
    p.direction = direction;
    return emulator_enqueue(p.stream, run, &p, sizeof p) ? REFUSED : CUFFT_SUCCESS;
}
