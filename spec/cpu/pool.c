/* Drives the thread pool, and prints what went wrong. */
#include "cpu/parallel.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_SHARES = 9 };

static void count_share(void *counts, int worker, int workers)
{
    ((int *)counts)[worker] += workers;
}

/* Teams of every size, with pauses long enough for the helpers to fall asleep. */
static void *run_teams(void *unused)
{
    (void)unused;
    for (int turn = 0; turn < 20000; turn++) {
        int counts[MOST_SHARES] = {0}, workers = 1 + turn % MOST_SHARES;
        ty_parallel_shares(workers, count_share, counts);
        for (int worker = 0; worker < MOST_SHARES; worker++)
            if (counts[worker] != (worker < workers ? workers : 0))
                printf("share %d of %d did not run just once\n", worker, workers);
        if (turn % 2000 == 0)
            nanosleep(&(struct timespec){.tv_nsec = 4000000}, NULL);
    }
    return NULL;
}

static void count_items(void *counts, int64_t first, int64_t end, int worker)
{
    for (int64_t i = first; i < end; i++)
        ((int *)counts)[i]++;
    if (worker == 1)
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); /* so that others take over its pieces */
}

static void share_pieces(void)
{
    for (int count = 0; count < 300; count++) {
        int counts[300] = {0};
        ty_settings.threads = 2 + count % 6;
        ty_parallel_for(count, 1e5, count_items, counts);
        for (int i = 0; i < 300; i++)
            if (counts[i] != (i < count))
                printf("item %d of %d did not run just once\n", i, count);
    }
}

static void nest(void *counts, int worker, int workers)
{
    ty_parallel_shares(workers, count_share, (int *)counts + worker * workers);
}

/* Returns only if another thread runs the other share meanwhile. */
static void meet(void *arrived, int worker, int workers)
{
    (void)worker;
    atomic_fetch_add((atomic_int *)arrived, 1);
    while (atomic_load((atomic_int *)arrived) < workers)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static void wake_a_helper(void)
{
    for (int turn = 0; turn < 20; turn++) {
        atomic_int arrived = 0;
        ty_parallel_shares(2, meet, &arrived);
        nanosleep(&(struct timespec){.tv_nsec = 200000L * turn}, NULL);
    }
}

int main(void)
{
    alarm(120);
    pthread_t other;
    pthread_create(&other, NULL, run_teams, NULL);
    run_teams(NULL);
    pthread_join(other, NULL);
    wake_a_helper();
    share_pieces();

    int counts[9] = {0}, status = 0;
    ty_parallel_shares(3, nest, counts);
    for (int i = 0; i < 9; i++)
        if (counts[i] != 3)
            printf("nested share %d did not run just once\n", i);

    if (fork() == 0) {
        alarm(120);
        wake_a_helper();
        _exit(0);
    }
    wait(&status);
    puts(status ? "the forked child failed" : "done");
    return 0;
}
