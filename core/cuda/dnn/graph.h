/* What the files of this folder share: cuDNN's calls, and the descriptors of a graph. */
#ifndef TY_CUDA_DNN_GRAPH_H
#define TY_CUDA_DNN_GRAPH_H

#include "cuda/dnn/dnn.h"

typedef cudnnBackendDescriptor_t ty_descriptor;

typedef struct {
    TY_CUDNN_CALLS(TY_CUDA_POINTER)
} ty_cudnn_calls;

extern ty_cudnn_calls ty_cudnn;

/* Loads cuDNN after the libraries it opens by name, so that it finds the copies we use. */
ty_status ty_dnn_load(void);

/* After the first step that goes wrong, the steps below do nothing. */
struct ty_dnn_graph {
    cudnnStatus_t status;
    ty_descriptor *owned;
    int owned_count, owned_capacity;
    ty_descriptor operations[64];
    int operation_count, virtual_count;
    uint32_t slots; /* bit i: slot i is used. Its tensor's id is i + 1 */
};

/* Takes a call's status. One that says "cannot", rather than "went wrong", leaves no failure pending. */
bool ty_dnn_note(ty_dnn_graph *graph, cudnnStatus_t status, const char *what);
/* A descriptor that the graph owns. */
ty_descriptor ty_dnn_new(ty_dnn_graph *graph, int kind);
void ty_dnn_set(ty_dnn_graph *graph, ty_descriptor descriptor, int attribute, int type, int64_t count,
                const void *values);
ty_descriptor ty_dnn_finalize(ty_dnn_graph *graph, ty_descriptor descriptor, const char *what);
/* Takes a descriptor out of the graph's keeping. */
void ty_dnn_disown(ty_dnn_graph *graph, ty_descriptor descriptor);
void ty_dnn_free_graph(ty_dnn_graph *graph);

#define TY_DNN_NEW(graph, kind) ty_dnn_new(graph, CUDNN_BACKEND_##kind##_DESCRIPTOR)
#define TY_DNN_SET(graph, descriptor, name, type, count, values) \
    ty_dnn_set(graph, descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values)
#define TY_DNN_LINK(graph, descriptor, name, other) \
    TY_DNN_SET(graph, descriptor, name, BACKEND_DESCRIPTOR, 1, &(ty_descriptor){other})

#endif
