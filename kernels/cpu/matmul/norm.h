// The RMS norm, and the other operations that scale rows.
#pragma once

#include "simd/vector_math.h"

static float inverse_rms(const float *x, int width, float epsilon) {
    vfloat squares[4] = {f_all(0.0f), f_all(0.0f), f_all(0.0f), f_all(0.0f)};
    for (int i = 0; i < width; i += 32)
        UNROLL for (int j = 0; j < 4; j++) {
            if (i + 8 * j >= width) break;
            vfloat values = f_load_some(x + i + 8 * j, width - i - 8 * j, 0);
            squares[j] = f_fma(values, values, squares[j]);
        }
    float mean = f_sum(f_add(f_add(squares[0], squares[1]), f_add(squares[2], squares[3]))) / width;
    return 1 / sqrtf(mean + epsilon);
}

// Of one row or head, in place if need be.
static void rms_norm(float *out, const float *x, const float *weights, int width, float epsilon) {
    const float scale = inverse_rms(x, width, epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weights[i];
}

static void add_normed_row(const void *context, int row) {
    const struct add_normed_op *op = context;
    const size_t width = op->x.width;
    const float *x = op->x.data + row * width, scale = inverse_rms(x, width, op->epsilon);
    float *out = op->out.data + row * width;
    for (size_t i = 0; i < width; i++) out[i] += x[i] * scale * op->norm[i];
}

static bool run_add_normed(struct device *device, const void *args) {
    pool_for(device->pool, *((const struct add_normed_op *)args)->x.rows, add_normed_row, args);
    return true;
}

static bool run_scale(struct device *device, const void *args) {
    (void)device;
    const struct scale_op op = *(const struct scale_op *)args;
    for (size_t i = 0, count = (size_t)*op.x.rows * op.x.width; i < count; i++) op.x.data[i] *= op.factor;
    return true;
}
