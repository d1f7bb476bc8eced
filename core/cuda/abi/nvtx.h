/* What Tycho uses of NVTX. Checked against <nvtx3/nvToolsExt.h>. */
#ifndef TY_CUDA_ABI_NVTX_H
#define TY_CUDA_ABI_NVTX_H

#define TY_NVTX_CALLS(X) \
    X(int, nvtxRangePushA, (const char *)) \
    X(int, nvtxRangePop, (void))

#endif
