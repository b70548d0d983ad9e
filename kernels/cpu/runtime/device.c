// Opens devices, and runs lists of operations on them.
#include "runtime/device.h"

#include <stdlib.h>

struct device *device_open(operation *const operations[OP_COUNT], int threads) {
    struct device *device = threads > 0 ? malloc(sizeof *device) : NULL;
    if (!device) return NULL;
    *device = (struct device){.pool = pool_start(threads), .threads = threads, .operations = operations};
    if (device->pool) return device;
    free(device);
    return NULL;
}

void treadle_close(struct device *device) {
    pool_stop(device->pool);
    free(device->scratch);
    free(device);
}

void treadle_limit_threads(struct device *device, int threads) { pool_limit(device->pool, threads); }

bool device_scratch(struct device *device, int count, const size_t sizes[], void *parts[]) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += whole_lines(sizes[i]);
    if (!device->scratch || bytes > device->scratch_bytes) {
        free(device->scratch);
        device->scratch_bytes = whole_lines(2 * bytes + 1);
        device->scratch = aligned_alloc(CACHE_LINE, device->scratch_bytes);
    }
    if (!device->scratch) return false;
    uint8_t *next = device->scratch;
    for (int i = 0; i < count; next += whole_lines(sizes[i++])) parts[i] = next;
    return true;
}

bool treadle_run(struct device *device, const struct op *ops, int count) {
    for (int i = 0; i < count; i++)
        if (!device->operations[ops[i].kind](device, ops[i].args)) return false;
    return true;
}
