// The operations that take a row at a time, and read no matrix: norms, sums and products, and gathering rows.
#pragma once

#include "rows/activations.h"
#include "rows/columns.h"
#include "rows/norm.h"

static void layer_norm_run(const struct normalize_op *op, float *out, const float *x) {
    const int width = op->x.width;
    const float *weights = op->norm, *bias = op->bias;
    const bool adds = op->add;
    const float mean = mean_about(x, width, 0, false);
    const vfloat scale = f_all(1 / sqrtf(mean_about(x, width, mean, true) + op->epsilon));
    for (int i = 0; i < width; i += LANES) {
        const int left = width - i;
        vfloat value = f_mul(f_sub(f_load_some(x + i, left, 0), f_all(mean)), scale);
        value = f_fma(value, f_load_some(weights + i, left, 0), f_load_some(bias + i, left, 0));
        f_store_some(out + i, left, adds ? f_add(value, f_load_some(out + i, left, 0)) : value);
    }
}

static void normalize_row(const void *context, int row) {
    const struct normalize_op *op = context;
    const int width = op->x.width;
    for (int run = 0; run < op->x.runs; run++) {
        const float *x = run_of(&op->x, row, run);
        float *out = run_of(&op->out, row, run);
        if (op->bias) {
            layer_norm_run(op, out, x);
        } else if (op->add) {
            const float scale = inverse_rms(x, width, op->epsilon);
            for (int i = 0; i < width; i++) out[i] += x[i] * scale * op->norm[i];
        } else {
            rms_norm(out, x, op->norm, width, op->epsilon, 0, width);
        }
    }
}

static bool run_normalize(struct device *device, const void *args) {
    pool_for(device->pool, *((const struct normalize_op *)args)->out.rows, normalize_row, args);
    return true;
}

// out = activation(x), with no branch in the loop. An ungated feed-forward block does this to its widest buffer.
INLINE void activate_run(enum activation activation, float *out, const float *x, int width) {
    int i = 0;
    for (; i + 2 * LANES <= width; i += 2 * LANES) {
        const vfloat first = f_load(x + i), second = f_load(x + i + LANES);
        f_store(out + i, f_activate(activation, first));
        f_store(out + i + LANES, f_activate(activation, second));
    }
    for (; i < width; i += LANES)
        f_store_some(out + i, width - i, f_activate(activation, f_load_some(x + i, width - i, 0)));
}

static void combine_row(const void *context, int row) {
    const struct combine_op op = *(const struct combine_op *)context;
    for (int run = 0; run < op.out.runs; run++) {
        const float *x = run_of(&op.x, row, run);
        float *out = run_of(&op.out, row, run);
        if (op.mode == COMBINE_WRITE && op.factor == 1 && op.x.width > 1) switch (op.activation) {
            case IDENTITY: activate_run(IDENTITY, out, x, op.out.width); continue;
            case GELU: activate_run(GELU, out, x, op.out.width); continue;
            case EXACT_GELU: activate_run(EXACT_GELU, out, x, op.out.width); continue;
            default: break;
        }
        const vfloat first = f_all(x[0]);
        for (int i = 0; i < op.out.width; i += LANES) {
            const int left = op.out.width - i;
            vfloat value = f_activate(op.activation, op.x.width == 1 ? first : f_load_some(x + i, left, 0));
            value = f_mul(value, f_all(op.factor));
            if (op.mode == COMBINE_ADD) value = f_add(value, f_load_some(out + i, left, 0));
            if (op.mode == COMBINE_MULTIPLY) value = f_mul(value, f_load_some(out + i, left, 0));
            f_store_some(out + i, left, value);
        }
    }
}

static bool run_combine(struct device *device, const void *args) {
    pool_for(device->pool, *((const struct combine_op *)args)->out.rows, combine_row, args);
    return true;
}

static bool run_gather(struct device *device, const void *args) {
    (void)device;
    const struct gather_op *op = args;
    const size_t width = op->out.width;
    for (int i = 0; i < *op->out.rows; i++)
        memcpy(op->out.data + i * width, op->x.data + op->indices[i] * width, width * sizeof(float));
    return true;
}
