/* What the GPU backend runs, and the libraries it may open. */
#include "cuda/backend.h"

#include "cuda/copy_rows.h"
#include "cuda/fft.h"
#include "cuda/launch.h"
#include "cuda/loop/loop.h"
#include "cuda/ordering.h"

#include "cuda/blas/cublaslt.h"
#include "cuda/blas/grouped.h"
#include "cuda/blas/integer.h"
#include "cuda/blas/matmul.h"
#include "cuda/blas/padded.h"
#include "cuda/blas/quantized.h"
#include "cuda/dnn/dnn.h"
#include "cuda/linalg/linalg.h"
#include "cuda/passes/passes.h"
#include "cuda/sequence/sequence.h"
#include "cuda/window/window.h"

const ty_backend ty_cuda_backend = {
    .run[TY_KERNEL_LOOP] = ty_cuda_loop,
    .run[TY_KERNEL_EACH] = ty_cuda_each,
    .run[TY_KERNEL_SCAN] = ty_cuda_scan,
    .run[TY_KERNEL_SORT] = ty_cuda_sort,
    .run[TY_KERNEL_NONZERO] = ty_cuda_nonzero,
    .run[TY_KERNEL_TALLY] = ty_cuda_tally,
    .run[TY_KERNEL_COPY_ROWS] = ty_cuda_copy_rows,
    .run[TY_KERNEL_LINALG] = ty_cuda_linalg,
    .run[TY_KERNEL_CTC] = ty_cuda_ctc,
    .run[TY_KERNEL_MATMUL] = ty_cuda_matmul,
    .run[TY_KERNEL_GROUPED_MATMUL] = ty_cuda_grouped_matmul,
    .run[TY_KERNEL_QUANTIZED_MATMUL] = ty_cuda_quantized_matmul,
    .run[TY_KERNEL_GROUPED_QUANTIZED_MATMUL] = ty_cuda_quantized_matmul,
    .run[TY_KERNEL_INTEGER_MATMUL] = ty_cuda_integer_matmul,
    .run[TY_KERNEL_QUANTIZE] = ty_cuda_quantize,
    .run[TY_KERNEL_DEQUANTIZE] = ty_cuda_dequantize,
    .run[TY_KERNEL_CONV] = ty_cuda_conv,
    .run[TY_KERNEL_CONV_INPUT_GRAD] = ty_cuda_conv,
    .run[TY_KERNEL_CONV_WEIGHT_GRAD] = ty_cuda_conv,
    .run[TY_KERNEL_POOL] = ty_cuda_pool,
    .run[TY_KERNEL_POOL_GRAD] = ty_cuda_pool,
    .run[TY_KERNEL_ATTENTION] = ty_cuda_attention,
    .run[TY_KERNEL_ATTENTION_GRAD] = ty_cuda_attention,
    .run[TY_KERNEL_APPENDING_ATTENTION] = ty_run_decoding,
    .run[TY_KERNEL_RECURRENCE] = ty_cuda_recurrence,
    .run[TY_KERNEL_RECURRENCE_GRAD] = ty_cuda_recurrence,
    .run[TY_KERNEL_RNN] = ty_cuda_rnn,
    .run[TY_KERNEL_RNN_GRAD] = ty_cuda_rnn,
    .run[TY_KERNEL_FFT] = ty_cuda_fft,
    .supports[TY_KERNEL_SCAN] = ty_cuda_scan_supports,
    .supports[TY_KERNEL_TALLY] = ty_cuda_tally_supports,
    .supports[TY_KERNEL_COPY_ROWS] = ty_cuda_copy_rows_supports,
    .supports[TY_KERNEL_MATMUL] = ty_cuda_matmul_supports,
    .supports[TY_KERNEL_GROUPED_MATMUL] = ty_cuda_grouped_matmul_supports,
    .supports[TY_KERNEL_GROUPED_QUANTIZED_MATMUL] = ty_cuda_grouped_quantized_matmul_supports,
    .supports[TY_KERNEL_INTEGER_MATMUL] = ty_cuda_integer_matmul_supports,
    .supports[TY_KERNEL_CONV] = ty_cuda_conv_supports,
    .supports[TY_KERNEL_ATTENTION] = ty_cuda_attention_supports,
    .supports[TY_KERNEL_ATTENTION_GRAD] = ty_cuda_attention_supports,
    .supports[TY_KERNEL_APPENDING_ATTENTION] = ty_decoding_suits,
    .supports[TY_KERNEL_RECURRENCE] = ty_cuda_recurrence_supports,
    .supports[TY_KERNEL_RNN] = ty_cuda_rnn_supports,
    .finish_warm_up = ty_cuda_finish_warm_up,
    .passes = ty_cuda_passes,
    .matmul_padding = ty_cuda_matmul_padding,
};

ty_cuda_library *const ty_cuda_libraries[] = {
    &ty_nvrtc_library,
    &ty_cublaslt_library,
    &ty_cudnn_library,
    NULL,
};
