/* The part of cuDNN's interface for recurrent layers that Tycho uses. Checked against <cudnn.h>. */
#ifndef TY_CUDA_ABI_CUDNN_RNN_H
#define TY_CUDA_ABI_CUDNN_RNN_H

#include <stddef.h>
#include <stdint.h>

enum {
    CUDNN_RNN_ALGO_STANDARD = 0,
    CUDNN_FWD_MODE_INFERENCE = 0,
    CUDNN_FWD_MODE_TRAINING = 1,
    CUDNN_RNN_RELU = 0,
    CUDNN_RNN_TANH = 1,
    CUDNN_LSTM = 2,
    CUDNN_GRU = 3,
    CUDNN_RNN_DOUBLE_BIAS = 2,
    CUDNN_UNIDIRECTIONAL = 0,
    CUDNN_LINEAR_INPUT = 0,
    CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED = 1,
    CUDNN_WGRAD_MODE_ADD = 0,
    CUDNN_DEFAULT_MATH = 0,
    CUDNN_FMA_MATH = 3,
};

/* Handles and descriptors are void pointers here, and enumerations ints. */
// clang-format off
#define TY_CUDNN_RNN_CALLS(X) \
    X(int, cudnnCreateTensorDescriptor, (void **)) \
    X(int, cudnnDestroyTensorDescriptor, (void *)) \
    X(int, cudnnSetTensorNdDescriptor, (void *, int, int, const int *, const int *)) \
    X(int, cudnnCreateDropoutDescriptor, (void **)) \
    X(int, cudnnDestroyDropoutDescriptor, (void *)) \
    X(int, cudnnSetDropoutDescriptor, (void *, void *, float, void *, size_t, unsigned long long)) \
    X(int, cudnnCreateRNNDescriptor, (void **)) \
    X(int, cudnnDestroyRNNDescriptor, (void *)) \
    X(int, cudnnSetRNNDescriptor_v8, \
      (void *, int, int, int, int, int, int, int, int, int32_t, int32_t, int32_t, int32_t, void *, uint32_t)) \
    X(int, cudnnCreateRNNDataDescriptor, (void **)) \
    X(int, cudnnDestroyRNNDataDescriptor, (void *)) \
    X(int, cudnnSetRNNDataDescriptor, (void *, int, int, int, int, int, const int *, void *)) \
    X(int, cudnnGetRNNWeightSpaceSize, (void *, void *, size_t *)) \
    X(int, cudnnGetRNNTempSpaceSizes, (void *, void *, int, void *, size_t *, size_t *)) \
    X(int, cudnnRNNForward, \
      (void *, void *, int, const int32_t *, void *, const void *, void *, void *, void *, const void *, \
       void *, void *, const void *, void *, size_t, const void *, size_t, void *, size_t, void *)) \
    X(int, cudnnRNNBackwardData_v8, \
      (void *, void *, const int32_t *, void *, const void *, const void *, void *, void *, void *, \
       const void *, const void *, void *, void *, const void *, const void *, void *, size_t, const void *, \
       size_t, void *, size_t, void *)) \
    X(int, cudnnRNNBackwardWeights_v8, \
      (void *, void *, int, const int32_t *, void *, const void *, void *, const void *, void *, const void *, \
       size_t, void *, size_t, void *, size_t, void *))
// clang-format on

#endif
