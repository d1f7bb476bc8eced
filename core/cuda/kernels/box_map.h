/* A CUtensorMap: how the copy engine of compute capability 9.0 moves boxes of a tensor. */
#ifndef TY_CUDA_KERNELS_BOX_MAP_H
#define TY_CUDA_KERNELS_BOX_MAP_H

typedef struct {
    alignas(128) unsigned long long opaque[16];
} ty_box_map;

#endif
