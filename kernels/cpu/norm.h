// The RMS norm of one row or head, in place if need be.
#pragma once

#include "vector_math.h"

static void rms_norm(float *out, const float *x, const float *weights, int width, float epsilon) {
    vfloat squares[4] = {f_all(0.0f), f_all(0.0f), f_all(0.0f), f_all(0.0f)};
    for (int i = 0; i < width; i += 32)
        UNROLL for (int j = 0; j < 4; j++) {
            if (i + 8 * j >= width) break;
            vfloat values = f_load_some(x + i + 8 * j, width - i - 8 * j, 0);
            squares[j] = f_fma(values, values, squares[j]);
        }
    float mean = f_sum(f_add(f_add(squares[0], squares[1]), f_add(squares[2], squares[3]))) / width;
    float scale = 1 / sqrtf(mean + epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weights[i];
}
