/* tycho-nvrtc LIBRARY BUILTINS: compiles what comes on standard input, which is a socket. A request is a
 * message for each word and an empty one, and its answer is the cubin. It ends, silently, at a failure: see
 * nvrtc_process.h. */
#include "cuda/abi/nvrtc.h"
#include "cuda/nvrtc_process.h"

#include <dlfcn.h>
#include <unistd.h>

enum { SOURCE, NAME, OPTIONS, MOST_WORDS = 128 };

// NOLINTBEGIN(bugprone-macro-parentheses): `parameters` has its own
#define LOOK_UP(result, name, parameters) \
    __attribute__((unused)) result(*name) parameters = (result(*) parameters)dlsym(library, #name);
// NOLINTEND(bugprone-macro-parentheses)

static bool answer(void *library, const char **words, int count)
{
    TY_NVRTC_CALLS(LOOK_UP)
    nvrtcProgram program;
    size_t size;
    if (count < OPTIONS || nvrtcCreateProgram(&program, words[SOURCE], words[NAME], 0, NULL, NULL))
        return false;
    bool is_compiled =
        !nvrtcCompileProgram(program, count - OPTIONS, words + OPTIONS) && !nvrtcGetCUBINSize(program, &size);
    char *cubin = is_compiled ? malloc(size) : NULL;
    bool is_sent = cubin && !nvrtcGetCUBIN(program, cubin) && ty_send_message(STDIN_FILENO, cubin, size);
    free(cubin);
    nvrtcDestroyProgram(&program);
    return is_sent;
}

static bool serve(void *library)
{
    char *words[MOST_WORDS];
    int count = 0;
    size_t size = 1;
    while (size && count < MOST_WORDS && (words[count] = ty_receive_message(STDIN_FILENO, &size)))
        count++;
    bool is_served = !size && answer(library, (const char **)words, count - 1);
    while (count > 0)
        free(words[--count]);
    return is_served;
}

int main(int count, const char **argument)
{
    void *library = count == 3 ? dlopen(argument[1], RTLD_LAZY) : NULL;
    if (!library)
        return EXIT_FAILURE;
    dlopen(argument[2], RTLD_LAZY);
    while (serve(library))
        continue;
    _exit(EXIT_SUCCESS); /* NVRTC is slow to unload */
}
