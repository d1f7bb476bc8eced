/* FFT, on cuFFT. */
#ifndef TY_CUDA_FFT_H
#define TY_CUDA_FFT_H

#include "cuda/gpu.h"

extern ty_cuda_library ty_cufft_library;

ty_status ty_cuda_fft(const ty_task *task, ty_execution *execution);

#endif
