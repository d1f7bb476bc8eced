/* All but small blocks lie in huge pages, from which a core streams a third faster. They are mapped directly,
 * since malloc may keep what is freed. */
#include "cpu/memory.h"

#include "base/fork.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define SMALL_BLOCK ((size_t)32 << 10)
#define HUGE_PAGE ((size_t)2 << 20)
#define SLAB_BYTES (16 * HUGE_PAGE)

/* Blocks that are less than a huge page are cut from a slab one after another. This is its first page. */
typedef struct {
    size_t used, blocks;
} slab;

TY_STATIC_LOCK(slabs_lock);
static slab *open_slab;

static size_t in_whole_pages(size_t bytes)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (bytes + page - 1) / page * page;
}

static void *map_aligned(size_t length, size_t alignment)
{
    char *mapped = mmap(NULL, length + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    size_t lead = -(uintptr_t)mapped % alignment;
    if (lead)
        munmap(mapped, lead);
    munmap(mapped + lead + length, alignment - lead);
    madvise(mapped + lead, length, MADV_HUGEPAGE);
    return mapped + lead;
}

static void close_slab(void)
{
    if (open_slab)
        madvise((char *)open_slab + open_slab->used, SLAB_BYTES - open_slab->used, MADV_DONTNEED);
    open_slab = NULL;
}

static void *cut_from_slab(size_t length)
{
    pthread_mutex_lock(&slabs_lock);
    if (!open_slab || open_slab->used + length > SLAB_BYTES) {
        open_slab = map_aligned(SLAB_BYTES, SLAB_BYTES);
        if (open_slab)
            open_slab->used = in_whole_pages(sizeof(slab));
    }
    char *data = open_slab ? (char *)open_slab + open_slab->used : NULL;
    if (data) {
        open_slab->used += length;
        open_slab->blocks++;
    }
    pthread_mutex_unlock(&slabs_lock);
    return data;
}

/* The block's pages go back at once, and its addresses with the slab's last block. */
static void return_to_slab(char *data, size_t length)
{
    slab *own = (slab *)(data - (uintptr_t)data % SLAB_BYTES);
    pthread_mutex_lock(&slabs_lock);
    if (own == open_slab)
        close_slab();
    if (--own->blocks == 0) {
        munmap(own, SLAB_BYTES);
    } else {
        madvise(own, SLAB_BYTES, MADV_NOHUGEPAGE); /* or the system would fill the hole again */
        madvise(data, length, MADV_DONTNEED);
    }
    pthread_mutex_unlock(&slabs_lock);
}

void *ty_cpu_allocate(ty_device *device, size_t bytes)
{
    (void)device;
    void *data = NULL;
    if (bytes < SMALL_BLOCK)
        return posix_memalign(&data, 64, TY_MAX(bytes, 1)) ? NULL : data;
    if (bytes < HUGE_PAGE)
        return cut_from_slab(in_whole_pages(bytes));
    return bytes > SIZE_MAX / 2 ? NULL : map_aligned(in_whole_pages(bytes), HUGE_PAGE);
}

void ty_cpu_release(ty_device *device, void *data, size_t bytes)
{
    (void)device;
    if (bytes < SMALL_BLOCK)
        free(data);
    else if (bytes < HUGE_PAGE)
        return_to_slab(data, in_whole_pages(bytes));
    else
        munmap(data, bytes);
}
