#include "cpu/lapack.h"

#include "cpu/blas.h"

#include <pthread.h>
#include <stdio.h>

typedef uintptr_t word;
typedef void fortran(word, word, word, word, word, word, word, word, word, word, word, word, word, word, word,
                     word, word);

static fortran *functions[TY_LAPACK_COUNT][TY_Z + 1];
static ty_cpu_library library;

static void find_functions(void)
{
#define NAMES(routine, real, complex) {real, complex},
    static const char *const names[][2] = {TY_LAPACK_ROUTINES(NAMES)};
    library = *ty_blas_library();
    for (int routine = 0; routine < TY_LAPACK_COUNT; routine++)
        for (int type = TY_S; type <= TY_Z; type++) {
            char name[16];
            snprintf(name, sizeof name, "%c%s_", "sdcz"[type], names[routine][type >= TY_C]);
            ty_find_cpu_function(&library, name, (void *)&functions[routine][type]);
        }
}

ty_status ty_lapack_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    TY_TRY(ty_blas_open());
    pthread_once(&once, find_functions);
    if (*library.problem)
        return ty_fail(TY_ERR_LIBRARY,
                       "this OpenBLAS was built without LAPACK (%s); install the package libopenblas0-openmp",
                       library.problem);
    return TY_OK;
}

void ty_lapack_report(ty_text *report)
{
    if (ty_lapack_open())
        ty_append(report, "!LAPACK\tfor ty.linalg: %s\n", ty_this_thread()->message);
    else
        ty_append(report, "LAPACK\tOpenBLAS's\n");
    ty_clear_failure();
}

void ty_call_lapack(ty_lapack_routine routine, ty_lapack_type type, int threads, const void *const *arguments,
                    int count)
{
    /* Fortran takes the length of each string after the arguments. All of ours have one letter. */
    word a[TY_MOST_LAPACK_ARGUMENTS + 1];
    for (int i = 0; i < TY_COUNT(a); i++)
        a[i] = i < count ? (word)arguments[i] : 1;
    int before = ty_enter_cpu_library(&library);
    if (before && threads > 1)
        library.set_threads(threads);
    functions[routine][type](a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12],
                             a[13], a[14], a[15], a[16]);
    ty_leave_cpu_library(&library, before);
}
