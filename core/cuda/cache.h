/* The on-disk cache of compiled kernels, plans and tuning choices. It never fails: an entry that is missing,
 * damaged or cannot be written is a miss. */
#ifndef TY_CUDA_CACHE_H
#define TY_CUDA_CACHE_H

#include "cuda/gpu.h"

#include <sys/uio.h>

/* The GPU's model is part of every key. Put the version of the library that made the entry in `bytes`. */
typedef struct {
    const ty_device *device;
    const char *kind; /* a folder's name: "kernels", "cudnn" */
    const void *bytes;
    size_t length;
} ty_cache_key;

/* The entry, followed by a zero byte, for free(); or NULL. */
void *ty_cache_read(const ty_cache_key *key, size_t *size);
void ty_cache_write(const ty_cache_key *key, const void *data, size_t size);

/* TYCHO_CACHE, or tycho/ in the user's cache folder. NULL if there is neither. */
const char *ty_cache_folder(void);
/* Makes `path`'s folder if need be, and writes the parts so that readers see all of them or no file. */
bool ty_write_atomically(const char *path, const struct iovec *parts, int count);

#endif
