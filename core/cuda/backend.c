/* What the GPU backend runs, and the libraries it may open. */
#include "cuda/backend.h"

const ty_backend ty_cuda_backend = {
    .run = {0},
};

ty_cuda_library *const ty_cuda_libraries[] = {
    &ty_nvrtc_library,
    NULL,
};
