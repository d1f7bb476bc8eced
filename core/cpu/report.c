/* The CPU's part of `tycho doctor`. */
#include "cpu/blas.h"
#include "cpu/dnnl.h"
#include "cpu/fft.h"
#include "cpu/isa.h"
#include "cpu/lapack.h"
#include "device/device.h"

void ty_cpu_report(ty_text *report)
{
    ty_append(report, "Processor\t%s vectors%s%s%s, %d threads\n", ty_isa_name(ty_cpu_isa()),
              ty_cpu_has(TY_INTEGER_DOTS) ? ", integer dot products" : "",
              ty_cpu_has(TY_BFLOAT16_DOTS) ? ", bfloat16 dot products" : "",
              ty_cpu_has(TY_MATRIX_TILES) ? ", matrix tiles" : "", ty_cpu_threads());
#ifdef TY_HAVE_SLEEF
    ty_append(report, "SLEEF\tavailable\n");
#else
    ty_append(report, "!SLEEF\tfor faster exp, log, tanh and erf, build with SLEEF (Debian: libsleef-dev)\n");
#endif
    ty_blas_report(report);
    ty_lapack_report(report);
    ty_dnnl_report(report);
    ty_cpu_fft_report(report);
}
