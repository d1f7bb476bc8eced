#include "cpu/parallel.h"

#include "base/log.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

/* A share must be several times what it costs to hand it over, and to move its data between caches. */
#define LEAST_SHARE_NANOSECONDS 4000.0
#define LEAST_PIECE_NANOSECONDS 10000.0
/* A waiting thread spins, then offers its core to others, and at last sleeps. */
#define SPIN_SECONDS 50e-6
#define AWAKE_SECONDS 2e-3
#define STACK_BYTES (8 << 20) /* kernels keep their buffers there */

/* ---- How many threads ---- */

static _Thread_local bool in_share;

/* The cores' worth of time that a container allows, or 0 for no limit. */
static long container_quota(void)
{
    char line[64] = "", *rest = NULL;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    long quota = fgets(line, sizeof line, file) ? strtol(line, &rest, 10) : 0;
    long period = quota > 0 ? strtol(rest, NULL, 10) : 0;
    (void)fclose(file);
    return period > 0 ? ty_divide_up(quota, period) : 0;
}

static long choose_threads(void)
{
    const char *wanted = getenv("OMP_NUM_THREADS");
    long count = wanted ? strtol(wanted, NULL, 10) : 0;
    if (count > 0)
        return count;
    cpu_set_t cores;
    count = sched_getaffinity(0, sizeof cores, &cores) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
    long quota = container_quota();
    return TY_MAX(1, quota > 0 ? TY_MIN(count, quota) : count);
}

static int default_threads(void)
{
    static atomic_int known;
    int threads = atomic_load_explicit(&known, memory_order_relaxed);
    if (!threads) {
        long count = choose_threads();
        threads = (int)TY_MIN(count, TY_MAX_THREADS);
        atomic_store_explicit(&known, threads, memory_order_relaxed);
    }
    return threads;
}

int ty_cpu_threads(void)
{
    if (in_share)
        return 1;
    int chosen = atomic_load_explicit(&ty_settings.threads, memory_order_relaxed);
    int threads = chosen > 0 ? TY_MIN(chosen, TY_MAX_THREADS) : default_threads();
    int cap = ty_this_thread()->max_threads;
    return cap > 0 ? TY_MIN(threads, cap) : threads;
}

int ty_workers_for_time(double nanoseconds)
{
    double shares = nanoseconds / LEAST_SHARE_NANOSECONDS;
    int threads = shares < 2 ? 1 : ty_cpu_threads();
    return shares >= 2 && shares < threads ? (int)shares : threads;
}

int ty_workers_for(int64_t count, double nanoseconds)
{
    int workers = ty_workers_for_time((double)count * nanoseconds);
    return (int)TY_MAX(1, TY_MIN(count, workers));
}

/* ---- The pool ---- */

enum { IDLE, OFFERED, TAKEN };

/* Where one thread finds its share. */
typedef struct {
    _Alignas(128) atomic_int state;
    atomic_bool asleep;
    int workers;
    ty_share_body *body;
    void *context;
} desk;

static struct {
    desk desks[TY_MAX_THREADS]; /* the first stands for the caller */
    atomic_bool in_use;
    int helpers;
    double awake_seconds;
    pthread_mutex_t lock;
    pthread_cond_t work_offered;
} pool;

static bool try_share(int worker)
{
    desk *at = &pool.desks[worker];
    int expected = OFFERED;
    if (atomic_load_explicit(&at->state, memory_order_relaxed) != OFFERED ||
        !atomic_compare_exchange_strong(&at->state, &expected, TAKEN))
        return false;
    at->body(at->context, worker, at->workers);
    atomic_store_explicit(&at->state, IDLE, memory_order_release);
    return true;
}

/* Gives up, and returns false, when it is time to sleep. */
static bool await(const desk *at, int state)
{
    for (double start = 0;;) {
        for (int turn = 0; turn < 64; turn++) {
            if (atomic_load_explicit(&at->state, memory_order_acquire) == state)
                return true;
#ifdef __x86_64__
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb"); /* `yield` does not pause a core that has one thread */
#endif
        }
        double now = ty_now();
        start = start > 0 ? start : now;
        if (now - start > pool.awake_seconds)
            return false;
        if (now - start > SPIN_SECONDS)
            sched_yield();
    }
}

static void sleep_until_offered(desk *at)
{
    pthread_mutex_lock(&pool.lock);
    atomic_store(&at->asleep, true);
    if (atomic_load(&at->state) != OFFERED)
        pthread_cond_wait(&pool.work_offered, &pool.lock);
    atomic_store(&at->asleep, false);
    pthread_mutex_unlock(&pool.lock);
}

static void *help(void *own_desk)
{
    desk *at = own_desk;
    in_share = true;
    pthread_setname_np(pthread_self(), "tycho-cpu");
    for (;;) {
        if (await(at, OFFERED))
            try_share((int)(at - pool.desks));
        else
            sleep_until_offered(at);
    }
    return NULL;
}

/* A forked child has none of its parent's threads. */
static void reset_pool(void)
{
    for (int worker = 1; worker <= pool.helpers; worker++)
        pool.desks[worker] = (desk){IDLE};
    pool.helpers = 0;
    atomic_store(&pool.in_use, false);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.work_offered, NULL);
}

static void set_up_pool(void)
{
    const char *policy = getenv("OMP_WAIT_POLICY");
    pool.awake_seconds = policy && !strcasecmp(policy, "passive") ? SPIN_SECONDS : AWAKE_SECONDS;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.work_offered, NULL);
    pthread_atfork(NULL, NULL, reset_pool);
}

/* If the system refuses a thread, the caller runs its shares. */
static void add_helpers(int wanted)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_pool);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    while (pool.helpers < wanted &&
           !pthread_create(&thread, &attributes, help, &pool.desks[pool.helpers + 1]))
        pool.helpers++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

static void offer_shares(int workers, ty_share_body *body, void *context)
{
    for (desk *at = pool.desks + 1; at < pool.desks + workers; at++) {
        at->workers = workers;
        at->body = body;
        at->context = context;
        atomic_store_explicit(&at->state, OFFERED, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst); /* a helper either sees its offer or is seen asleep */
    bool any_asleep = false;
    for (desk *at = pool.desks + 1; at < pool.desks + workers; at++)
        if (atomic_load_explicit(&at->asleep, memory_order_relaxed))
            any_asleep |= atomic_exchange(&at->asleep, false);
    if (any_asleep) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.work_offered);
        pthread_mutex_unlock(&pool.lock);
    }
    if (pool.helpers < workers - 1)
        add_helpers(workers - 1);
}

void ty_parallel_shares(int workers, ty_share_body *body, void *context)
{
    if (workers == 1 || in_share) {
        for (int worker = 0; worker < workers; worker++)
            body(context, worker, workers);
        return;
    }
    in_share = true;
    if (atomic_exchange_explicit(&pool.in_use, true, memory_order_acquire)) {
        ty_parallel_shares(workers, body, context);
    } else {
        offer_shares(workers, body, context);
        body(context, 0, workers);
        for (int worker = workers - 1; worker > 0; worker--)
            try_share(worker);
        for (int worker = 1; worker < workers; worker++)
            while (!await(&pool.desks[worker], IDLE))
                nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
        atomic_store_explicit(&pool.in_use, false, memory_order_release);
    }
    in_share = false;
}

/* ---- Pieces ---- */

#define MOST_PIECES (1 << 30)
#define HELPED_NEIGHBOURS 2

void ty_fill_queue(ty_work_queue *queue, int workers, int64_t count, int64_t grain)
{
    queue->workers = workers;
    queue->count = count;
    queue->grain = TY_MAX(grain, count / MOST_PIECES + 1);
    int64_t pieces = ty_divide_up(count, queue->grain);
    for (int worker = 0; worker < workers; worker++)
        atomic_init(&queue->runs[worker].bounds, (uint64_t)ty_share_start(pieces, worker, workers) << 32 |
                                                     (uint64_t)ty_share_start(pieces, worker + 1, workers));
}

bool ty_claim(ty_work_queue *queue, int worker, int64_t *first, int64_t *end)
{
    for (int away = 0; away <= HELPED_NEIGHBOURS && away < queue->workers; away++) {
        _Atomic uint64_t *run = &queue->runs[(worker + away) % queue->workers].bounds;
        uint64_t bounds = atomic_load_explicit(run, memory_order_relaxed);
        while (bounds >> 32 < (uint32_t)bounds)
            if (atomic_compare_exchange_weak(run, &bounds,
                                             away ? bounds - 1 : bounds + (UINT64_C(1) << 32))) {
                *first = (int64_t)(away ? (uint32_t)bounds - 1 : bounds >> 32) * queue->grain;
                *end = TY_MIN(*first + queue->grain, queue->count);
                return true;
            }
    }
    return false;
}

int64_t ty_grain_for(int64_t count, int workers, double nanoseconds)
{
    int64_t share = ty_divide_up(count, workers);
    double pieces = (double)share * nanoseconds / LEAST_PIECE_NANOSECONDS;
    return workers == 1 || pieces < 2 ? share : TY_MAX(1, share / (int64_t)TY_MIN(pieces, 16));
}

typedef struct {
    ty_range_body *body;
    void *context;
    int64_t count;
    ty_work_queue *queue; /* NULL if there is one piece for each worker */
} range;

static void run_pieces(void *context, int worker, int workers)
{
    const range *loop = context;
    if (!loop->queue)
        loop->body(loop->context, ty_share_start(loop->count, worker, workers),
                   ty_share_start(loop->count, worker + 1, workers), worker);
    for (int64_t first = 0, end = 0; loop->queue && ty_claim(loop->queue, worker, &first, &end);)
        loop->body(loop->context, first, end, worker);
}

void ty_parallel_pieces(int64_t count, int workers, int64_t grain, ty_range_body *body, void *context)
{
    ty_work_queue queue;
    bool has_spare = grain < ty_divide_up(count, workers);
    if (has_spare)
        ty_fill_queue(&queue, workers, count, grain);
    if (count > 0)
        ty_parallel_shares(workers, run_pieces, &(range){body, context, count, has_spare ? &queue : NULL});
}

void ty_parallel_for(int64_t count, double nanoseconds, ty_range_body *body, void *context)
{
    int workers = ty_workers_for(count, nanoseconds);
    ty_parallel_pieces(count, workers, ty_grain_for(count, workers, nanoseconds), body, context);
}
