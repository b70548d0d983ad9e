// A device: a pool of threads, the operations of one instruction set, and scratch space for them.
#pragma once

#include "runtime/base.h"
#include "runtime/pool.h"

// Runs one kind of operation on its struct of arguments. False if there was no memory for scratch space.
typedef bool operation(struct device *device, const void *args);

struct device {
    struct pool *pool;
    int threads;
    operation *const *operations;  // [OP_COUNT]
    void *scratch;
    size_t scratch_bytes;
};

// Starts a device, which treadle_close frees. NULL if the threads cannot start.
struct device *device_open(operation *const operations[OP_COUNT], int threads);

// Divides the scratch space into `count` parts of these sizes, each aligned to a cache line. They last until the
// next call. The space grows to the largest step and is then only reused. False if there is no memory.
bool device_scratch(struct device *device, int count, const size_t sizes[], void *parts[]);

// How many pieces to cut each of `rows` rows into, at most `most`, so that every thread has work. With only a few
// threads a row stays whole, since handing out its pieces would cost more than it gains.
INLINE int pieces_per_row(const struct device *device, int rows, int most) {
    enum { FEW_THREADS = 4 };
    return device->threads <= FEW_THREADS || rows == 0 ? 1 : min_int(most, divide_up(2 * device->threads, rows));
}
