// Chooses an instruction set, and runs lists of operations on it.
#include "runtime/device.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "attention/cache.h"
#include "formats/layout.h"
#include "isa/x86_features.h"

struct instruction_set {
    const char *name;
    operation *operations[OP_COUNT];
    bool pairs_columns;
};

// Those that this processor runs, best first, and then one with no name. They are found once.
static struct instruction_set sets[5];
static int set_count;

// The set's own operations, and `base`'s where it has none.
static struct instruction_set *add_set(const char *name, operation *const own[], operation *const base[]) {
    struct instruction_set *set = &sets[set_count++];
    set->name = name;
    for (int kind = 0; kind < OP_COUNT; kind++) set->operations[kind] = own[kind] ? own[kind] : base[kind];
    return set;
}

#if defined(__x86_64__)
__attribute__((unused)) static void add_vnni_set(const char *name, operation *const own[]) {
    if (agrees_with_avx2(own[OP_PROJECT])) add_set(name, own, avx2_operations);
    else fprintf(stderr, "treadle: the %s kernels failed their check against avx2, and are off: report this\n", name);
}
#endif

static void find_sets(void) {
#if defined(__x86_64__)
    // Every processor with these two has F16C as well, which not every compiler can ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef TREADLE_NO_AVX_VNNI
        if (has_avx_vnni(read_x86_features())) add_vnni_set("avx-vnni", avx_vnni_operations);
#endif
#ifndef TREADLE_NO_AVX512_VNNI
        if (has_avx512_vnni(read_x86_features())) add_vnni_set("avx512-vnni", avx512_vnni_operations);
#endif
        add_set("avx2", avx2_operations, portable_operations)->pairs_columns = true;
    }
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
        add_set("neon-dotprod", neon_dotprod_operations, portable_operations);
    add_set("neon", neon_operations, portable_operations);
#endif
    add_set("portable", portable_operations, portable_operations);
}

static const struct instruction_set *runnable(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_sets);
    return &sets[min_int(index, set_count)];
}

const char *treadle_instruction_set(int index) { return runnable(index)->name; }

struct device *treadle_open(const char *instruction_set, int threads) {
    int index = 0;
    while (runnable(index)->name && strcmp(runnable(index)->name, instruction_set)) index++;
    struct device *device = runnable(index)->name && threads > 0 ? malloc(sizeof *device) : NULL;
    if (!device) return NULL;
    *device = (struct device){pool_start(threads), threads, runnable(index)->operations, runnable(index)->pairs_columns,
                              .scratch = NULL};
    if (device->pool) return device;
    free(device);
    return NULL;
}

void treadle_close(struct device *device) {
    pool_stop(device->pool);
    free(device->scratch);
    free(device);
}

size_t treadle_matrix_bytes(enum format format, int rows, int columns) {
    return divide_up(rows, STRIP_ROWS) * strip_bytes(layout_of(format), columns);
}

size_t treadle_page_bytes(int kv_heads, int head_dim, enum format keys, enum format values) {
    return (size_t)kv_heads * head_bytes(&(struct cache){NULL, kv_heads, head_dim, keys, values});
}

void *device_scratch(struct device *device, size_t bytes) {
    if (!device->scratch || bytes > device->scratch_bytes) {
        free(device->scratch);
        device->scratch_bytes = whole_lines(2 * bytes + 1);
        device->scratch = aligned_alloc(CACHE_LINE, device->scratch_bytes);
    }
    return device->scratch;
}

bool treadle_run(struct device *device, const struct op *ops, int count) {
    for (int i = 0; i < count; i++)
        if (!device->operations[ops[i].kind](device, ops[i].args)) return false;
    return true;
}
