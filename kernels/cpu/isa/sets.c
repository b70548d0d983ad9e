// Finds the instruction sets that this processor runs, and opens a device on one of them.
#include "isa/sets.h"

#include <pthread.h>
#include <stdio.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "attention/cache.h"
#include "formats/layout.h"
#include "isa/x86_features.h"

struct instruction_set {
    const char *name;
    operation *operations[OP_COUNT];
};

// The sets that this processor runs, best first, ending with an entry that has no name. `find_sets` fills it once.
static struct instruction_set sets[5];
static int set_count;

// The set's own operations, and `base`'s where it has none.
static struct instruction_set set_of(const char *name, operation *const own[], operation *const base[]) {
    struct instruction_set set = {.name = name};
    for (int kind = 0; kind < OP_COUNT; kind++) set.operations[kind] = own[kind] ? own[kind] : base[kind];
    return set;
}

#if defined(__x86_64__)
// Lists a set only if, on this processor, its results match those of the AVX2 kernels bit for bit.
__attribute__((unused)) static void add_if_as_avx2(const char *name, operation *const own[]) {
    const struct instruction_set set = set_of(name, own, avx2_operations);
    if (sets_agree(set.operations, avx2_operations)) sets[set_count++] = set;
    else fprintf(stderr, "treadle: the %s kernels failed their check against avx2, and are off: report this\n", name);
}
#endif

static void find_sets(void) {
#if defined(__x86_64__)
    // Every processor with these two has F16C as well, which not every compiler can ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef TREADLE_NO_AVX512_VNNI
        if (has_avx512_vnni(read_x86_features())) add_if_as_avx2("avx512-vnni", avx512_vnni_operations);
#endif
#ifndef TREADLE_NO_AVX_VNNI
        if (has_avx_vnni(read_x86_features())) add_if_as_avx2("avx-vnni", avx_vnni_operations);
#endif
        sets[set_count++] = set_of("avx2", avx2_operations, avx2_operations);
    }
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
        sets[set_count++] = set_of("neon-dotprod", neon_dotprod_operations, neon_operations);
    sets[set_count++] = set_of("neon", neon_operations, neon_operations);
#endif
    sets[set_count++] = set_of("portable", portable_operations, portable_operations);
}

static const struct instruction_set *runnable(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_sets);
    return &sets[min_int(index, set_count)];
}

const char *treadle_instruction_set(int index) { return runnable(index)->name; }

struct device *treadle_open(const char *instruction_set, int threads) {
    for (int index = 0; runnable(index)->name; index++)
        if (!strcmp(runnable(index)->name, instruction_set)) return device_open(runnable(index)->operations, threads);
    return NULL;
}

// These sizes are the same for every instruction set, so that memory can be planned before a set is chosen.

size_t treadle_row_bytes(enum format format, int columns) { return row_bytes(layout_of(format), columns); }

size_t treadle_matrix_bytes(enum format format, int rows, int columns) {
    return divide_up(rows, MAX_STRIP_ROWS) * MAX_STRIP_ROWS * treadle_row_bytes(format, columns);
}

size_t treadle_page_bytes(const struct cache *cache) { return (size_t)cache->kv_heads * head_bytes(cache); }
