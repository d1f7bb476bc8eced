/* LAPACK's routines, which OpenBLAS holds, for any of its four element types. */
#ifndef TY_CPU_LAPACK_H
#define TY_CPU_LAPACK_H

#include "backend/linalg.h"

/* X(routine, its name for real numbers, that for complex ones) */
#define TY_LAPACK_ROUTINES(X) \
    X(GEMM, "gemm", "gemm") \
    X(TRSM, "trsm", "trsm") \
    X(POTRF, "potrf", "potrf") \
    X(GETRF, "getrf", "getrf") \
    X(LASWP, "laswp", "laswp") \
    X(GEQRF, "geqrf", "geqrf") \
    X(UNGQR, "orgqr", "ungqr") \
    X(SYTRF, "sytrf", "sytrf") \
    X(SYTRS, "sytrs", "sytrs") \
    X(HETRF, "sytrf", "hetrf") \
    X(HETRS, "sytrs", "hetrs") \
    X(HEEVD, "syevd", "heevd") \
    X(GEEV, "geev", "geev") \
    X(GESDD, "gesdd", "gesdd")

#define TY_LAPACK_NAME(routine, ...) TY_##routine,
typedef enum { TY_LAPACK_ROUTINES(TY_LAPACK_NAME) TY_LAPACK_COUNT } ty_lapack_routine;

#define TY_MOST_LAPACK_ARGUMENTS 16

ty_status ty_lapack_open(void);
void ty_lapack_report(ty_text *report);
/* Every argument is an address, as Fortran has it. OpenBLAS may use `threads` of its own. */
void ty_call_lapack(ty_lapack_routine routine, ty_lapack_type type, int threads, const void *const *arguments,
                    int count);

#define TY_LAPACK(routine, type, threads, ...) \
    ty_call_lapack(routine, type, threads, (const void *[]){__VA_ARGS__}, \
                   TY_COUNT(((const void *[]){__VA_ARGS__})))

#endif
