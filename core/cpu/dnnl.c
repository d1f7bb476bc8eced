#include "cpu/dnnl.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CPU = 1, FLOAT32 = 3, ANY_LAYOUT = 1, TRAINING = 64, DIRECT = 1, OUR_SCRATCHPAD = 1, IN_ORDER = 1 };
enum { QUERY_IMPLEMENTATION = 8, QUERY_ARGUMENT_LAYOUT = 255 };
enum { SEQUENTIAL = 1, OPENMP = 2, MOST_ARGUMENTS = 5 };

typedef struct {
    int major, minor, patch;
    const char *hash;
    unsigned cpu_runtime;
} version;

typedef struct {
    int role;
    void *memory;
} bound_argument;

typedef const int64_t *dims;
#define WINDOW dims, dims, dims, dims

// clang-format off
#define COMMON_CALLS(X) \
    X(const char *, status2str, (int)) \
    X(int, engine_create, (void **, int, size_t)) \
    X(int, stream_create, (void **, void *, unsigned)) \
    X(int, stream_wait, (void *)) \
    X(int, stream_destroy, (void *)) \
    X(int, primitive_attr_create, (void **)) \
    X(int, primitive_attr_set_scratchpad_mode, (void *, int)) \
    X(int, reorder_primitive_desc_create, (void **, const void *, void *, const void *, void *, void *)) \
    X(int, primitive_desc_query, (void *, int, int, void *)) \
    X(const void *, primitive_desc_query_md, (void *, int, int)) \
    X(int, primitive_desc_destroy, (void *)) \
    X(int, primitive_create, (void **, void *)) \
    X(int, primitive_execute, (void *, void *, int, const bound_argument *)) \
    X(int, primitive_destroy, (void *)) \
    X(size_t, memory_desc_get_size, (const void *)) \
    X(int, memory_create, (void **, const void *, void *, void *)) \
    X(int, memory_destroy, (void *))
#define VERSION_2_CALLS(X) \
    X(int, memory_desc_init_by_strides, (void *, int, dims, int, dims)) \
    X(int, memory_desc_init_by_tag, (void *, int, dims, int, int)) \
    X(int, dilated_convolution_forward_desc_init, (void *, int, int, void *, void *, void *, void *, WINDOW)) \
    X(int, dilated_convolution_backward_data_desc_init, (void *, int, void *, void *, void *, WINDOW)) \
    X(int, dilated_convolution_backward_weights_desc_init, (void *, int, void *, void *, void *, void *, WINDOW)) \
    X(int, primitive_desc_create, (void **, void *, void *, void *, void *))
#define VERSION_3_CALLS(X) \
    X(int, memory_desc_create_with_strides, (void **, int, dims, int, dims)) \
    X(int, memory_desc_create_with_tag, (void **, int, dims, int, int)) \
    X(int, memory_desc_destroy, (void *)) \
    X(int, convolution_forward_primitive_desc_create, \
      (void **, void *, int, int, void *, void *, void *, void *, WINDOW, void *)) \
    X(int, convolution_backward_data_primitive_desc_create, \
      (void **, void *, int, void *, void *, void *, WINDOW, void *, void *)) \
    X(int, convolution_backward_weights_primitive_desc_create, \
      (void **, void *, int, void *, void *, void *, void *, WINDOW, void *, void *))
// clang-format on

#define DECLARE(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
#define FIND(result, name, parameters) ty_find_cpu_function(&dnnl.library, "dnnl_" #name, &dnnl.name);

static struct {
    COMMON_CALLS(DECLARE) VERSION_2_CALLS(DECLARE) VERSION_3_CALLS(DECLARE) ty_cpu_library library;
    const version *version;
    void *engine, *attributes;
} dnnl;

/* ---- Opening ---- */

#define REFUSE(...) (void)snprintf(dnnl.library.problem, sizeof dnnl.library.problem, __VA_ARGS__)

/* Tycho chooses between oneDNN and its own kernels by measurements on x86-64. Elsewhere the user must ask for
 * it. */
static bool is_wanted(void)
{
#ifdef __x86_64__
    return true;
#else
    return getenv("TYCHO_ONEDNN") != NULL;
#endif
}

static void open_library(void)
{
    const char *chosen = is_wanted() ? getenv("TYCHO_ONEDNN") : "none";
    const char *const usual[] = {"libdnnl.so.3", "libdnnl.so.2", NULL}, *const only[] = {chosen, NULL};
    const version *(*get_version)(void) = NULL;
    if (chosen && !strcmp(chosen, "none")) {
        REFUSE("TYCHO_ONEDNN is none");
        return;
    }
    if (!ty_open_cpu_library(&dnnl.library, chosen && *chosen ? only : usual) ||
        !ty_find_cpu_function(&dnnl.library, "dnnl_version", &get_version))
        return;
    const version *found = dnnl.version = get_version();
    COMMON_CALLS(FIND)
    if (found->major == 3) {
        VERSION_3_CALLS(FIND)
    } else if (found->major == 2 && found->minor >= 6) {
        VERSION_2_CALLS(FIND)
    } else {
        REFUSE("found version %d.%d, but 2.6 to 3.x is wanted", found->major, found->minor);
    }
    if (found->cpu_runtime != SEQUENTIAL && !(found->cpu_runtime == OPENMP && dnnl.library.set_threads))
        REFUSE("this build has a thread pool that is not OpenMP's");
    if (!*dnnl.library.problem &&
        (dnnl.engine_create(&dnnl.engine, CPU, 0) || dnnl.primitive_attr_create(&dnnl.attributes) ||
         dnnl.primitive_attr_set_scratchpad_mode(dnnl.attributes, OUR_SCRATCHPAD)))
        REFUSE("it could not start");
}

bool ty_dnnl_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return !*dnnl.library.problem;
}

void ty_dnnl_report(ty_text *report)
{
    if (ty_dnnl_open())
        ty_append(report, "oneDNN\t%d.%d.%d\n", dnnl.version->major, dnnl.version->minor,
                  dnnl.version->patch);
    else if (is_wanted())
        ty_append(report, "!oneDNN\tnot used (%s); for faster convolutions install libdnnl-dev\n",
                  dnnl.library.problem);
}

/* ---- Making primitives ---- */

/* Version 2's descriptions are structures that the caller holds: of 696 bytes for memory, and 5,976 for a
 * convolution. Version 3's are handles. */
typedef struct {
    void *handle;
    int64_t room[128];
} layout;

static bool describe(const ty_dnnl_array *array, layout *out)
{
    int rank = array->rank;
    dims size = array->size, stride = array->stride;
    out->handle = NULL;
    if (!rank)
        return true;
    if (dnnl.version->major == 3)
        return !(*stride ? dnnl.memory_desc_create_with_strides(&out->handle, rank, size, FLOAT32, stride)
                         : dnnl.memory_desc_create_with_tag(&out->handle, rank, size, FLOAT32, ANY_LAYOUT));
    out->handle = out->room;
    return !(*stride ? dnnl.memory_desc_init_by_strides(out->room, rank, size, FLOAT32, stride)
                     : dnnl.memory_desc_init_by_tag(out->room, rank, size, FLOAT32, ANY_LAYOUT));
}

static void forget(const layout *described)
{
    if (described->handle && described->handle != described->room)
        dnnl.memory_desc_destroy(described->handle);
}

enum { SRC, WEIGHTS, BIAS, DST, ARRAYS };

#define WINDOW_OF(job) (job)->stride, (job)->gap, (job)->pad_before, (job)->pad_after

/* A gradient takes the forward convolution as its `hint`. */
static bool describe_convolution(const ty_dnnl_convolution *job, const layout *arrays, void *hint, void **out)
{
    void *src = arrays[SRC].handle, *weights = arrays[WEIGHTS].handle, *bias = arrays[BIAS].handle,
         *dst = arrays[DST].handle, *engine = dnnl.engine, *attributes = dnnl.attributes;
    bool of_data = job->direction == TY_DNNL_BACKWARD_DATA;
    if (dnnl.version->major == 3 && !hint)
        return !dnnl.convolution_forward_primitive_desc_create(out, engine, TRAINING, DIRECT, src, weights,
                                                               bias, dst, WINDOW_OF(job), attributes);
    if (dnnl.version->major == 3 && of_data)
        return !dnnl.convolution_backward_data_primitive_desc_create(out, engine, DIRECT, src, weights, dst,
                                                                     WINDOW_OF(job), hint, attributes);
    if (dnnl.version->major == 3)
        return !dnnl.convolution_backward_weights_primitive_desc_create(
            out, engine, DIRECT, src, weights, NULL, dst, WINDOW_OF(job), hint, attributes);
    int64_t room[1024];
    int status = !hint     ? dnnl.dilated_convolution_forward_desc_init(room, TRAINING, DIRECT, src, weights,
                                                                        bias, dst, WINDOW_OF(job))
                 : of_data ? dnnl.dilated_convolution_backward_data_desc_init(room, DIRECT, src, weights, dst,
                                                                              WINDOW_OF(job))
                           : dnnl.dilated_convolution_backward_weights_desc_init(room, DIRECT, src, weights,
                                                                                 NULL, dst, WINDOW_OF(job));
    return !status && !dnnl.primitive_desc_create(out, room, attributes, engine, hint);
}

/* Its reference code is far slower than our matmuls, and its own matmuls are no faster. */
static bool is_fast(void *description)
{
    const char *name = NULL;
    return !dnnl.primitive_desc_query(description, QUERY_IMPLEMENTATION, 0, &name) && !strstr(name, "ref") &&
           !strstr(name, "gemm:");
}

bool ty_dnnl_make_convolution(const ty_dnnl_convolution *job, ty_dnnl_primitive *out)
{
    const ty_dnnl_array *given[ARRAYS] = {&job->src, &job->weights, &job->bias, &job->dst};
    layout arrays[ARRAYS];
    void *forward = NULL;
    bool made = true;
    *out = (ty_dnnl_primitive){NULL};
    int threads = ty_enter_cpu_library(&dnnl.library);
    for (int i = 0; i < ARRAYS; i++)
        made &= describe(given[i], &arrays[i]);
    made = made && (job->direction == TY_DNNL_FORWARD || describe_convolution(job, arrays, NULL, &forward)) &&
           describe_convolution(job, arrays, forward, &out->description) && is_fast(out->description) &&
           !dnnl.primitive_create(&out->primitive, out->description);
    for (int i = 0; i < ARRAYS; i++)
        forget(&arrays[i]);
    if (forward)
        dnnl.primitive_desc_destroy(forward);
    ty_leave_cpu_library(&dnnl.library, threads);
    return made;
}

static const void *layout_of(const ty_dnnl_primitive *primitive, int role)
{
    return dnnl.primitive_desc_query_md(primitive->description, QUERY_ARGUMENT_LAYOUT, role);
}

bool ty_dnnl_make_reorder(const ty_dnnl_primitive *convolution, const ty_dnnl_array *plain, bool gradient,
                          ty_dnnl_primitive *out)
{
    const void *theirs = layout_of(convolution, TY_DNNL_WEIGHTS + (gradient ? TY_DNNL_DIFF : 0));
    layout ours;
    *out = (ty_dnnl_primitive){NULL};
    int threads = ty_enter_cpu_library(&dnnl.library);
    bool made =
        describe(plain, &ours) &&
        !dnnl.reorder_primitive_desc_create(&out->description, gradient ? theirs : ours.handle, dnnl.engine,
                                            gradient ? ours.handle : theirs, dnnl.engine, dnnl.attributes) &&
        !dnnl.primitive_create(&out->primitive, out->description);
    forget(&ours);
    ty_leave_cpu_library(&dnnl.library, threads);
    return made;
}

void ty_dnnl_destroy(ty_dnnl_primitive *primitive)
{
    if (primitive->primitive)
        dnnl.primitive_destroy(primitive->primitive);
    if (primitive->description)
        dnnl.primitive_desc_destroy(primitive->description);
    *primitive = (ty_dnnl_primitive){NULL};
}

/* ---- Running them ---- */

size_t ty_dnnl_bytes(const ty_dnnl_primitive *primitive, int role)
{
    const void *described = layout_of(primitive, role);
    return described ? dnnl.memory_desc_get_size(described) : 0;
}

const char *ty_dnnl_run(const ty_dnnl_primitive *primitive, const ty_dnnl_argument *arguments, int count)
{
    bound_argument bound[MOST_ARGUMENTS];
    void *stream = NULL;
    int threads = ty_enter_cpu_library(&dnnl.library), used = 0;
    int status = dnnl.stream_create(&stream, dnnl.engine, IN_ORDER);
    for (const ty_dnnl_argument *given = arguments; !status && given < arguments + count; given++) {
        if (!given->data || !ty_dnnl_bytes(primitive, given->role))
            continue;
        bound[used].role = given->role;
        status = dnnl.memory_create(&bound[used].memory, layout_of(primitive, given->role), dnnl.engine,
                                    given->data);
        used += !status;
    }
    status = status ? status : dnnl.primitive_execute(primitive->primitive, stream, used, bound);
    status = status ? status : dnnl.stream_wait(stream);
    while (used > 0)
        dnnl.memory_destroy(bound[--used].memory);
    if (stream)
        dnnl.stream_destroy(stream);
    ty_leave_cpu_library(&dnnl.library, threads);
    return status ? dnnl.status2str(status) : NULL;
}
