/* The folders in which NVIDIA's libraries are looked for. */
#ifndef TY_CUDA_SEARCH_PATH_H
#define TY_CUDA_SEARCH_PATH_H

#include "base/status.h"

/* Folders that exist, best first, each once. They live as long as the process. */
typedef struct {
    char **folder;
    int count, capacity;
} ty_folders;

const ty_folders *ty_chosen_cuda_folders(void); /* those of TYCHO_CUDA_PATH alone */
const ty_folders *ty_all_cuda_folders(void);

#endif
