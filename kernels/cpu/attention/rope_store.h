// Norms each head if asked, rotates Q and K, and writes K and V to their pages, in one pass over a row of QKV.
#pragma once

#include "attention/cache.h"
#include "matmul/quantise.h"
#include "rows/columns.h"
#include "rows/norm.h"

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

// The rotation of one row's heads.
struct rotation {
    float cosines[MAX_HEAD_DIM / 2], sines[MAX_HEAD_DIM / 2];
    float query_scale;
};

// Works out the rotations of pairs `first` to `end` for one position. The table has fine angles, for position % 256,
// and coarse angles, for the multiples of 256. A position's angle is the sum of one of each.
INLINE void find_pair_rotations(const struct rope *rope, int position, int first, int end, struct rotation *out) {
    const int pairs = rope->pairs;
    const float *fine = rope->table + (size_t)(position % FINE_POSITIONS) * 2 * pairs;
    const float *coarse = rope->table + (size_t)(FINE_POSITIONS + position / FINE_POSITIONS) * 2 * pairs;
    for (int i = first; i < end; i++) {
        out->cosines[i] = fine[i] * coarse[i] - fine[pairs + i] * coarse[pairs + i];
        out->sines[i] = fine[pairs + i] * coarse[i] + fine[i] * coarse[pairs + i];
    }
}

INLINE void find_rotation(const struct rope *rope, const struct batch *batch, int row, struct rotation *out) {
    const int position = batch->positions[row];
    if (!rope->streams && rope->pairs) find_pair_rotations(rope, position, 0, rope->pairs, out);
    for (int i = 0; rope->streams && i < rope->pairs; i++)
        find_pair_rotations(rope, batch->streams[rope->streams[i] * batch->max_tokens + row], i, i + 1, out);
    out->query_scale = rope->query_scales ? rope->query_scales[position / rope->query_scale_tokens] : 1;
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

// Norms a head, if there is a `norm`, rotates it and multiplies it by `scale`.
INLINE void rotate_head(const struct rope *rope, const struct rotation *rotation, float *head, int dim,
                        const float *norm, float epsilon, float scale) {
    if (norm) rms_norm(head, head, norm, dim, epsilon, 0, dim);
    if (rope->halves) rotate_pairs(head, rope->pairs, 1, rope->pairs, rotation->cosines, rotation->sines);
    else rotate_pairs(head, rope->pairs, 2, 1, rotation->cosines, rotation->sines);
    for (int d = 0; scale != 1 && d < dim; d++) head[d] *= scale;
}

static void rotate_row(const void *context, int row) {
    const struct rotate_op *op = context;
    struct rotation rotation;
    find_rotation(&op->rope, &op->batch, row, &rotation);
    for (int h = 0; h < op->heads.runs; h++)
        rotate_head(&op->rope, &rotation, run_of(&op->heads, row, h), op->heads.width, op->norm, op->epsilon,
                    rotation.query_scale);
}

static bool run_rotate(struct device *device, const void *args) {
    pool_for(device->pool, *((const struct rotate_op *)args)->heads.rows, rotate_row, args);
    return true;
}

struct rope_job {
    const struct rope_store_op *op;
    int pieces;  // how many tasks share a row. Each takes some KV heads, with the query heads that share them
};

// How many heads of K and V follow Q's in a row.
INLINE int stored_heads(const struct cache *cache) { return cache->is_latent ? cache->kv_heads : 2 * cache->kv_heads; }

static void rope_store_piece(const void *context, int index) {
    const struct rope_job *job = context;
    const struct rope_store_op *op = job->op;
    const int row = index / job->pieces;
    const int piece = index % job->pieces;
    const int position = op->batch.positions[row];
    const int dim = op->cache.head_dim;
    const int kv_heads = op->cache.kv_heads;
    const int heads = op->qkv.width / dim - stored_heads(&op->cache);
    const int page = page_table_of(&op->batch, op->batch.owners[row])[position / PAGE_TOKENS];
    const int token = position % PAGE_TOKENS;
    float *q = op->qkv.data + (size_t)row * op->qkv.width;
    float *k = q + heads * dim;
    float *v = k + kv_heads * dim;

    struct rotation rotation;
    find_rotation(&op->rope, &op->batch, row, &rotation);

    const int first = share_start(kv_heads, job->pieces, piece);
    const int end = share_start(kv_heads, job->pieces, piece + 1);
    for (int h = share_start(heads, kv_heads, first); h < share_start(heads, kv_heads, end); h++)
        rotate_head(&op->rope, &rotation, q + h * dim, dim, op->q_norm, op->epsilon, rotation.query_scale);
    for (int h = first; h < end; h++) {
        rotate_head(&op->rope, &rotation, k + h * dim, dim, op->k_norm, op->epsilon, 1);
        store_kv(op->cache.keys, keys_of(&op->cache, page, h), dim, 1, token, k + h * dim, dim);
        if (op->cache.is_latent) continue;
        if (op->v_norm) rms_norm(v + h * dim, v + h * dim, op->v_norm, dim, op->epsilon, 0, dim);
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
    float *k = op->qkv.data + (size_t)(row + 1) * op->qkv.width - stored_heads(&op->cache) * dim;
    float *v = k + kv_heads * dim;
    for (int h = 0; h < kv_heads; h++) {
        load_kv(op->cache.keys, keys_of(&op->cache, page, h), dim, 1, token, k + h * dim, dim);
        if (op->cache.is_latent) continue;
        load_kv(op->cache.values, values_of(&op->cache, page, h), padded_dim(dim), 16, token, v + h * dim, dim);
    }
}

static bool run_fetch(struct device *device, const void *args) {
    const struct fetch_op *op = args;
    pool_for(device->pool, *op->qkv.rows, fetch_row, op);
    return true;
}
