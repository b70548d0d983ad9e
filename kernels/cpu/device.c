// Chooses an instruction set, and runs lists of operations on it.
#include "device.h"

#include <stdlib.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cache.h"
#include "formats.h"

struct instruction_set {
    const char *name;
    operation *const *operations;
};

static struct instruction_set runnable(int index) {
    struct instruction_set sets[4] = {0};
    int count = 0;
#if defined(__x86_64__)
    // Every processor with these two has F16C as well, which not every compiler can ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        sets[count++] = (struct instruction_set){"avx2", avx2_operations};
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
        sets[count++] = (struct instruction_set){"neon-dotprod", neon_dotprod_operations};
    sets[count++] = (struct instruction_set){"neon", neon_operations};
#endif
    sets[count++] = (struct instruction_set){"portable", portable_operations};
    return sets[min_int(index, count)];
}

const char *treadle_instruction_set(int index) { return runnable(index).name; }

struct device *treadle_open(const char *instruction_set, int threads) {
    int index = 0;
    while (runnable(index).name && strcmp(runnable(index).name, instruction_set)) index++;
    struct device *device = runnable(index).name && threads > 0 ? malloc(sizeof *device) : NULL;
    if (!device) return NULL;
    *device =
        (struct device){.pool = pool_start(threads), .threads = threads, .operations = runnable(index).operations};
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
