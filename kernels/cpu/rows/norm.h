// The RMS norm, which several operations apply, and the sums of a layer norm.
#pragma once

#include "runtime/device.h"
#include "simd/vector_math.h"

// The mean of x - center, or of its square. It keeps 32 sums, so that every instruction set adds in the same order.
INLINE float mean_about(const float *x, int width, float center, bool squares) {
    enum { SUMS = 32, VECTORS_OF_SUMS = SUMS / LANES };
    vfloat sums[VECTORS_OF_SUMS];
    UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) sums[v] = f_all(0.0f);
    for (int i = 0; i < width; i += SUMS)
        UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) {
            const int first = i + v * LANES;
            if (first >= width) break;
            const vfloat values = f_sub(f_load_some(x + first, width - first, center), f_all(center));
            sums[v] = squares ? f_fma(values, values, sums[v]) : f_add(values, sums[v]);
        }
    return f_sum_of(sums, VECTORS_OF_SUMS) / width;
}

// What an RMS norm multiplies a row by, before its weights.
static float inverse_rms(const float *x, int width, float epsilon) {
    return 1 / sqrtf(mean_about(x, width, 0, true) + epsilon);
}

// Writes columns `first` to `end` of the norm of one row or head. `out` may be `x` if that range is the whole width.
static void rms_norm(float *out, const float *x, const float *weights, int width, float epsilon, int first, int end) {
    const float scale = inverse_rms(x, width, epsilon);
    for (int i = first; i < end; i++) out[i] = x[i] * scale * weights[i];
}
