/* Preloaded, this fails chosen allocations among those that Tycho's own code makes. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): glibc's own allocator */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static struct {
    uintptr_t first, end;
} code[8];
static int code_count;
static atomic_long made, first_failing, last_failing;

static int note_code(struct dl_phdr_info *library, size_t size, void *context)
{
    (void)size, (void)context;
    bool is_ours = strstr(library->dlpi_name, "libtycho.so") || strstr(library->dlpi_name, "tycho/native.so");
    for (int i = 0; is_ours && i < library->dlpi_phnum && code_count < 8; i++)
        if (library->dlpi_phdr[i].p_flags & PF_X) {
            code[code_count].first = library->dlpi_addr + library->dlpi_phdr[i].p_vaddr;
            code[code_count].end = code[code_count].first + library->dlpi_phdr[i].p_memsz;
            code_count++;
        }
    return 0;
}

/* Counts afresh, and fails the allocations from `first` to `last`. Returns how many the last count reached.
 */
long fail_allocations(long first, long last)
{
    if (!code_count)
        dl_iterate_phdr(note_code, NULL);
    first_failing = first, last_failing = last;
    return atomic_exchange(&made, 0);
}

static bool fails(const void *caller)
{
    for (int i = 0; i < code_count; i++)
        if ((uintptr_t)caller >= code[i].first && (uintptr_t)caller < code[i].end) {
            long number = ++made;
            if (number < first_failing || number > last_failing)
                return false;
            errno = ENOMEM;
            return true;
        }
    return false;
}

#define FAILS fails(__builtin_return_address(0))

void *malloc(size_t size)
{
    return FAILS ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return FAILS ? NULL : __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    return FAILS ? NULL : __libc_realloc(old, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return FAILS ? NULL : __libc_memalign(alignment, size);
}

int posix_memalign(void **out, size_t alignment, size_t size)
{
    void *memory = FAILS ? NULL : __libc_memalign(alignment, size);
    if (memory)
        *out = memory;
    return memory ? 0 : ENOMEM;
}

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    return FAILS ? MAP_FAILED : (void *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
}
