// Attention among the rows of one step, with no cache. Each query takes its keys one at a time, with a running softmax.
#pragma once

#include "attention/cache.h"
#include "runtime/device.h"
#include "simd/vector_math.h"

// It keeps 16 sums, so that every instruction set adds in the same order.
INLINE float dot_product(const float *a, const float *b, int count) {
    enum { SUMS = 16, VECTORS_OF_SUMS = SUMS / LANES };
    vfloat sums[VECTORS_OF_SUMS];
    UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) sums[v] = f_all(0.0f);
    for (int i = 0; i < count; i += SUMS)
        UNROLL for (int v = 0; v < VECTORS_OF_SUMS; v++) {
            const int first = i + v * LANES;
            if (first >= count) break;
            const int left = count - first;
            sums[v] = f_fma(f_load_some(a + first, left, 0), f_load_some(b + first, left, 0), sums[v]);
        }
    return f_sum_of(sums, VECTORS_OF_SUMS);
}

// A task of the pool: one head of one row.
static void attend_unpaged_query(const void *context, int index) {
    const struct attend_unpaged_op *op = context;
    const int dim = op->head_dim;
    const int heads = op->out.width / dim;
    const int kv_width = (op->qkv.width - op->out.width) / 2;
    const int row = index / heads, head = index % heads;
    const int sequence = op->batch.owners[row];
    int first = op->batch.starts[sequence];
    int end = op->is_causal ? row + 1 : op->batch.starts[sequence + 1];
    if (op->window) {
        first = max_int(first, row + 1 - op->window);
        end = row + min_int(end - row, op->window);
    }

    const float *query = op->qkv.data + (size_t)row * op->qkv.width + head * dim;
    const float *keys = op->qkv.data + op->out.width + head / (op->out.width / kv_width) * dim;
    float totals[MAX_HEAD_DIM] = {0};
    float largest = -INFINITY, sum = 0;
    for (int other = first; other < end; other++) {
        const float *key = keys + (size_t)other * op->qkv.width;
        const float score = dot_product(query, key, dim) * op->scale;
        const float new_largest = larger_float(score, largest);
        const float rescale = exp_of(largest - new_largest), weight = exp_of(score - new_largest);
        for (int d = 0; d < dim; d++) totals[d] = totals[d] * rescale + weight * key[kv_width + d];
        sum = sum * rescale + weight;
        largest = new_largest;
    }
    float *out = op->out.data + (size_t)index * dim;
    for (int d = 0; d < dim; d++) out[d] = totals[d] / sum;
}

static bool run_attend_unpaged(struct device *device, const void *args) {
    const struct attend_unpaged_op *op = args;
    pool_for(device->pool, *op->out.rows * (op->out.width / op->head_dim), attend_unpaged_query, op);
    return true;
}
