#include "io/workers.h"

#include "io/file.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct job {
    ty_payload given, result;
    bool done;
    ty_status status;
    char *message;
    struct job *next;
} job;

struct ty_workers {
    const ty_worker_kind *kind;
    ty_payload setup;
    ty_modes modes;
    pthread_mutex_t lock;
    pthread_cond_t submitted, finished, answered;
    const char *question; /* one at a time */
    ty_payload *answer;   /* where its asker wants that */
    pid_t process;
    job *oldest, *newest, *unclaimed;
    atomic_bool stopping;
    int thread_count;
    pthread_t threads[];
};

typedef struct {
    ty_workers *workers;
    ty_payload answer;
} worker;

static _Thread_local worker *this_worker;
static atomic_int running_threads;

ty_status ty_payload_set_bytes(ty_payload *payload, const void *bytes, size_t length)
{
    free(payload->bytes);
    payload->bytes = ty_calloc(length + 1, 1);
    payload->length = payload->bytes ? length : 0;
    if (!payload->bytes)
        return TY_ERR_MEMORY;
    memcpy(payload->bytes, bytes, length);
    return TY_OK;
}

ty_status ty_payload_add(ty_payload *payload, ty_tensor *x)
{
    if (!ty_grow((void *)&payload->tensors, payload->count, &payload->capacity, sizeof(ty_tensor *)))
        return TY_ERR_MEMORY;
    payload->tensors[payload->count++] = ty_retain(x);
    return TY_OK;
}

void ty_payload_clear(ty_payload *payload)
{
    for (int i = 0; i < payload->count; i++)
        ty_release(payload->tensors[i]);
    free((void *)payload->tensors);
    free(payload->bytes);
    *payload = (ty_payload){0};
}

static void free_job(job *dropped)
{
    ty_payload_clear(&dropped->given);
    ty_payload_clear(&dropped->result);
    free(dropped->message);
    free(dropped);
}

/* NULL when it is time to stop. */
static job *claim_job(ty_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (!workers->unclaimed && !workers->stopping)
        pthread_cond_wait(&workers->submitted, &workers->lock);
    job *claimed = workers->stopping ? NULL : workers->unclaimed;
    if (claimed)
        workers->unclaimed = claimed->next;
    pthread_mutex_unlock(&workers->lock);
    return claimed;
}

static void *run_worker(void *argument)
{
    ty_workers *workers = argument;
    worker self = {workers};
    this_worker = &self;
    ty_this_thread()->max_threads = workers->kind->uses_all_cores ? 0 : 1;
    ty_this_thread()->modes = workers->modes;
    void *own = NULL;
    for (job *claimed = claim_job(workers); claimed; claimed = claim_job(workers)) {
        int mark = ty_pool_mark();
        claimed->status = workers->kind->work(&workers->setup, &own, &claimed->given, &claimed->result);
        claimed->message = claimed->status ? strdup(ty_error_message()) : NULL;
        ty_pool_drain(mark);
        ty_clear_failure();

        pthread_mutex_lock(&workers->lock);
        claimed->done = true;
        pthread_cond_signal(&workers->finished);
        pthread_mutex_unlock(&workers->lock);
    }
    if (own)
        workers->kind->finish(own);
    ty_payload_clear(&self.answer);
    this_worker = NULL;
    return NULL;
}

/* Threads inherit the mask, which leaves Ctrl-C to the thread that runs the program. */
static int start_threads(ty_workers *workers, int count)
{
    sigset_t interrupt, earlier;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupt, &earlier);
    int error = 0;
    while (workers->thread_count < count && !error) {
        error = pthread_create(&workers->threads[workers->thread_count], NULL, run_worker, workers);
        workers->thread_count += !error;
        running_threads += !error;
    }
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return error;
}

ty_status ty_workers_start(const ty_worker_kind *kind, ty_payload *setup, int thread_count, ty_workers **out)
{
    static _Thread_local int after_collection;
    ty_collect_if_doubled(&running_threads, &after_collection);
    *out = NULL;
    ty_workers *workers = ty_calloc(1, sizeof *workers + (size_t)thread_count * sizeof(pthread_t));
    if (!workers) {
        ty_payload_clear(setup);
        return TY_ERR_MEMORY;
    }
    workers->kind = kind;
    workers->process = getpid();
    workers->setup = *setup;
    *setup = (ty_payload){0};
    workers->modes = (ty_modes){.origin = ty_origin()};
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->submitted, NULL);
    pthread_cond_init(&workers->finished, NULL);
    pthread_cond_init(&workers->answered, NULL);
    int error = start_threads(workers, thread_count);
    if (error) {
        ty_workers_stop(workers);
        return ty_fail(TY_ERR_MEMORY, "cannot start %d worker threads: %s", thread_count, strerror(error));
    }
    *out = workers;
    return TY_OK;
}

ty_status ty_workers_submit(ty_workers *workers, ty_payload *given)
{
    job *added = ty_calloc(1, sizeof *added);
    if (!added) {
        ty_payload_clear(given);
        return TY_ERR_MEMORY;
    }
    added->given = *given;
    *given = (ty_payload){0};
    pthread_mutex_lock(&workers->lock);
    *(workers->oldest ? &workers->newest->next : &workers->oldest) = added;
    workers->newest = added;
    if (!workers->unclaimed)
        workers->unclaimed = added;
    pthread_cond_signal(&workers->submitted);
    pthread_mutex_unlock(&workers->lock);
    return TY_OK;
}

bool ty_workers_wait(ty_workers *workers, double seconds)
{
    const long billion = 1000000000;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long nanoseconds = deadline.tv_nsec + (long)(seconds * 1e9);
    deadline.tv_sec += nanoseconds / billion;
    deadline.tv_nsec = nanoseconds % billion;

    pthread_mutex_lock(&workers->lock);
    int late = seconds <= 0;
    while (workers->oldest && !workers->oldest->done && !workers->question && !late)
        late = pthread_cond_timedwait(&workers->finished, &workers->lock, &deadline);
    bool done = workers->oldest && workers->oldest->done;
    pthread_mutex_unlock(&workers->lock);
    return done;
}

ty_status ty_workers_take(ty_workers *workers, ty_payload *result)
{
    pthread_mutex_lock(&workers->lock);
    job *taken = workers->oldest;
    workers->oldest = taken->next;
    pthread_mutex_unlock(&workers->lock);

    ty_status status = taken->status;
    if (status) {
        ty_note_failure(status, "%s", taken->message ? taken->message : "out of memory in a worker");
    } else {
        *result = taken->result;
        taken->result = (ty_payload){0};
    }
    free_job(taken);
    return status;
}

const char *ty_workers_question(ty_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    const char *question = workers->question;
    pthread_mutex_unlock(&workers->lock);
    return question;
}

void ty_workers_answer(ty_workers *workers, ty_payload *answer)
{
    pthread_mutex_lock(&workers->lock);
    *workers->answer = *answer;
    *answer = (ty_payload){0};
    workers->question = NULL;
    pthread_cond_broadcast(&workers->answered);
    pthread_mutex_unlock(&workers->lock);
}

const ty_payload *ty_worker_ask(const char *question)
{
    ty_workers *workers = this_worker->workers;
    ty_payload *answer = &this_worker->answer;
    ty_payload_clear(answer);
    pthread_mutex_lock(&workers->lock);
    while (!answer->bytes && !workers->stopping) {
        if (!workers->question) {
            workers->question = question;
            workers->answer = answer;
            pthread_cond_signal(&workers->finished);
        }
        pthread_cond_wait(&workers->answered, &workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return answer->bytes ? answer : NULL;
}

bool ty_workers_are_parents(const ty_workers *workers)
{
    return workers->process != getpid();
}

void ty_workers_stop(ty_workers *workers)
{
    if (ty_workers_are_parents(workers))
        return; /* the fork may have caught its lock and jobs in any state */
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->submitted);
    pthread_cond_broadcast(&workers->answered);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->thread_count; i++)
        pthread_join(workers->threads[i], NULL);
    running_threads -= workers->thread_count;
    while (workers->oldest) {
        job *dropped = workers->oldest;
        workers->oldest = dropped->next;
        free_job(dropped);
    }
    ty_payload_clear(&workers->setup);
    pthread_cond_destroy(&workers->answered);
    pthread_cond_destroy(&workers->finished);
    pthread_cond_destroy(&workers->submitted);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

bool ty_worker_is_stopping(void)
{
    return this_worker && this_worker->workers->stopping;
}
