/* tycho-nvrtc LIBRARY BUILTINS NAME OPTION...: compiles the source on standard input, which must be a file,
 * and writes the size of its cubin and then that. It says nothing of a failure: see nvrtc_process.h. */
#include "cuda/abi/nvrtc.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-macro-parentheses): `parameters` has its own
#define LOOK_UP(result, name, parameters) \
    __attribute__((unused)) result(*name) parameters = (result(*) parameters)dlsym(library, #name);
// NOLINTEND(bugprone-macro-parentheses)

int main(int count, const char **argument)
{
    void *library = count > 3 ? dlopen(argument[1], RTLD_LAZY) : NULL;
    const char *source =
        mmap(NULL, (size_t)lseek(STDIN_FILENO, 0, SEEK_END), PROT_READ, MAP_PRIVATE, STDIN_FILENO, 0);
    if (!library || source == MAP_FAILED)
        return EXIT_FAILURE;
    dlopen(argument[2], RTLD_LAZY);
    TY_NVRTC_CALLS(LOOK_UP)
    nvrtcProgram program;
    size_t size;
    bool is_compiled = !nvrtcCreateProgram(&program, source, argument[3], 0, NULL, NULL) &&
                       !nvrtcCompileProgram(program, count - 4, argument + 4) &&
                       !nvrtcGetCUBINSize(program, &size);
    char *cubin = is_compiled ? malloc(size) : NULL;
    bool is_written = cubin && !nvrtcGetCUBIN(program, cubin) && fwrite(&size, sizeof size, 1, stdout) &&
                      fwrite(cubin, size, 1, stdout) && !fflush(stdout);
    _exit(!is_written); /* NVRTC is slow to unload */
}
