#include "base/pool.h"

#include <stdlib.h>

bool ty_pool_add(void *object, void (*release)(void *))
{
    ty_thread *thread = ty_this_thread();
    if (thread->pool_count == thread->pool_capacity &&
        !ty_grow(&thread->pool, thread->pool_count, &thread->pool_capacity, sizeof *thread->pool)) {
        release(object);
        return false;
    }
    thread->pool[thread->pool_count++] = (ty_pooled){object, release};
    return true;
}

void *ty_pool_calloc(size_t count, size_t size)
{
    void *memory = ty_calloc(count, size);
    return memory && ty_pool_add(memory, free) ? memory : NULL;
}

void ty_pool_drain(int mark)
{
    ty_thread *thread = ty_this_thread();
    while (thread->pool_count > mark) {
        ty_pooled last = thread->pool[--thread->pool_count];
        last.release(last.object);
    }
}
