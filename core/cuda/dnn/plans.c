/* Chooses a plan for each problem, remembers it in memory and on disk, and runs it. */
#include "base/hash.h"
#include "base/log.h"
#include "cuda/cache.h"
#include "cuda/dnn/search.h"
#include "cuda/tune.h"

#include <stdlib.h>
#include <string.h>

enum { RECORD_FORMAT = 1 };

typedef struct {
    pthread_mutex_t lock; /* cuDNN does not promise that a plan can run on two threads at once */
    bool searched, supported, timed;
    uint32_t slots;
    ty_dnn_plan plan; /* one that is replaced stays alive, since captured work may use its kernels */
} choice;

/* On disk. The text of a compiled plan follows; others are quick to find again by their place. */
typedef struct {
    int32_t place, timed;
} record;

typedef struct {
    int32_t device_slot; /* in memory only */
    int32_t format, version, exact_float32, deterministic;
    char name[44];
    char bytes[TY_DNN_MAX_KEY];
} full_key;

/* One call's view of a problem. */
typedef struct {
    ty_device *device;
    const ty_dnn_problem *problem;
    choice *choice;
    full_key key;
    size_t key_bytes;
    cudnnHandle_t handle;
} request;

/* ---- Running ---- */

static ty_status execute(const ty_dnn_plan *plan, uint32_t slots, void *const *addresses, void *workspace,
                         ty_execution *execution)
{
    void *handle, *bound[TY_DNN_MAX_SLOTS];
    TY_TRY(ty_dnn_handle(execution->device, execution->stream, &handle));
    if (execution->warm_up)
        return TY_OK;
    int64_t ids[TY_DNN_MAX_SLOTS], count = 0;
    for (int slot = 0; slots >> slot; slot++) {
        if (slots >> slot & 1) {
            ids[count] = slot + 1;
            bound[count++] = addresses[slot];
        }
    }
    ty_descriptor pack;
    TY_TRY(ty_dnn_check(ty_cudnn.cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack),
                        "binding addresses"));
    ty_dnn_graph steps = {0};
    TY_DNN_SET(&steps, pack, VARIANT_PACK_UNIQUE_IDS, INT64, count, ids);
    TY_DNN_SET(&steps, pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, count, (const void *)bound);
    TY_DNN_SET(&steps, pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, (const void *)&workspace);
    ty_dnn_finalize(&steps, pack, "binding addresses");
    ty_status status = ty_dnn_check(
        steps.status ? steps.status : ty_cudnn.cudnnBackendExecute(handle, plan->descriptor, pack),
        "running a plan");
    ty_cudnn.cudnnBackendDestroyDescriptor(pack);
    return status;
}

static ty_status get_workspace(int64_t bytes, ty_execution *execution, void **workspace)
{
    *workspace = NULL;
    return bytes ? ty_scratch(execution, (size_t)bytes, workspace) : TY_OK;
}

static ty_status run_candidate(const ty_task *task, ty_execution *execution, int candidate, void *context)
{
    const ty_dnn_search *search = context;
    void *addresses[TY_DNN_MAX_SLOTS] = {0}, *workspace;
    for (int i = 0; i < task->input_count + task->output_count; i++)
        addresses[i] = ty_operand_data(&task->operand[i]);
    TY_TRY(get_workspace(search->found[candidate].workspace_bytes, execution, &workspace));
    return execute(&search->found[candidate], search->graph.slots, addresses, workspace, execution);
}

/* ---- Choosing. The choice's lock is held. ---- */

static ty_cache_key disk_key(const request *r)
{
    return (ty_cache_key){r->device, "cudnn", &r->key.format, r->key_bytes - offsetof(full_key, format)};
}

static ty_dnn_search start_search(const request *r, int wanted)
{
    return (ty_dnn_search){
        .handle = r->handle, .problem = r->problem, .wanted = wanted, .workspace_limit = INT64_MAX};
}

/* Ends the search, and makes plan `index` the choice if it found that many. */
static bool adopt(choice *c, ty_dnn_search *search, int index)
{
    bool found = index < search->count && !ty_failure();
    if (found) {
        c->plan = search->found[index];
        c->slots = search->graph.slots;
        ty_dnn_disown(&search->graph, c->plan.descriptor);
        ty_dnn_disown(&search->graph, c->plan.configuration);
    }
    ty_dnn_free_graph(&search->graph);
    return found;
}

static void save_choice(const request *r)
{
    const choice *c = r->choice;
    record head = {c->plan.place, c->timed};
    ty_cache_key key = disk_key(r);
    size_t bytes = 0;
    char *whole = c->plan.compiled ? ty_dnn_save_plan(&c->plan, sizeof head, &bytes) : NULL;
    if (whole)
        ty_cache_write(&key, memcpy(whole, &head, sizeof head), bytes);
    else if (c->timed)
        ty_cache_write(&key, &head, sizeof head);
    free(whole);
}

static bool load_choice(const request *r)
{
    ty_cache_key key = disk_key(r);
    size_t bytes = 0;
    char *saved = ty_cache_read(&key, &bytes);
    record head = {-1};
    if (saved && bytes >= sizeof head)
        memcpy(&head, saved, sizeof head);
    ty_dnn_search search = start_search(r, 1);
    search.first_place = head.place;
    if (bytes > sizeof head)
        ty_dnn_restore_plan(&search, saved + sizeof head, bytes - sizeof head);
    else if (head.place >= 0)
        ty_dnn_find_plans(&search);
    free(saved);
    bool loaded = adopt(r->choice, &search, 0);
    r->choice->timed = loaded && head.timed;
    return loaded;
}

static ty_status choose_first(const request *r)
{
    choice *c = r->choice;
    bool real = !ty_dnn_assumes_device();
    c->supported = real && load_choice(r);
    if (!c->supported && !ty_failure()) {
        ty_dnn_search search = start_search(r, 1);
        ty_dnn_find_plans(&search);
        c->supported = adopt(c, &search, 0);
        if (c->supported && real)
            save_choice(r);
    }
    c->searched = !ty_failure();
    return ty_failure();
}

static ty_status choose_fastest(const request *r, const ty_execution *execution)
{
    choice *c = r->choice;
    ty_dnn_search search = start_search(r, TY_MIN(r->problem->tries, TY_DNN_MAX_TRIES));
    ty_dnn_find_plans(&search);
    int best = ty_cuda_fastest(r->problem->task, execution, search.count, run_candidate, &search);
    ty_log(TY_LOG_DEBUG, "%s: plan %d of %d is the fastest", r->problem->name, best + 1, search.count);
    c->timed = true;
    if (adopt(c, &search, TY_MAX(best, 0)) && best >= 0) /* else a later run may have room to time them */
        save_choice(r);
    return ty_failure();
}

/* False, with the failure to allocate still pending, if no plan needs much less. */
static bool choose_lighter(const request *r)
{
    ty_dnn_search search = start_search(r, 1);
    search.workspace_limit = r->choice->plan.workspace_bytes / 4;
    ty_phrase needed = ty_format_bytes((size_t)r->choice->plan.workspace_bytes);
    char reason[sizeof ty_this_thread()->message];
    memcpy(reason, ty_this_thread()->message, sizeof reason);
    ty_clear_failure();
    ty_dnn_find_plans(&search);
    if (adopt(r->choice, &search, 0)) {
        r->choice->timed = true;
        ty_log(TY_LOG_INFO, "%s: no room for %s of workspace; taking a plan that needs less",
               r->problem->name, needed.text);
        return true;
    }
    if (!ty_failure()) {
        ty_this_thread()->status = TY_ERR_MEMORY;
        memcpy(ty_this_thread()->message, reason, sizeof reason);
    }
    return false;
}

/* ---- Requests ---- */

static choice *find_choice(const full_key *key, size_t bytes)
{
    static ty_table choices = TY_TABLE_INIT;
    choice *known = ty_table_get(&choices, key, bytes);
    if (known)
        return known;
    choice *made = ty_calloc(1, sizeof *made);
    if (!made)
        return NULL;
    pthread_mutex_init(&made->lock, NULL);
    known = ty_table_put(&choices, key, bytes, made);
    if (known != made)
        free(made);
    return known;
}

/* Fills in the request and decides whether the problem is supported. */
static ty_status open_request(request *r, ty_device *device, const ty_dnn_problem *problem)
{
    TY_TRY(ty_failure());
    if (problem->key_bytes > TY_DNN_MAX_KEY)
        return ty_fail(TY_ERR_ARGUMENT, "the key of %s is too long", problem->name);
    void *handle = NULL;
    TY_TRY(ty_dnn_assumes_device() ? TY_OK : ty_dnn_handle(device, NULL, &handle));
    r->device = device, r->problem = problem, r->handle = handle;
    r->key.device_slot = handle ? device->slot : 0;
    r->key.format = RECORD_FORMAT;
    r->key.version = (int32_t)ty_cudnn.cudnnGetVersion();
    r->key.exact_float32 = problem->exact_float32;
    r->key.deterministic = problem->deterministic;
    memset(r->key.name, 0, sizeof r->key.name);
    memcpy(r->key.name, problem->name, strnlen(problem->name, sizeof r->key.name));
    memcpy(r->key.bytes, problem->key, problem->key_bytes);
    r->key_bytes = offsetof(full_key, bytes) + problem->key_bytes;
    r->choice = find_choice(&r->key, r->key_bytes);
    if (!r->choice)
        return TY_ERR_MEMORY;
    pthread_mutex_lock(&r->choice->lock);
    ty_status status = r->choice->searched ? TY_OK : choose_first(r);
    pthread_mutex_unlock(&r->choice->lock);
    return status;
}

bool ty_dnn_supports(ty_device *device, const ty_dnn_problem *problem)
{
    request r;
    return open_request(&r, device, problem) == TY_OK && r.choice->supported;
}

ty_status ty_dnn_run(const ty_dnn_problem *problem, void *const *addresses, ty_execution *execution)
{
    request r;
    TY_TRY(open_request(&r, execution->device, problem));
    choice *c = r.choice;
    if (!c->supported || ty_dnn_assumes_device())
        return ty_fail(TY_ERR_UNSUPPORTED, "cuDNN has no plan for this %s; TYCHO_LOG=debug may say why",
                       problem->name);

    pthread_mutex_lock(&c->lock);
    if (problem->tries > 1 && problem->task && !problem->deterministic && !c->timed)
        choose_fastest(&r, execution);
    ty_dnn_plan plan = c->plan;
    pthread_mutex_unlock(&c->lock);
    TY_TRY(ty_failure());

    void *workspace; /* asked for without the lock, since that may run the collector */
    while (get_workspace(plan.workspace_bytes, execution, &workspace) == TY_ERR_MEMORY) {
        pthread_mutex_lock(&c->lock);
        bool lighter = choose_lighter(&r);
        plan = c->plan;
        pthread_mutex_unlock(&c->lock);
        if (!lighter)
            break;
    }
    TY_TRY(ty_failure());
    pthread_mutex_lock(&c->lock);
    ty_status status = execute(&plan, c->slots, addresses, workspace, execution);
    pthread_mutex_unlock(&c->lock);
    return status;
}
