// What every file of the library shares.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop
#include "runtime/pool.h"

// Kernels are written once, with their sizes and formats as arguments. Inlining turns those into constants,
// and unrolling then turns small arrays into registers.
#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum { CACHE_LINE = 64 };

typedef bool operation(struct device *device, const void *args);

struct device {
    struct pool *pool;
    int threads;
    operation *const *operations;  // [OP_COUNT], compiled for one instruction set
    bool pairs_columns;            // whether those want `pair_columns` in their weights
    void *scratch;
    size_t scratch_bytes;
};

// Space that lasts until the next call, or NULL. It grows to the largest step and is then only reused.
void *device_scratch(struct device *device, size_t bytes);

operation run_pack, run_embed, run_gather;
extern operation *const avx_vnni_operations[], *const avx512_vnni_operations[], *const avx2_operations[],
    *const neon_dotprod_operations[], *const neon_operations[], *const portable_operations[];

// Whether a set's quantised matmul gives the same bits as AVX2's.
bool agrees_with_avx2(operation *project);

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE size_t whole_lines(size_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

#define MAX_LOGIT 1e37f  // as in backend.py

INLINE float edited_logit(float logit, float divisor, float bias) {
    const float result = logit > 0 ? logit / divisor : logit * divisor;
    return (!isfinite(logit)      ? logit
            : result > MAX_LOGIT  ? MAX_LOGIT
            : result < -MAX_LOGIT ? -MAX_LOGIT
                                  : result) +
           bias;
}

// The address may lie past the end of its array, which a prefetch allows and a pointer does not.
INLINE void prefetch(const void *base, size_t offset, int bytes) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)base + offset + line));
}
