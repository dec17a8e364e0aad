// The stand-in for NVRTC. It puts the twin in the place of the device's primitives, and has the
// host's compiler make a shared library of the kernel.
#include "core/base/numbers.h"
#include "tests/cuda/stand_ins/stand_in.h"

#include <fcntl.h>
#include <limits.h>
#include <locale.h>
#include <nvrtc.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

extern const char *const twin_source_paths[], *const twin_source_texts[];
extern const int twin_source_count;

enum { MOST_FILES = 64 };

static const int architectures[] = {75, 80, 86, 89, 90, 100, 120};
static const char *const flags[] = {"-xc++",
                                    "-std=c++17",
                                    "-O1",
                                    "-w",
                                    "-pipe",
                                    "-fPIC",
                                    "-shared",
                                    "-nostdlib",
                                    "-s",
                                    "-fvisibility=hidden",
                                    "-fno-exceptions",
                                    "-fno-strict-aliasing",
                                    "-ffp-contract=off",
                                    "-fno-math-errno",
                                    "-fno-asynchronous-unwind-tables",
                                    "-fcf-protection=none"};

typedef struct contents {
    char *bytes;
    size_t size;
} contents;

struct _nvrtcProgram {
    contents text, log, library;
};

nvrtcResult nvrtcVersion(int *major, int *minor) {
    // No real NVRTC has such a version, and it changes with the twin: the cache goes by it.
    uint64_t hash = XXH3_64bits(HOST_COMPILER, strlen(HOST_COMPILER));
    for (int i = 0; i < twin_source_count; i++)
        hash = XXH3_64bits_withSeed(twin_source_texts[i], strlen(twin_source_texts[i]), hash);
    for (size_t i = 0; i < OW_COUNT(flags); i++)
        hash = XXH3_64bits_withSeed(flags[i], strlen(flags[i]), hash);
    *major = 0;
    *minor = (int)(hash % INT_MAX);
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
    return result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION" : "NVRTC_ERROR";
}

nvrtcResult nvrtcGetNumSupportedArchs(int *numArchs) {
    *numArchs = OW_COUNT(architectures);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *supportedArchs) {
    memcpy(supportedArchs, architectures, sizeof architectures);
    return NVRTC_SUCCESS;
}

// ---- One text from many

typedef struct file_set {
    const char *paths[MOST_FILES], *texts[MOST_FILES]; // A text is NULL once it is included.
    int count;
} file_set;

static void add_file(file_set *files, const char *path, const char *text) {
    REQUIRE(files->count < MOST_FILES, "too many headers");
    files->paths[files->count] = path;
    files->texts[files->count++] = text;
}

static void expand(FILE *out, const char *path, const char *text, file_set *files);

static void include(FILE *out, const char *path, file_set *files) {
    if (strcmp(path, "core/cuda/kernels/primitives.cuh") == 0)
        path = "tests/cuda/stand_ins/primitives.cuh";
    int i = 0;
    while (i < files->count && strcmp(files->paths[i], path) != 0)
        i++;
    REQUIRE(i < files->count, "NVRTC was given no header '%s'", path);
    const char *text = files->texts[i];
    files->texts[i] = NULL;
    if (text)
        expand(out, path, text, files);
}

static void expand(FILE *out, const char *path, const char *text, file_set *files) {
    fprintf(out, "#line 1 \"%s\"\n", path);
    for (int line = 1; *text; line++) {
        size_t length = strcspn(text, "\n");
        char included[256];
        if (*text == '#' && sscanf(text, "#include \"%255[^\"]", included) == 1) {
            include(out, included, files);
            fprintf(out, "#line %d \"%s\"\n", line + 1, path);
        } else {
            fprintf(out, "%.*s\n", (int)length, text);
        }
        text += length + (text[length] != '\0');
    }
}

// Beside the cache, for the test that gives every kernel to the real NVRTC.
static void keep_text(const char *text) {
    const char *folder = getenv("ONWARD_CACHE_DIR");
    if (!folder || !*folder)
        return;
    char path[PATH_MAX];
    mkdir(folder, S_IRWXU);
    snprintf(path, sizeof path, "%s/%016" PRIx64 ".cu", folder, XXH3_64bits(text, strlen(text)));
    FILE *file = fopen(path, "wxe");
    if (file) {
        fputs(text, file);
        fclose(file);
    }
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name,
                               int numHeaders, const char *const *headers,
                               const char *const *includeNames) {
    file_set files = {0};
    for (int i = 0; i < numHeaders; i++)
        add_file(&files, includeNames[i], headers[i]);
    for (int i = 0; i < twin_source_count; i++)
        add_file(&files, twin_source_paths[i], twin_source_texts[i]);
    *prog = stand_in_new(sizeof **prog);
    FILE *out = open_memstream(&(*prog)->text.bytes, &(*prog)->text.size);
    REQUIRE(out, "the host is out of memory");
    expand(out, name, src, &files);
    fclose(out);
    keep_text(src);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog) {
    free((*prog)->text.bytes);
    free((*prog)->log.bytes);
    free((*prog)->library.bytes);
    stand_in_free(*prog);
    *prog = NULL;
    return NVRTC_SUCCESS;
}

// ---- Compiling

// Also removes the file. A missing one is empty.
static contents take_file(const char *path) {
    struct stat status = {0};
    FILE *file = stat(path, &status) == 0 ? fopen(path, "rbe") : NULL;
    contents all = {calloc((size_t)status.st_size + 1, 1)};
    REQUIRE(all.bytes, "the host is out of memory");
    if (file) {
        all.size = fread(all.bytes, 1, (size_t)status.st_size, file);
        fclose(file);
    }
    unlink(path);
    return all;
}

static bool run_compiler(int architecture, const char *source, const char *library,
                         const char *log) {
    char definition[32];
    snprintf(definition, sizeof definition, "-D__CUDA_ARCH__=%d0", architecture);
    const char *last[] = {definition, source, "-o", library, "-lm", NULL};
    const char *arguments[1 + OW_COUNT(flags) + OW_COUNT(last)] = {HOST_COMPILER};
    memcpy(arguments + 1, flags, sizeof flags);
    memcpy(arguments + 1 + OW_COUNT(flags), last, sizeof last);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT, S_IRWXU);
    pid_t child = 0;
    int status = posix_spawn(&child, HOST_COMPILER, &actions, NULL, (char **)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(status == 0, "cannot run %s: %s", HOST_COMPILER, strerror(status));
    return waitpid(child, &status, 0) == child && status == 0;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options) {
    static const char target[] = "--gpu-architecture=sm_";
    int architecture = 0;
    bool keeps_stack_limit = false;
    for (int i = 0; i < numOptions; i++) {
        if (strncmp(options[i], target, strlen(target)) == 0)
            architecture = (int)strtol(options[i] + strlen(target), NULL, 10);
        keeps_stack_limit |= strcmp(options[i], "--modify-stack-limit=false") == 0;
    }
    REQUIRE(keeps_stack_limit, "NVRTC would change the process's limit on its stack");
    REQUIRE(architecture > 0, "without a real architecture NVRTC gives no cubin");
    stand_in_counts.compilations++;
    uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); // As version 12.0 does.
    (void)setlocale(LC_NUMERIC, "C");

    char folder[] = P_tmpdir "/onward-kernel-XXXXXX", source[64], library[64], log[64];
    REQUIRE(mkdtemp(folder), "cannot make a folder in " P_tmpdir);
    snprintf(source, sizeof source, "%s/kernel.cu", folder);
    snprintf(library, sizeof library, "%s/kernel.so", folder);
    snprintf(log, sizeof log, "%s/log", folder);
    FILE *file = fopen(source, "we");
    REQUIRE(file && fputs(prog->text.bytes, file) >= 0 && fclose(file) == 0, "cannot write %s",
            source);
    bool has_compiled = run_compiler(architecture, source, library, log);
    prog->library = take_file(library);
    prog->log = take_file(log);
    unlink(source);
    rmdir(folder);
    return has_compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet) {
    *logSizeRet = prog->log.size + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log) {
    memcpy(log, prog->log.bytes, prog->log.size + 1);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet) {
    *cubinSizeRet = sizeof(uint64_t) + prog->library.size;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin) {
    uint64_t size = prog->library.size;
    memcpy(cubin, &size, sizeof size);
    memcpy(cubin + sizeof size, prog->library.bytes, size);
    return NVRTC_SUCCESS;
}
