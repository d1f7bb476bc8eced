#include "base/fork.h"

#include <sched.h>

#define MOST_LOCKS 256 /* many times as many as the library has */

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t *locks[MOST_LOCKS];
static int lock_count;

static void unlock_first(int count)
{
    for (int i = 0; i < count; i++)
        pthread_mutex_unlock(locks[i]);
    pthread_mutex_unlock(&list_lock);
}

static void unlock_all(void)
{
    unlock_first(lock_count);
}

/* Threads nest these locks in orders of their own, so it never waits for one while it holds another. */
static void lock_all(void)
{
    for (;; sched_yield()) {
        pthread_mutex_lock(&list_lock);
        int taken = 0;
        while (taken < lock_count && pthread_mutex_trylock(locks[taken]) == 0)
            taken++;
        if (taken == lock_count)
            return;
        unlock_first(taken);
    }
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_all, unlock_all, unlock_all);
}

void ty_hold_across_forks(pthread_mutex_t *lock)
{
    pthread_mutex_lock(&list_lock);
    int at = 0;
    while (at < lock_count && locks[at] != lock)
        at++;
    if (at == lock_count && at < MOST_LOCKS)
        locks[lock_count++] = lock;
    pthread_mutex_unlock(&list_lock);
}
