/* Asks cuDNN's heuristics for the plans that can run a problem. */
#ifndef TY_CUDA_DNN_SEARCH_H
#define TY_CUDA_DNN_SEARCH_H

#include "cuda/dnn/graph.h"

#define TY_DNN_MAX_TRIES 16

typedef struct {
    ty_descriptor descriptor, configuration;
    int64_t workspace_bytes;
    int32_t place; /* in the heuristics' lists */
    bool compiled; /* cuDNN compiles it at run time, so it is worth saving whole */
} ty_dnn_plan;

typedef struct {
    cudnnHandle_t handle;
    const ty_dnn_problem *problem;
    int first_place, wanted;
    int64_t workspace_limit;

    ty_dnn_graph graph; /* owns the plans until they are disowned; free it when done */
    ty_dnn_plan found[TY_DNN_MAX_TRIES];
    int count;
} ty_dnn_search;

/* Fills `found` with up to `wanted` plans, likeliest first. Finding none is no failure. */
ty_status ty_dnn_find_plans(ty_dnn_search *search);
/* Adds a plan that ty_dnn_save_plan wrote, if cuDNN takes it back. */
void ty_dnn_restore_plan(ty_dnn_search *search, const char *saved, size_t bytes);
/* `reserved` zero bytes and then the plan, for free(); NULL if cuDNN cannot save it. */
char *ty_dnn_save_plan(const ty_dnn_plan *plan, size_t reserved, size_t *bytes);
/* Whether ty_dnn_assume_device was called. Searches then need no handle, and their plans have no descriptor.
 */
bool ty_dnn_assumes_device(void);

#endif
