#include "cuda/compiler.h"

#include "base/hash.h"
#include "base/log.h"
#include "cuda/abi/nvrtc.h"
#include "cuda/cache.h"
#include "cuda/nvrtc_process.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The library ---- */

static struct {
    TY_NVRTC_CALLS(TY_CUDA_POINTER)
} nvrtc;

static ty_cuda_version nvrtc_version(void)
{
    ty_cuda_version version = {0};
    nvrtc.nvrtcVersion(&version.major, &version.minor);
    return version;
}

static char builtins[PATH_MAX];

/* NVRTC asks for its built-ins by bare name, and does not look beside itself. */
static void open_builtins(const ty_cuda_library *library)
{
    const char *slash = library->path ? strrchr(library->path, '/') : NULL;
    if (!slash)
        return;
    snprintf(builtins, sizeof builtins, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - library->path),
             library->path, library->version.major, library->version.minor);
    dlopen(builtins, RTLD_LAZY | RTLD_LOCAL);
}

ty_cuda_library ty_nvrtc_library = {
    .title = "NVRTC",
    .files = {{"libnvrtc.so.13", 13}, {"libnvrtc.so.12", 12}},
    .remedy =
        "install the CUDA toolkit, or pip install nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12)",
    .symbols = TY_NVRTC_CALLS(TY_CUDA_SYMBOL),
    .table = &nvrtc,
    .read_version = nvrtc_version,
    .oldest = {12, 1, 0},
    .prepare = open_builtins,
};

#define NVRTC(call, ...) nvrtc_status(nvrtc.call(__VA_ARGS__), #call)

static ty_status nvrtc_status(nvrtcResult result, const char *call)
{
    if (result == NVRTC_SUCCESS)
        return TY_OK;
    return ty_fail(TY_ERR_LIBRARY, "%s failed: %s", call, nvrtc.nvrtcGetErrorString(result));
}

/* ---- Source ---- */

extern const char *const ty_cuda_files[]; /* name, text, name, text, ..., NULL */

static int find_file(const char *name, int length)
{
    int file = 0;
    while (ty_cuda_files[file] &&
           (strncmp(ty_cuda_files[file], name, (size_t)length) != 0 || ty_cuda_files[file][length]))
        file += 2;
    return file;
}

const char *ty_cuda_file(const char *name)
{
    int file = find_file(name, (int)strlen(name));
    return ty_cuda_files[file] ? ty_cuda_files[file + 1] : NULL;
}

/* `seen` has a flag for each entry of ty_cuda_files: a file is written out once. */
static void append_expanded(ty_text *out, const char *text, bool *seen)
{
    static const char directive[] = "#include \"";
    for (const char *at; (at = strstr(text, directive));) {
        const char *name = at + strlen(directive);
        int length = (int)strcspn(name, "\"\n"), file = find_file(name, length);
        ty_append(out, "%.*s", (int)(at - text), text);
        if (!ty_cuda_files[file]) {
            ty_append(out, "#error there is no kernel file %.*s", length, name);
        } else if (!seen[file]) {
            seen[file] = true;
            append_expanded(out, ty_cuda_files[file + 1], seen);
        }
        text = name + strcspn(name, "\n");
    }
    ty_append(out, "%s", text);
}

char *ty_cuda_whole_source(const char *text, const char *function, const char *entry, int threads)
{
    size_t files = 1;
    while (ty_cuda_files[files - 1])
        files++;
    bool *seen = ty_calloc(files, sizeof *seen);
    if (!seen)
        return NULL;
    ty_text out = {0};
    ty_append(&out, "#define THREADS %d\n", threads);
    append_expanded(&out, "#include \"prelude.cuh\"\n", seen);
    append_expanded(&out, text, seen);
    ty_append(&out, "\nENTRY(%s, %s)\n", entry, function);
    free(seen);
    if (!ty_failure())
        return out.data;
    free(out.data);
    return NULL;
}

/* ---- Compiling ---- */

#define MOST_INSIDE 3 /* more would wait longer for NVRTC's parser than a process takes to start */

static bool wants_line_info(void)
{
    const char *setting = getenv("TYCHO_CUDA_LINEINFO");
    return setting && *setting && strcmp(setting, "0") != 0;
}

/* The newest architecture that NVRTC knows and the GPU can run, or 0. */
static int nearest_architecture(int wanted)
{
    int known[128], count = 0, best = 0;
    if (nvrtc.nvrtcGetNumSupportedArchs(&count) || count > TY_COUNT(known) ||
        nvrtc.nvrtcGetSupportedArchs(known))
        return wanted;
    for (int i = 0; i < count; i++)
        if (known[i] <= wanted)
            best = TY_MAX(best, known[i]);
    return best;
}

static ty_status explain_refusal(nvrtcProgram program, nvrtcResult result, const char *entry)
{
    size_t size = 0;
    nvrtc.nvrtcGetProgramLogSize(program, &size);
    char *log = calloc(size + 1, 1);
    if (log)
        nvrtc.nvrtcGetProgramLog(program, log);
    ty_note_failure(TY_ERR_LIBRARY, "NVRTC cannot compile the kernel %s (%s): %s", entry,
                    nvrtc.nvrtcGetErrorString(result), log ? log : "");
    free(log);
    return TY_ERR_LIBRARY;
}

typedef struct {
    char *data;
    size_t size;
    char *symbol; /* of a user's entry */
} image;

/* Where the toolkit, conda and pip put headers such as cuda_fp16.h, from NVRTC's own folder. */
static int add_header_folders(const char **options)
{
    static const char *const folders[] = {"../include", "../targets/x86_64-linux/include",
                                          "../targets/sbsa-linux/include", "../targets/aarch64-linux/include",
                                          "../../cuda_runtime/include"};
    const char *path = ty_nvrtc_library.path, *slash = path ? strrchr(path, '/') : NULL;
    int count = 0;
    for (char *option; slash && count < TY_COUNT(folders) && (option = ty_pool_calloc(PATH_MAX, 1));
         count++) {
        snprintf(option, PATH_MAX, "-I%.*s/%s", (int)(slash - path), path, folders[count]);
        options[count] = option;
    }
    return count;
}

static ty_status find_symbol(nvrtcProgram program, const char *entry, image *out)
{
    const char *symbol;
    TY_TRY(NVRTC(nvrtcGetLoweredName, program, entry, &symbol));
    out->symbol = ty_calloc(strlen(symbol) + 1, 1);
    if (out->symbol)
        memcpy(out->symbol, symbol, strlen(symbol));
    return ty_failure();
}

/* A GPU that is newer than NVRTC gets PTX, which its driver finishes. */
static ty_status compile_program(nvrtcProgram program, int architecture, const ty_cuda_request *request,
                                 const char *name, bool is_crowded, image *out)
{
    int target = nearest_architecture(architecture), count = 3;
    if (!target)
        return ty_fail(TY_ERR_LIBRARY,
                       "%s is too new for a GPU of compute capability %d.%d; install the libraries of CUDA "
                       "12, with a cuDNN before 9.11, and "
                       "name their folders in TYCHO_CUDA_PATH",
                       ty_nvrtc_library.path, architecture / 10, architecture % 10);
    bool native = target == architecture;
    char flag[48];
    snprintf(flag, sizeof flag, "--gpu-architecture=%s_%d%s", native ? "sm" : "compute", target,
             native && target == 90 ? "a" : ""); /* with that chip's own instructions */
    const char *words[16 + TY_CUDA_MAX_OPTIONS] = {request->source, name, flag,
                                                   "--device-as-default-execution-space", "-w"};
    const char **options = words + 2;
    bool has_standard = false;
    for (int i = 0; i < request->option_count; i++) {
        options[count++] = request->options[i];
        has_standard |= strstr(request->options[i], "-std=") != NULL;
    }
    if (!has_standard)
        options[count++] = "--std=c++17";
    if (request->is_users) {
        count += add_header_folders(options + count);
        TY_TRY(NVRTC(nvrtcAddNameExpression, program, request->entry));
    } else if (ty_cuda_is_at_least(&ty_nvrtc_library, 12, 4)) {
        options[count++] = "--minimal";
    }
    if (ty_cuda_is_at_least(&ty_nvrtc_library, 12, 9))
        options[count++] = "--no-cache";
    if (wants_line_info())
        options[count++] = "--generate-line-info";
    if (is_crowded && native && !request->is_users && ty_nvrtc_library.path &&
        (out->data = ty_compile_in_child(ty_nvrtc_library.path, builtins, words, &out->size)))
        return TY_OK;
    nvrtcResult result = nvrtc.nvrtcCompileProgram(program, count, options);
    if (result != NVRTC_SUCCESS)
        return explain_refusal(program, result, request->entry);
    TY_TRY(request->is_users ? find_symbol(program, request->entry, out) : TY_OK);
    TY_TRY(native ? NVRTC(nvrtcGetCUBINSize, program, &out->size)
                  : NVRTC(nvrtcGetPTXSize, program, &out->size));
    out->data = ty_calloc(out->size + 1, 1);
    if (!out->data)
        return ty_failure();
    return native ? NVRTC(nvrtcGetCUBIN, program, out->data) : NVRTC(nvrtcGetPTX, program, out->data);
}

static ty_status compile(int architecture, const ty_cuda_request *request, image *out)
{
    const char *source = request->source, *entry = request->is_users ? "source" : request->entry;
    double start = ty_now();
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.cu", entry);
    if (wants_line_info() && ty_cache_folder()) {
        snprintf(path, sizeof path, "%s/sources/%s-%016" PRIx64 ".cu", ty_cache_folder(), entry,
                 ty_hash(source, strlen(source), 0));
        ty_write_atomically(path, &(struct iovec){(void *)source, strlen(source)}, 1);
    }
    nvrtcProgram program;
    TY_TRY(ty_cuda_load(&ty_nvrtc_library));
    TY_TRY(NVRTC(nvrtcCreateProgram, &program, source, path, 0, NULL, NULL));
    static atomic_int running, inside; /* compilations, and those of them in this process */
    running++;
    bool is_crowded = inside++ >= MOST_INSIDE;
    inside -= is_crowded;
    ty_status status = compile_program(program, architecture, request, path, is_crowded, out);
    inside -= !is_crowded;
    if (--running == 0)
        ty_dismiss_idle_children();
    nvrtc.nvrtcDestroyProgram(&program);
    ty_log(TY_LOG_DEBUG, "compiled %s in %.0f ms", request->entry, 1e3 * (ty_now() - start));
    return status;
}

/* Which NVRTC would compile. Only one that lies off the search path has to be opened to tell. */
static ty_status identify_compiler(uint64_t *out)
{
    static _Atomic uint64_t known;
    if (!known)
        known = ty_cuda_library_stamp(&ty_nvrtc_library);
    if (!known) {
        TY_TRY(ty_cuda_load(&ty_nvrtc_library));
        known = ty_hash(&ty_nvrtc_library.version, sizeof(ty_cuda_version), 0);
    }
    *out = known;
    return TY_OK;
}

pthread_mutex_t ty_cuda_loading = PTHREAD_MUTEX_INITIALIZER;

static CUresult load(CUmodule *module, const image *code)
{
    pthread_mutex_lock(&ty_cuda_loading);
    CUresult result = ty_cu.cuModuleLoadData(module, code->data);
    pthread_mutex_unlock(&ty_cuda_loading);
    return result;
}

ty_status ty_cuda_build(const ty_device *device, const ty_cuda_request *request, CUmodule *module,
                        CUfunction *entry)
{
    const char *source = request->source;
    int architecture = ty_gpu_of(device)->architecture;
    uint64_t identity[5] = {0, (uint64_t)architecture, wants_line_info(), ty_hash(source, strlen(source), 1),
                            ty_hash(source, strlen(source), 2)};
    if (request->option_count > TY_CUDA_MAX_OPTIONS)
        return ty_fail(TY_ERR_ARGUMENT, "got more than %d options", TY_CUDA_MAX_OPTIONS);
    TY_TRY(identify_compiler(&identity[0]));
    ty_cache_key key = {device, "kernels", identity, sizeof identity};
    ty_cache_key symbol_key = {device, "symbols", identity, sizeof identity};
    image code = {0};
    code.symbol = request->is_users && !request->skips_cache ? ty_cache_read(&symbol_key, &code.size) : NULL;
    code.data = code.symbol || !request->is_users ? ty_cache_read(&key, &code.size) : NULL;
    if (!code.data || load(module, &code) != CUDA_SUCCESS) {
        free(code.data);
        free(code.symbol);
        code = (image){0};
        if (!compile(architecture, request, &code) &&
            !ty_cuda_status(load(module, &code), "cuModuleLoadData") && !request->skips_cache) {
            ty_cache_write(&key, code.data, code.size);
            if (code.symbol)
                ty_cache_write(&symbol_key, code.symbol, strlen(code.symbol));
        }
    }
    if (!ty_failure())
        TY_CU(cuModuleGetFunction, entry, *module, code.symbol ? code.symbol : request->entry);
    free(code.data);
    free(code.symbol);
    return ty_failure();
}
