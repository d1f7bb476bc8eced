/* Lets the emulated cuBLAS and cuSOLVER queue calls of OpenBLAS's Fortran routines, one for each of a batch.
 */
#ifndef EMULATOR_LAPACK_H
#define EMULATOR_LAPACK_H

#include "emulator.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_ARGUMENTS 18
#define WORK_ELEMENTS (1 << 20)

typedef struct {
    enum { NUMBER, MEMORY, LISTED, WORKSPACE } kind;
    int number; /* or a letter */
    const void *memory;
    size_t step; /* between the items of a batch */
} argument;

#define N(value) \
    { \
        NUMBER, (int)(value) \
    }
#define AT(address, bytes_between) \
    { \
        MEMORY, 0, address, bytes_between \
    }
#define EACH_OF(addresses) \
    { \
        LISTED, 0, addresses \
    }
#define SPARE \
    { \
        WORKSPACE \
    }
#define WORK SPARE, N(WORK_ELEMENTS)

typedef struct {
    char name[16];
    int batch;
    argument given[MOST_ARGUMENTS];
} call;

static void run_call(void *data)
{
    typedef const void *a;
    call *c = data;
    void (*routine)(a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a) =
        dlsym(dlopen("libopenblas.so.0", RTLD_LAZY), c->name);
    char *work = malloc((size_t)MOST_ARGUMENTS * 16 * WORK_ELEMENTS);
    for (int item = 0; item < c->batch; item++) {
        a p[MOST_ARGUMENTS];
        for (int i = 0; i < MOST_ARGUMENTS; i++) {
            const argument *x = &c->given[i];
            p[i] = x->kind == NUMBER   ? (a)&x->number
                   : x->kind == MEMORY ? (const char *)x->memory + (size_t)item * x->step
                   : x->kind == LISTED ? ((const a *)x->memory)[item]
                                       : work + (size_t)i * 16 * WORK_ELEMENTS;
        }
        routine(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13], p[14],
                p[15], p[16], p[17]);
    }
    free(work);
}

/* A handle is the place of its stream. `type` is one of "SDCZ". */
static int queue_call(const void *handle, char type, const char *name, call c)
{
    snprintf(c.name, sizeof c.name, "%c%s_", type | ' ', name);
    return emulator_enqueue(*(void *const *)handle, run_call, &c, sizeof c);
}

#define LAPACK(type, name, batch, ...) queue_call(handle, type, name, (call){"", (int)(batch), {__VA_ARGS__}})
#define FOR_EACH_TYPE(X) X(S, 'S') X(D, 'D') X(C, 'C') X(Z, 'Z')

#endif
