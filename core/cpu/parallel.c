#include "cpu/parallel.h"

/* The GNU OpenMP runtime is called by name rather than through pragmas. Clang would turn those into calls of
 * its own runtime, whose threads would then spin against those of OpenBLAS and oneDNN. */
void GOMP_parallel(void (*body)(void *), void *context, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void);
int omp_get_num_threads(void);
int omp_get_max_threads(void);
void omp_set_num_threads(int threads);

/* A thread's share must be several times what it costs to start and join a team. */
#define LEAST_SHARE_NANOSECONDS 6000.0

static _Thread_local bool in_team;

/* OMP_NUM_THREADS, or else the cores that the process may run on. */
static int default_threads(void)
{
    static atomic_int known;
    int threads = atomic_load_explicit(&known, memory_order_relaxed);
    if (!threads) {
        threads = omp_get_max_threads();
        atomic_store_explicit(&known, threads, memory_order_relaxed);
    }
    return threads;
}

int ty_cpu_threads(void)
{
    if (in_team)
        return 1;
    int threads = default_threads();
    int chosen = atomic_load_explicit(&ty_settings.threads, memory_order_relaxed);
    int cap = ty_this_thread()->max_threads;
    if (chosen > 0)
        threads = chosen;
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

void ty_limit_library_threads(int threads)
{
    default_threads(); /* read it before it is overwritten */
    omp_set_num_threads(threads);
}

typedef struct {
    ty_team_body *body;
    void *context;
} team;

static void run_member(void *context)
{
    const team *work = context;
    in_team = true;
    work->body(work->context, omp_get_thread_num(), omp_get_num_threads());
    in_team = false;
}

void ty_parallel_team(int workers, ty_team_body *body, void *context)
{
    if (workers > 1 && !in_team)
        GOMP_parallel(run_member, &(team){body, context}, (unsigned)workers, 0);
    else
        body(context, 0, 1);
}

void ty_team_barrier(int workers)
{
    if (workers > 1)
        GOMP_barrier();
}

typedef struct {
    ty_range_body *body;
    void *context;
    int64_t count;
} range;

static void run_share(void *context, int worker, int workers)
{
    const range *loop = context;
    loop->body(loop->context, ty_share_start(loop->count, worker, workers),
               ty_share_start(loop->count, worker + 1, workers), worker);
}

void ty_parallel_for(int64_t count, double nanoseconds, ty_range_body *body, void *context)
{
    if (count > 0)
        ty_parallel_team(ty_workers_for(count, nanoseconds), run_share, &(range){body, context, count});
}
