/* Finds and opens NVIDIA's libraries on first use.
 *
 * Each library has one header in abi/, which declares what we use of it under the vendor's own names and
 * lists its calls as X(result, name, (parameters)). tool/check-abi compares these with the real headers.
 *
 *     static struct { TY_NVRTC_CALLS(TY_CUDA_POINTER) } nvrtc;
 *     ty_cuda_library ty_nvrtc_library = {.title = "NVRTC", .files = {{"libnvrtc.so.13", 13}}, ...,
 *                                         .symbols = TY_NVRTC_CALLS(TY_CUDA_SYMBOL), .table = &nvrtc}; */
#ifndef TY_CUDA_LIBRARY_H
#define TY_CUDA_LIBRARY_H

#include "base/status.h"

#define TY_CUDA_POINTER(result, name, parameters) result(*name) parameters;
#define TY_CUDA_SYMBOL(result, name, parameters) #name " "

typedef struct {
    int major, minor, patch;
} ty_cuda_version;

/* 9.19.0 from 91900. */
static inline ty_cuda_version ty_cuda_version_from(int number)
{
    return (ty_cuda_version){number / 10000, number / 100 % 100, number % 100};
}

typedef struct ty_cuda_library {
    const char *title; /* "cuDNN" */
    struct {
        const char *name; /* "libcudnn.so.9" */
        int cuda;         /* the major version of CUDA that the driver must support for this file, or 0 */
    } files[2];           /* best first */
    const char *remedy;   /* ends the message when none is usable: "pip install nvidia-cudnn-cu13" */
    bool is_driver;       /* then a toolkit's folders, which hold stubs of it, are not searched */
    const char *symbols;
    void *table;                           /* gets the symbols' addresses, in order */
    ty_cuda_version (*read_version)(void); /* called with the table filled */
    ty_cuda_version oldest;
    /* For a library whose name does not tell: the major version of CUDA that this file was built for, or 0.
     */
    int (*read_cuda)(const char *path);
    void (*prepare)(const struct ty_cuda_library *); /* optional; called once it is open */

    /* Set by ty_cuda_load. */
    atomic_bool loaded;
    ty_cuda_version version;
    char *path;
} ty_cuda_library;

/* Thread-safe, and one load from memory after it has succeeded. */
ty_status ty_cuda_load(ty_cuda_library *library);
/* Tells one build of a library from another, for cache keys, without opening it. 0 if only the
 * system's loader can find it. */
uint64_t ty_cuda_library_stamp(const ty_cuda_library *library);

extern ty_cuda_library ty_driver_library;
/* Loading it also opens its built-ins, which other libraries that compile at run time cannot find alone. */
extern ty_cuda_library ty_nvrtc_library;

static inline bool ty_cuda_is_at_least(const ty_cuda_library *loaded, int major, int minor)
{
    return loaded->version.major > major ||
           (loaded->version.major == major && loaded->version.minor >= minor);
}

#endif
