// The one inner loop of float matmul and of attention: a few rows of floats times a few vectors of a matrix's columns.
// A tile is that block of sums, small enough to stay in registers. Each sum takes its terms in order, one fused
// multiply-add each, whatever the tile's size.
#pragma once

#include "formats/layout.h"
#include "simd/vectors.h"

enum { MAX_TILE_VECTORS = 4 };

// The right-hand side of a tile: matrices [k][width] side by side, whose columns together fill `vectors` vectors.
struct float_operand {
    enum format format;  // Q8_0 here means bare bytes, whose scales the caller applies
    int width, vectors;
    const uint8_t *matrices[MAX_TILE_VECTORS];

    // As each matrix is read, what lies `ahead` bytes on from it is prefetched, `pace` bytes for each k.
    size_t ahead, pace;
};

INLINE int value_bytes(enum format format) { return layout_of(format).low_bits / 8; }

INLINE vfloat load_values(enum format format, const void *values) {
    if (format == F32) return f_load(values);
    if (format == Q8_0) return f_load_bytes(values);
    return format == F16 ? f_load_half(values) : f_load_bfloat(values);
}

// Adds term k to each sum.
INLINE void add_term(int rows, vfloat *sums, const float *x, size_t stride, struct float_operand right, size_t k) {
    vfloat values[MAX_TILE_VECTORS];
    UNROLL for (int v = 0; v < right.vectors; v++) {
        const size_t index = k * right.width + v * LANES % right.width;
        const uint8_t *matrix = right.matrices[v * LANES / right.width];
        values[v] = load_values(right.format, matrix + index * value_bytes(right.format));
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const vfloat factor = f_all(x[r * stride + k]);
        UNROLL for (int v = 0; v < right.vectors; v++)
            sums[r * right.vectors + v] = f_fma(factor, values[v], sums[r * right.vectors + v]);
    }
}

// sums[r][v] += x[r * stride + k] * right[k][v], for k below `count`.
INLINE void float_tile(int rows, vfloat *sums, const float *x, size_t stride, struct float_operand right, int count) {
    const int term_bytes = right.width * value_bytes(right.format);
    size_t k = 0;
    NO_UNROLL for (; k + 2 <= (size_t)count; k += 2) {
        UNROLL for (int m = 0; m < right.vectors * LANES / right.width; m++)
            prefetch(right.matrices[m], right.ahead + k * right.pace, 2 * term_bytes);
        add_term(rows, sums, x, stride, right, k);
        add_term(rows, sums, x, stride, right, k + 1);
    }
    if (count % 2) add_term(rows, sums, x, stride, right, k);
}

INLINE void clear_sums(vfloat *sums, int rows, int vectors) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r * vectors + v] = f_all(0.0f);
}
