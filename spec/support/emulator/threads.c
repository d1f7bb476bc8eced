/* Runs a grid: a block's threads are fibers, which take turns between barriers. */
#include "emulator.h"

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define STACK_BYTES (((size_t)256 << 10) + 320) /* uneven, to spread the stacks over the cache's sets */
#define MAX_THREADS 1024

typedef enum { DONE, READY, AT_WARP, AT_BLOCK, ASLEEP } state;

/* For the compiler's own jumps: sanitizers and _FORTIFY_SOURCE take a longjmp to another stack for a mistake.
 */
typedef void *place[5];

typedef struct {
    const emulator_grid *grid;
    const void *arguments;
    unsigned long long number; /* of the block within the grid */
    char *stacks;
    unsigned started;
    place scheduler, fiber[MAX_THREADS];
    state state[MAX_THREADS];
    unsigned mask[32];
    unsigned long long handed[32], delivered[32];
} block;

__thread emulator_position emulator_here;
static __thread block *current;

static _Noreturn void die(const char *what, unsigned line)
{
    fprintf(stderr, "emulated kernel %s, block %u, thread %u: %s", current->grid->name, emulator_here.block.x,
            emulator_here.thread.x, what);
    fprintf(stderr, line ? " at line %u\n" : "\n", line);
    abort();
}

/* Kernels are built with these two of the compiler's checks. Its reports start with a file and a line. */
typedef struct {
    const char *file;
    unsigned line;
} report;

_Noreturn void on_misalignment(const report *where) __asm__("__ubsan_handle_type_mismatch_v1_abort");
_Noreturn void on_misalignment(const report *where)
{
    fprintf(stderr, "in %s\n", where->file);
    die("misaligned address", where->line);
}

_Noreturn void on_overrun(const report *where) __asm__("__ubsan_handle_out_of_bounds_abort");
_Noreturn void on_overrun(const report *where)
{
    fprintf(stderr, "in %s\n", where->file);
    die("array index out of bounds", where->line);
}

/* Out of line, since a function may not both mark a place and jump. */
static _Noreturn __attribute__((noinline)) void jump(place to)
{
    __builtin_longjmp(to, 1);
}

static void pause_as(block *b, state why)
{
    b->state[emulator_here.thread.x] = why;
    if (!__builtin_setjmp(b->fiber[emulator_here.thread.x]))
        jump(b->scheduler);
}

void emulator_sync_block(void)
{
    pause_as(current, AT_BLOCK);
}

void emulator_sleep(void)
{
    pause_as(current, ASLEEP);
}

const unsigned long long *emulator_exchange(unsigned mask, unsigned long long value)
{
    current->handed[emulator_here.thread.x % 32] = value;
    current->mask[emulator_here.thread.x % 32] = mask;
    pause_as(current, AT_WARP);
    return current->delivered;
}

/* Out of line, since a fiber may run its next kernel on another of the host's threads. */
static __attribute__((noinline)) void run_thread(block *b)
{
    b->grid->entry(b->arguments);
    pause_as(b, DONE);
}

static void fiber_main(void)
{
    block *b = current;
    for (;;)
        run_thread(b);
}

static __attribute__((noinline)) void start_fiber(block *b)
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = b->stacks + b->started++ * STACK_BYTES, .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

static __attribute__((noinline)) void resume(block *b, unsigned thread)
{
    emulator_here.thread.x = thread;
    if (__builtin_setjmp(b->scheduler))
        return;
    if (thread < b->started)
        jump(b->fiber[thread]);
    start_fiber(b);
}

/* Runs a warp until none of its lanes can go on alone. */
static void run_warp(block *b, unsigned first)
{
    unsigned lanes = b->grid->threads - first < 32 ? b->grid->threads - first : 32;
    for (;;) {
        unsigned waiting = 0, awaited = 0, blocked = 0, asleep = 0;
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (b->state[first + lane] == READY)
                resume(b, first + lane);
            state now = b->state[first + lane];
            waiting |= (unsigned)(now == AT_WARP) << lane;
            blocked |= (unsigned)(now == AT_BLOCK) << lane;
            asleep |= (unsigned)(now == ASLEEP) << lane;
            awaited |= now == AT_WARP ? b->mask[lane] : 0;
        }
        if (!waiting || awaited & asleep)
            return;
        if (awaited & blocked)
            die("some lanes of a warp are at a shuffle and others at __syncthreads", 0);
        for (unsigned lane = 0; lane < 32; lane++) {
            b->delivered[lane] = waiting >> lane & 1 ? b->handed[lane] : ~0ULL;
            if (waiting >> lane & 1)
                b->state[first + lane] = READY;
        }
    }
}

static bool wake(block *b, state from)
{
    bool any = false;
    for (unsigned thread = 0; thread < b->grid->threads; thread++)
        if (b->state[thread] == from) {
            b->state[thread] = READY;
            any = true;
        }
    return any;
}

static void *run_block(void *which)
{
    block *b = current = which;
    const emulator_grid *grid = b->grid;
    emulator_triple blocks = grid->blocks;
    char *shared = grid->shared_bytes ? memset(malloc(grid->shared_bytes), 0xff, grid->shared_bytes) : NULL;
    emulator_here = (emulator_position){
        .block = {b->number % blocks.x, b->number / blocks.x % blocks.y, b->number / blocks.x / blocks.y},
        .threads = {grid->threads, 1, 1},
        .blocks = blocks,
        .shared = shared};
    wake(b, DONE);
    do
        for (unsigned first = 0; first < grid->threads; first += 32)
            run_warp(b, first);
    while (wake(b, ASLEEP) ? sched_yield() == 0 : wake(b, AT_BLOCK));
    free(shared);
    return NULL;
}

static block *new_block(void)
{
    block *b = calloc(1, sizeof *b);
    b->stacks = mmap(NULL, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(b->stacks, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
    return b;
}

static void run_together(const emulator_grid *grid, const void *arguments, unsigned long long count)
{
    struct {
        pthread_t thread;
        block *b;
    } *all = calloc(count, sizeof *all);
    for (unsigned long long i = 0; i < count; i++) {
        block *b = all[i].b = new_block();
        b->grid = grid;
        b->arguments = arguments;
        b->number = i;
        pthread_create(&all[i].thread, NULL, run_block, b);
    }
    for (unsigned long long i = 0; i < count; i++) {
        pthread_join(all[i].thread, NULL);
        munmap(all[i].b->stacks, MAX_THREADS * STACK_BYTES);
        free(all[i].b);
    }
    free(all);
}

void emulator_run_grid(const emulator_grid *grid, const void *arguments)
{
    static block *b;
    unsigned long long count = (unsigned long long)grid->blocks.x * grid->blocks.y * grid->blocks.z;
    if (grid->cooperative) {
        run_together(grid, arguments, count);
        return;
    }
    b = b ? b : new_block();
    b->grid = grid;
    b->arguments = arguments;
    /* Last block first: nothing may depend on their order. */
    for (b->number = count; b->number-- > 0;)
        run_block(b);
}
