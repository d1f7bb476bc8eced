/* A batch's way to a GPU: it is built in pinned memory, then copied on a stream of its own while the GPU
 * computes. Everything here is outside the tape. */
#ifndef TY_IO_STAGING_H
#define TY_IO_STAGING_H

#include "tensor/tensor.h"

/* An uninitialised CPU tensor that is quick to copy to `destination`: pinned, if that is a GPU. Its
 * dimensions lie in memory as in ty_empty_ordered. Any thread may call this. */
ty_tensor *ty_staging_tensor(ty_device *destination, ty_dtype dtype, const int64_t *size, int rank,
                             const int64_t *order);
/* A copy of the CPU tensor x in such memory, or x itself if it is there already or needs no copy. */
ty_tensor *ty_stage(ty_tensor *x, ty_device *destination);
/* The rows of a contiguous CPU tensor at `positions`, which count from ty_origin(), in such memory. */
ty_tensor *ty_stage_rows(ty_tensor *x, const int64_t *positions, int64_t count, ty_device *destination);

/* Starts to copy the CPU tensor x to a GPU. The result must not be used before ty_finish_uploads. */
ty_tensor *ty_start_upload(ty_tensor *x, ty_device *device);
/* Makes the calling thread's stream, not the thread, wait for the uploads started so far. */
ty_status ty_finish_uploads(ty_device *device);

#endif
