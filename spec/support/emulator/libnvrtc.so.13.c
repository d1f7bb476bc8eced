/* Builds kernels with the host's C++ compiler, into TYCHO_EMULATOR_KERNELS, named by their source. */
#include "cuda/abi/nvrtc.h"

#include <limits.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define DECLARE(result, name, parameters) result name parameters;
TY_NVRTC_CALLS(DECLARE)

struct nvrtc_program {
    const char *source;
    bool is_users;
    char library[PATH_MAX], log[4096];
};

/* $1 is the library to make, $2 a draft of its source, $3 the folder of hardware.hpp and libcuda.so.1. */
static const char build[] =
    "mv \"$2\" \"$1.cu\" && c++ -x c++ -std=c++17 -O0 -w -pipe -shared -fPIC -fvisibility-inlines-hidden "
    "-fwrapv "
    "-fno-gnu-unique -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fno-strict-aliasing "
    "-fsanitize=alignment,bounds -fno-sanitize-recover -include \"$3/hardware.hpp\" -c \"$1.cu\" -o \"$2.o\" "
    "2>\"$2\" && ld -shared \"$2.o\" \"$3/libcuda.so.1\" -o \"$2.so\" 2>\"$2\" && mv \"$2.so\" \"$1\"; "
    "rm -f \"$2.o\"";

static unsigned long long hash_of(const char *text)
{
    unsigned long long hash = 14695981039346656037ULL;
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 1099511628211ULL;
    return hash;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options)
{
    char draft[PATH_MAX + 8];
    snprintf(program->library, PATH_MAX, "%s/%016llx.so", getenv("TYCHO_EMULATOR_KERNELS"),
             hash_of(program->source));
    if (getenv("TYCHO_EMULATOR_DRY")) /* the driver takes this for real code, and skips it */
        strcpy(program->library, "\177ELF");
    if (getenv("TYCHO_EMULATOR_DRY") || access(program->library, R_OK) == 0)
        return NVRTC_SUCCESS;
    snprintf(draft, sizeof draft, "%s.XXXXXX", program->library);
    FILE *file = fdopen(mkstemp(draft), "w");
    if (!file)
        return NVRTC_ERROR_COMPILATION;
    for (int i = 0; i < count; i++)
        if (strncmp(options[i], "-D", 2) == 0 && strchr(options[i], '='))
            fprintf(file, "#define %.*s %s\n", (int)strcspn(options[i] + 2, "="), options[i] + 2,
                    strchr(options[i], '=') + 1);
    fprintf(file, "#line 1\n%s%s", program->source, program->is_users ? "\nUSERS_ENTRY(TYCHO_KERNEL)\n" : "");
    fclose(file);

    pid_t child;
    char *command[] = {"sh", "-c", (char *)build, "sh", program->library, draft, EMULATOR_FOLDER, NULL};
    if (posix_spawnp(&child, "sh", NULL, NULL, command, environ) == 0)
        waitpid(child, NULL, 0);
    if ((file = fopen(draft, "r"))) {
        program->log[fread(program->log, 1, sizeof program->log - 1, file)] = '\0';
        fclose(file);
    }
    unlink(draft);
    return access(program->library, R_OK) == 0 ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *out, const char *source, const char *name, int header_count,
                               const char *const *headers, const char *const *header_names)
{
    *out = calloc(1, sizeof **out);
    (*out)->source = source;
    return !name || header_count || headers || header_names;
}

// clang-format off
nvrtcResult nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 0; return 0; }
const char *nvrtcGetErrorString(nvrtcResult result) { return result ? "NVRTC_ERROR_COMPILATION" : "NVRTC_SUCCESS"; }
nvrtcResult nvrtcGetNumSupportedArchs(int *count) { *count = 3; return 0; }
nvrtcResult nvrtcGetSupportedArchs(int *architectures) { memcpy(architectures, (int[]){75, 80, 90}, 3 * sizeof(int)); return 0; }
nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char *name) { program->is_users = true; return !name; }
nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char *name, const char **out) { *out = "users_entry"; return !name || !program->is_users; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { free(*program); return 0; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) { *size = strlen(program->log) + 1; return 0; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) { memcpy(log, program->log, strlen(program->log) + 1); return 0; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) { *size = strlen(program->library) + 1; return 0; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *image) { memcpy(image, program->library, strlen(program->library) + 1); return 0; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t *size) { return nvrtcGetCUBINSize(program, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *image) { return nvrtcGetCUBIN(program, image); }
// clang-format on
