/* The GPU's part of `tycho doctor`. */
#include "base/text.h"
#include "cuda/backend.h"
#include "cuda/cache.h"
#include "cuda/fft.h"
#include "cuda/linalg/linalg.h"
#include "cuda/nvtx.h"

#include <fts.h>
#include <string.h>
#include <sys/stat.h>

static void report_failure(ty_text *report, const char *name)
{
    ty_append(report, "!%s\t%s\n", name, ty_this_thread()->message);
    ty_clear_failure();
}

static void report_library(ty_text *report, const char *name, ty_cuda_library *library)
{
    if (ty_cuda_load(library))
        report_failure(report, name);
    else
        ty_append(report, "%s\t%d.%d.%d, %s\n", name, library->version.major, library->version.minor,
                  library->version.patch, library->path);
}

/* Most programs never need it, so its absence is no fault. */
static void report_optional(ty_text *report, ty_cuda_library *library, const char *purpose)
{
    if (ty_cuda_load(library))
        ty_append(report, "?%s\tfor %s, %s\n", library->title, purpose, library->remedy);
    else
        ty_append(report, "%s\t%s\n", library->title, library->path);
    ty_clear_failure();
}

static void report_cache(ty_text *report)
{
    char *roots[] = {(char *)ty_cache_folder(), NULL};
    if (!roots[0]) {
        ty_append(report, "!GPU cache\tthere is no folder for it; name one in TYCHO_CACHE\n");
        return;
    }
    size_t bytes = 0;
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    for (const FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F)
            bytes += (size_t)entry->fts_statp->st_size;
    if (walk)
        fts_close(walk);
    ty_append(report, "GPU cache\t%s, %s\n", roots[0], ty_format_bytes(bytes).text);
}

void ty_cuda_report(ty_text *report)
{
    int count;
    if (ty_cuda_count(&count)) {
        report_failure(report, "CUDA driver");
        return;
    }
    report_library(report, "CUDA driver", &ty_driver_library);
    for (ty_cuda_library *const *library = ty_cuda_libraries; *library; library++)
        report_library(report, (*library)->title, *library);
    report_optional(report, &ty_cublas_library, "ty.linalg");
    report_optional(report, &ty_cusolver_library, "ty.linalg");
    report_optional(report, &ty_cufft_library, "Fourier transforms");
    report_optional(report, &ty_nvtx_library, "named ranges in NVIDIA's profilers");
    report_cache(report);
}
