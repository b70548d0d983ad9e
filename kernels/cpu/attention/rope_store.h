// Norms each head of Q and K if asked, rotates them, and writes K and V to their pages, in one pass over a row of QKV.
#pragma once

#include "attention/cache.h"
#include "matmul/norm.h"
#include "matmul/quantise.h"

enum { FINE_POSITIONS = 256 };  // as in rope.py

// Writes one token's K or V, in which dimension d has the offset d / run * run * 16 + token * run + d % run.
// `run` is how many of a token's dimensions lie together: 1 for K and 16 for V (see cache.h).
// A value beyond the format's range is clamped, since infinity times a masked weight of 0 would be NaN.
INLINE void store_kv(enum format format, uint8_t *kv, int stored_dim, int run, int token, const float *x, int dim) {
    const float limit = format == F16 ? 65504.0f : 127 * 512.0f;
    for (int first = 0; first < dim; first += SCALE_DIMS) {
        float values[SCALE_DIMS];
        union { uint16_t halves[SCALE_DIMS]; int8_t bytes[SCALE_DIMS]; } rounded;
        UNROLL for (int i = 0; i < SCALE_DIMS; i += LANES) {
            vfloat clamped = first + i < dim ? f_load_some(x + first + i, dim - first - i, 0) : f_all(0.0f);
            clamped = f_min(f_all(limit), f_max(f_all(-limit), clamped));
            if (format == F16) f_store_half(rounded.halves + i, clamped);
            f_store(values + i, clamped);
        }
        if (format != F16) {
            vfloat inverse;
            vint quants[UNIT_VECTORS];
            scales_of(kv, stored_dim, first)[token] = half_from_float(block_scale(values, SCALE_DIMS, &inverse));
            round_unit(values, inverse, quants);
            i_store_bytes(rounded.bytes, quants);
        }
        for (int i = 0; i < min_int(SCALE_DIMS, stored_dim - first); i += run) {
            const int offset = (first + i) * PAGE_TOKENS + token * run;
            if (format == F16) memcpy(kv + 2 * offset, rounded.halves + i, 2 * run);
            else memcpy(kv + offset, rounded.bytes + i, run);
        }
    }
}

// Works out the rotations of pairs `first` to `end` for one position. The table has fine angles, for position % 256,
// and coarse angles, for the multiples of 256. A position's angle is the sum of one of each.
INLINE void find_rotations(const struct rope_store_op *op, int position, int first, int end, float *cosines,
                           float *sines) {
    const int pairs = op->pairs;
    const float *fine = op->table + (size_t)(position % FINE_POSITIONS) * 2 * pairs;
    const float *coarse = op->table + (size_t)(FINE_POSITIONS + position / FINE_POSITIONS) * 2 * pairs;
    for (int i = first; i < end; i++) {
        cosines[i] = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
        sines[i] = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
    }
}

// Rotates each pair of a head. Pair i is head[i * stride] and the value `gap` after it.
INLINE void rotate_pairs(float *head, int pairs, int stride, int gap, const float *cosines, const float *sines) {
    for (int i = 0; i < pairs; i++) {
        const float x = head[i * stride];
        const float y = head[i * stride + gap];
        head[i * stride] = x * cosines[i] - y * sines[i];
        head[i * stride + gap] = x * sines[i] + y * cosines[i];
    }
}

struct rope_job {
    const struct rope_store_op *op;
    int pieces;  // how many tasks share a row. Each takes some KV heads, with the query heads that share them
};

INLINE void rotate_head(const struct rope_store_op *op, float *head, const float *norm, const float *cosines,
                        const float *sines) {
    if (norm) rms_norm(head, head, norm, op->cache.head_dim, op->epsilon, 0, op->cache.head_dim);
    if (op->halves) rotate_pairs(head, op->pairs, 1, op->pairs, cosines, sines);
    else rotate_pairs(head, op->pairs, 2, 1, cosines, sines);
}

static void rope_store_piece(const void *context, int index) {
    const struct rope_job *job = context;
    const struct rope_store_op *op = job->op;
    const int row = index / job->pieces;
    const int piece = index % job->pieces;
    const int position = op->batch.positions[row];
    const int dim = op->cache.head_dim;
    const int kv_heads = op->cache.kv_heads;
    const int heads = op->qkv.width / dim - 2 * kv_heads;
    const int page = page_table_of(&op->batch, op->batch.owners[row])[position / PAGE_TOKENS];
    const int token = position % PAGE_TOKENS;
    float *q = op->qkv.data + (size_t)row * op->qkv.width;
    float *k = q + heads * dim;
    float *v = k + kv_heads * dim;

    float cosines[MAX_HEAD_DIM / 2], sines[MAX_HEAD_DIM / 2];
    if (!op->streams) find_rotations(op, position, 0, op->pairs, cosines, sines);
    for (int i = 0; op->streams && i < op->pairs; i++)
        find_rotations(op, op->batch.streams[op->streams[i] * op->batch.max_tokens + row], i, i + 1, cosines, sines);

    const int first = share_start(kv_heads, job->pieces, piece);
    const int end = share_start(kv_heads, job->pieces, piece + 1);
    for (int h = share_start(heads, kv_heads, first); h < share_start(heads, kv_heads, end); h++)
        rotate_head(op, q + h * dim, op->q_norm, cosines, sines);
    for (int h = first; h < end; h++) {
        rotate_head(op, k + h * dim, op->k_norm, cosines, sines);
        store_kv(op->cache.keys, keys_of(&op->cache, page, h), dim, 1, token, k + h * dim, dim);
        store_kv(op->cache.values, values_of(&op->cache, page, h), padded_dim(dim), 16, token, v + h * dim, dim);
    }
}

static bool run_rope_store(struct device *device, const void *args) {
    const struct rope_store_op *op = args;
    const struct rope_job job = {op, pieces_per_row(device, *op->qkv.rows, op->cache.kv_heads)};
    pool_for(device->pool, *op->qkv.rows * job.pieces, rope_store_piece, &job);
    return true;
}

// The reverse of store_kv.
INLINE void load_kv(enum format format, uint8_t *kv, int stored_dim, int run, int token, float *x, int dim) {
    for (int d = 0; d < dim; d++) {
        const int offset = d / run * run * PAGE_TOKENS + token * run + d % run;
        x[d] = format == F16 ? float_from_half(((const uint16_t *)kv)[offset])
                             : (int8_t)kv[offset] * float_from_half(scales_of(kv, stored_dim, d)[token]);
    }
}

static void fetch_row(const void *context, int row) {
    const struct fetch_op *op = context;
    const int position = op->source.positions[row];
    const int dim = op->cache.head_dim;
    const int kv_heads = op->cache.kv_heads;
    const int page = page_table_of(&op->source, op->source.owners[row])[position / PAGE_TOKENS],
              token = position % PAGE_TOKENS;
    float *k = op->qkv.data + (size_t)(row + 1) * op->qkv.width - 2 * kv_heads * dim;
    float *v = k + kv_heads * dim;
    for (int h = 0; h < kv_heads; h++, k += dim, v += dim) {
        load_kv(op->cache.keys, keys_of(&op->cache, page, h), dim, 1, token, k, dim);
        load_kv(op->cache.values, values_of(&op->cache, page, h), padded_dim(dim), 16, token, v, dim);
    }
}

static bool run_fetch(struct device *device, const void *args) {
    const struct fetch_op *op = args;
    pool_for(device->pool, *op->qkv.rows, fetch_row, op);
    return true;
}
