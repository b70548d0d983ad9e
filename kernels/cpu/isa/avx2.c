// The kernels for x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "simd/avx2.h"
#include "matmul/q8_tile_avx2.h"
#define OPERATIONS avx2_operations
#include "isa/operations.h"

void avx2_multiply_strip(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                         vfloat totals[][2]) {
    multiply_strip(matrix, strip, x, first, rows, totals);
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
