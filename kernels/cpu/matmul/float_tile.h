// The one inner loop of float matmul and of attention: up to 6 rows of floats times a matrix 16 wide.
// Each of the 16 sums takes its terms in order, one fused multiply-add each, however many rows there are.
#pragma once

#include "formats/layout.h"

enum { FLOAT_TILE_ROWS = 6 };

#define EACH_FLOAT_TILE(X) X(1) X(2) X(3) X(4) X(5) X(6)

// Q8_0 here means bare bytes, whose scales the caller applies.
INLINE vfloat load_weights(enum format format, const void *matrix, size_t index) {
    if (format == F32) return f_load((const float *)matrix + index);
    if (format == Q8_0) return f_load_bytes((const int8_t *)matrix + index);
    const uint16_t *halves = (const uint16_t *)matrix + index;
    return format == F16 ? f_load_half(halves) : f_load_bfloat(halves);
}

// sums[r] += x[r][first + k] * matrix[k], for k below count. Meanwhile as much again is fetched from `ahead`, if set.
INLINE void float_tile(int rows, vfloat sums[][2], const float *const x[], int first, enum format format,
                       const void *matrix, int count, const void *ahead) {
    _Pragma("GCC unroll 2") for (size_t k = 0; k < (size_t)count; k++) {
        if (ahead) prefetch(ahead, k * 2 * layout_of(format).low_bits, 1);
        vfloat low = load_weights(format, matrix, 16 * k), high = load_weights(format, matrix, 16 * k + 8);
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat factor = f_all(x[r][first + k]);
            sums[r][0] = f_fma(factor, low, sums[r][0]);
            sums[r][1] = f_fma(factor, high, sums[r][1]);
        }
    }
}

INLINE void clear_sums(int rows, vfloat sums[][2]) {
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = f_all(0.0f);
}

// Cuts `left` rows into tiles of nearly one size, since a tile of one or two cannot keep the multipliers busy.
INLINE int next_tile_rows(int left) { return divide_up(left, divide_up(left, FLOAT_TILE_ROWS)); }
