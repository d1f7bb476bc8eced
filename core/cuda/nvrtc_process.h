/* NVRTC in a process of its own. Within one process it parses one source at a time, which is most of a first
 * step's wait on a machine with many cores. */
#ifndef TY_CUDA_NVRTC_PROCESS_H
#define TY_CUDA_NVRTC_PROCESS_H

#include <stddef.h>

/* `arguments` are those of nvrtc_program.c, up to a NULL, from the second place on. Returns the cubin, for
 * free(). NULL is no failure: the caller then compiles for itself, and so learns the cause. */
char *ty_compile_in_child(const char *source, const char **arguments, size_t *size);

#endif
