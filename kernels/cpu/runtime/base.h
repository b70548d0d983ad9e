// What every file of the library shares: the declarations that Python sees, and a few small helpers.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop

// Kernels are written once, with their sizes and formats as arguments. Inlining turns those into constants,
// and unrolling then turns small arrays into registers.
#define INLINE static inline __attribute__((always_inline))
// For a loop that needs all the registers to itself.
#define NOT_INLINE static __attribute__((noinline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif
#ifndef NO_UNROLL
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif

enum { CACHE_LINE = 64 };
enum { MAX_EXPERTS = 512, MAX_USED_EXPERTS = 16 };  // as in kernels/tensors.py

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
// Rounds a size up to whole cache lines.
INLINE size_t whole_lines(size_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

// Where share `index` begins, when `count` things are cut into `shares` of nearly one size.
INLINE int share_start(int count, int shares, int index) { return (int)((int64_t)count * index / shares); }

// Prefetches one cache line. It may lie past the end of its array, which a prefetch allows and a pointer does not.
INLINE void prefetch_line(const void *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset));
}

// Prefetches a number of bytes that is known when compiling.
INLINE void prefetch(const void *base, size_t offset, int bytes) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) prefetch_line(base, offset + line);
}
