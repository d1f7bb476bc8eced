#include "cuda/dnn/search.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

enum { LIST_LENGTH = 48 };
/* A plan other than the first may use this much workspace, or as much as the first. */
#define MODEST_WORKSPACE (INT64_C(256) << 20)

#define GET(descriptor, name, type, most, count, values) \
    ty_cudnn.cudnnBackendGetAttribute(descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, most, count, values)

static ty_descriptor assumed_device;

ty_status ty_dnn_assume_device(const char *description)
{
    TY_TRY(ty_dnn_load());
    ty_dnn_graph owner = {0};
    ty_descriptor device = TY_DNN_NEW(&owner, DEVICEPROP);
    TY_DNN_SET(&owner, device, DEVICEPROP_JSON_REPRESENTATION, CHAR, (int64_t)strlen(description),
               description);
    ty_dnn_finalize(&owner, device, "a GPU's description");
    if (!owner.status) {
        assumed_device = device;
        ty_dnn_disown(&owner, device);
    }
    ty_dnn_free_graph(&owner);
    return ty_dnn_check(owner.status, "a GPU's description");
}

bool ty_dnn_assumes_device(void)
{
    return assumed_device != NULL;
}

/* An engine's notes of one kind, as bits. All are set if cuDNN does not tell. */
static uint32_t read_notes(ty_descriptor engine, int attribute, int type)
{
    int notes[32];
    int64_t count = 0;
    if (ty_cudnn.cudnnBackendGetAttribute(engine, attribute, type, TY_COUNT(notes), &count, notes))
        return UINT32_MAX;
    uint32_t bits = 0;
    for (int i = 0; i < count && i < TY_COUNT(notes); i++)
        bits |= notes[i] < 32 ? 1U << notes[i] : 0;
    return bits;
}

static uint32_t unwanted_notes(const ty_dnn_problem *problem)
{
#define NOTE(name) (1U << CUDNN_NUMERICAL_NOTE_##name)
    uint32_t imprecise =
        NOTE(DOWN_CONVERT_INPUTS) | NOTE(FFT) | NOTE(WINOGRAD_TILE_6x6) | NOTE(WINOGRAD_TILE_13x13);
    return imprecise | (problem->exact_float32 ? NOTE(TENSOR_CORE) : 0) |
           (problem->deterministic ? NOTE(NONDETERMINISTIC) : 0);
}

/* Finishes a plan from its configuration or its saved text, and adds it if it builds and its workspace fits.
 */
static void add_plan(ty_dnn_search *search, ty_dnn_plan plan, const char *saved, size_t bytes)
{
    ty_dnn_graph *graph = &search->graph;
    plan.descriptor = TY_DNN_NEW(graph, EXECUTION_PLAN);
    TY_DNN_SET(graph, plan.descriptor, EXECUTION_PLAN_HANDLE, HANDLE, 1, &search->handle);
    if (graph->status)
        return;
    if (saved)
        TY_DNN_SET(graph, plan.descriptor, EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, (int64_t)bytes, saved);
    else
        TY_DNN_LINK(graph, plan.descriptor, EXECUTION_PLAN_ENGINE_CONFIG, plan.configuration);
    ty_dnn_finalize(graph, plan.descriptor, "a plan");
    if (graph->status) { /* the next one may do */
        if (ty_failure())
            ty_log(TY_LOG_DEBUG, "%s", ty_error_message());
        ty_clear_failure();
        graph->status = CUDNN_STATUS_SUCCESS;
        return;
    }
    int64_t limit =
        search->count ? TY_MAX(search->found[0].workspace_bytes, MODEST_WORKSPACE) : search->workspace_limit;
    if (!GET(plan.descriptor, EXECUTION_PLAN_WORKSPACE_SIZE, INT64, 1, &(int64_t){0},
             &plan.workspace_bytes) &&
        plan.workspace_bytes <= limit)
        search->found[search->count++] = plan;
}

static void consider(ty_dnn_search *search, ty_descriptor configuration, int place)
{
    ty_descriptor engine = TY_DNN_NEW(&search->graph, ENGINE);
    if (!engine ||
        GET(configuration, ENGINECFG_ENGINE, BACKEND_DESCRIPTOR, 1, &(int64_t){0}, (void *)&engine))
        return;
    if (read_notes(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE) &
        unwanted_notes(search->problem))
        return;
    uint32_t behavior = read_notes(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
    ty_dnn_plan plan = {.configuration = configuration,
                        .place = place,
                        .compiled = behavior & 1U << CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION};
    if (assumed_device)
        search->found[search->count++] = plan;
    else if (!(plan.compiled && search->count &&
               !search->found[0].compiled)) /* a second's work for a doubtful gain */
        add_plan(search, plan, NULL, 0);
}

static void search_list(ty_dnn_search *search, ty_descriptor operations, int mode, int first_place)
{
    ty_dnn_graph *graph = &search->graph;
    ty_descriptor heuristic = TY_DNN_NEW(graph, ENGINEHEUR), configurations[LIST_LENGTH];
    if (assumed_device)
        TY_DNN_LINK(graph, heuristic, ENGINEHEUR_DEVICEPROP, assumed_device);
    TY_DNN_LINK(graph, heuristic, ENGINEHEUR_OPERATION_GRAPH, operations);
    TY_DNN_SET(graph, heuristic, ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
    ty_dnn_finalize(graph, heuristic, "the heuristic");
    for (int i = 0; i < LIST_LENGTH; i++) /* the query fills descriptors that exist */
        configurations[i] = TY_DNN_NEW(graph, ENGINECFG);
    int64_t count = 0;
    if (!graph->status)
        ty_dnn_note(graph,
                    GET(heuristic, ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR, LIST_LENGTH, &count,
                        (void *)configurations),
                    "the heuristic's results");
    for (int i = 0; i < count && i < LIST_LENGTH && !graph->status && search->count < search->wanted; i++)
        if (first_place + i >= search->first_place)
            consider(search, configurations[i], first_place + i);
    if (!ty_failure())
        graph->status = CUDNN_STATUS_SUCCESS;
}

static ty_descriptor build_operations(ty_dnn_search *search)
{
    ty_dnn_graph *graph = &search->graph;
    if (graph->operation_count == 0)
        search->problem->build(graph, search->problem->key);
    ty_descriptor operations = TY_DNN_NEW(graph, OPERATIONGRAPH);
    TY_DNN_SET(graph, operations, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, graph->operation_count,
               (const void *)graph->operations);
    if (!assumed_device)
        TY_DNN_SET(graph, operations, OPERATIONGRAPH_HANDLE, HANDLE, 1, &search->handle);
    return ty_dnn_finalize(graph, operations, search->problem->name);
}

ty_status ty_dnn_find_plans(ty_dnn_search *search)
{
    static const int modes[] = {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
    ty_descriptor operations = build_operations(search);
    for (int i = search->first_place / LIST_LENGTH;
         i < TY_COUNT(modes) && !search->count && !search->graph.status; i++)
        search_list(search, operations, modes[i], i * LIST_LENGTH);
    return ty_failure();
}

void ty_dnn_restore_plan(ty_dnn_search *search, const char *saved, size_t bytes)
{
    search->problem->build(&search->graph, search->problem->key); /* only to learn its slots */
    add_plan(search, (ty_dnn_plan){.compiled = true}, saved, bytes);
}

char *ty_dnn_save_plan(const ty_dnn_plan *plan, size_t reserved, size_t *bytes)
{
    int64_t length = 0;
    if (GET(plan->descriptor, EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, 0, &length, NULL))
        return NULL;
    char *saved = calloc(reserved + (size_t)length + 1, 1);
    if (saved &&
        GET(plan->descriptor, EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, length, &length, saved + reserved)) {
        free(saved);
        return NULL;
    }
    *bytes = reserved + (size_t)length;
    return saved;
}
