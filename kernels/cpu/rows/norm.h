// The RMS norm, which several operations apply.
#pragma once

#include "runtime/device.h"
#include "simd/vector_math.h"

// What an RMS norm multiplies a row by, before its weights. It keeps 32 sums, so that every instruction set adds in the
// same order.
static float inverse_rms(const float *x, int width, float epsilon) {
    enum { SUMS = 32, VECTORS_OF_SUMS = SUMS / LANES };
    vfloat squares[VECTORS_OF_SUMS];
    UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) squares[v] = f_all(0.0f);
    for (int i = 0; i < width; i += SUMS)
        UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) {
            const int first = i + v * LANES;
            if (first >= width) break;
            const vfloat values = f_load_some(x + first, width - first, 0);
            squares[v] = f_fma(values, values, squares[v]);
        }
    return 1 / sqrtf(f_sum_of(squares, VECTORS_OF_SUMS) / width + epsilon);
}

// Writes columns `first` to `end` of the norm of one row or head. `out` may be `x` if that range is the whole width.
static void rms_norm(float *out, const float *x, const float *weights, int width, float epsilon, int first, int end) {
    const float scale = inverse_rms(x, width, epsilon);
    for (int i = first; i < end; i++) out[i] = x[i] * scale * weights[i];
}
