// Rotates Q and K, and writes K and V to their pages, in one pass over each row of QKV.
#pragma once

#include "cache.h"
#include "vector_math.h"

enum { FINE_POSITIONS = 256 };  // as in rope.py

// A value beyond float16's range becomes its largest, since infinity times a masked weight of 0 would be NaN.
INLINE void store_halves(uint16_t *out, const float *x, int count) {
    for (int i = 0; i < count; i += 8)
        f_store_half(out + i, f_min(f_all(65504.0f), f_max(f_all(-65504.0f), f_load_some(x + i, count - i, 0))));
}

static void rope_store_row(const void *context, int row) {
    const struct rope_store_op *op = context;
    const int position = op->batch.positions[row], pairs = op->pairs;
    const int dim = op->cache.head_dim, kv_heads = op->cache.kv_heads, heads = op->qkv.width / dim - 2 * kv_heads;
    const int page = pages_of(&op->batch, op->batch.owners[row])[position / PAGE_TOKENS], slot = position % PAGE_TOKENS;
    float *q = op->qkv.data + (size_t)row * op->qkv.width, *k = q + heads * dim, *v = k + kv_heads * dim;

    const float *fine = op->table + (size_t)(position % FINE_POSITIONS) * 2 * pairs;
    const float *coarse = op->table + (size_t)(FINE_POSITIONS + position / FINE_POSITIONS) * 2 * pairs;
    float cosines[MAX_HEAD_DIM / 2], sines[MAX_HEAD_DIM / 2];
    for (int i = 0; i < pairs; i++) {
        cosines[i] = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
        sines[i] = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
    }
    for (float *head = q; head < v; head += dim)
        for (int i = 0; i < pairs; i++) {
            float x = head[2 * i], y = head[2 * i + 1];
            head[2 * i] = x * cosines[i] - y * sines[i];
            head[2 * i + 1] = x * sines[i] + y * cosines[i];
        }

    for (int h = 0; h < kv_heads; h++, k += dim, v += dim) {
        uint16_t halves[MAX_HEAD_DIM], *keys = keys_of(&op->cache, page, h), *values = values_of(&op->cache, page, h);
        store_halves(halves, k, dim);
        for (int d = 0; d < dim; d++) keys[d * PAGE_TOKENS + slot] = halves[d];
        for (int d = 0; d < dim; d += 16) store_halves(values + d * PAGE_TOKENS + slot * 16, v + d, min_int(16, dim - d));
    }
}

static bool run_rope_store(struct device *device, const void *args) {
    const struct rope_store_op *op = args;
    pool_for(device->pool, *op->qkv.rows, rope_store_row, op);
    return true;
}
