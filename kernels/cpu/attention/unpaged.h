// Attention among the rows of one step, with no cache.
//
// A task takes one head of a block of one sequence's queries, and goes through that sequence's keys a block at a time,
// with a running softmax. Queries lie across the lanes, so scores are [key][query] and outputs are [dim][query]. Keys
// and values then need no transposing, and the softmax sums nothing across lanes, so every instruction set gives the
// same bits.
//
// With `uses_int16`, both products are in 16-bit integers. A first loop then rounds the keys and values for all tasks.
#pragma once

#include <float.h>

#include "attention/cache.h"
#include "matmul/float_tile.h"
#include "matmul/tiling.h"
#include "matmul/int16_tile.h"
#include "runtime/device.h"
#include "simd/vector_math.h"

// A group is the queries that fill a tile's vectors. Blocks of both kinds are counted from their sequence's first row.
enum { GROUP_VECTORS = 2, GROUP_QUERIES = GROUP_VECTORS * LANES, TASK_QUERIES = 128, BLOCK_KEYS = 128 };
_Static_assert((int)GROUP_QUERIES == STRIP_ROWS && TASK_QUERIES == BLOCK_KEYS, "the int16 path relies on these");

struct unpaged_job {
    const struct attend_unpaged_op *op;
    int heads, max_blocks;  // the blocks of queries in the longest sequence
    int kv_heads;
    // [sequence][max_blocks][kv_heads] an `int16_row` for each key, and then for each dimension of values
    uint8_t *int16_kv;
};

// A group of queries and its running softmax. Scores are exponents of 2, since the queries hold the scale over ln 2.
struct query_group {
    int first;                                           // the position of its first query
    float *queries, *outputs;                            // [dim][GROUP_QUERIES]
    vfloat largest[GROUP_VECTORS], sums[GROUP_VECTORS];  // of the scores so far, and of their weights
};

// Some keys and their values, each [count][dim].
struct key_block {
    int first, count;
    const float *keys, *values;
};

INLINE size_t int16_keys_bytes(int dim) { return BLOCK_KEYS * int16_row_bytes(dim); }
INLINE size_t int16_block_bytes(int dim) { return int16_keys_bytes(dim) + dim * int16_row_bytes(BLOCK_KEYS); }

// out[r] = factors * out[r] + the sum over k of x[r * row_stride + k * term_stride] * columns[k]. `out` and `columns`
// are [][GROUP_QUERIES], and with no `factors` the first term is left out.
INLINE void group_tile(int rows, int vectors, float *out, const vfloat *factors, const float *x, size_t row_stride,
                       size_t term_stride, const float *columns, int terms) {
    vfloat sums[FLOAT_TILE_ROWS * GROUP_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r * vectors + v] = factors ? f_mul(factors[v], f_load(out + r * GROUP_QUERIES + v * LANES)) : f_all(0);
    NO_UNROLL for (int k = 0; k < terms; k++, x += term_stride, columns += GROUP_QUERIES) {
        vfloat column[GROUP_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) column[v] = f_load(columns + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            const vfloat factor = f_all(x[r * row_stride]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r * vectors + v] = f_fma(factor, column[v], sums[r * vectors + v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) f_store(out + r * GROUP_QUERIES + v * LANES, sums[r * vectors + v]);
}

// `group_tile` for any number of rows.
INLINE void group_product(int rows, int vectors, float *out, const vfloat *factors, const float *x, size_t row_stride,
                          size_t term_stride, const float *columns, int terms) {
    for (int r = 0, count; r < rows; r += count) {
        count = next_tile_rows(rows - r, FLOAT_TILE_ROWS);
        WITH_CONSTANT_ROWS(count, FLOAT_TILE_ROWS,
                           group_tile(ROWS, vectors, out + r * GROUP_QUERIES, factors, x + r * row_stride, row_stride,
                                      term_stride, columns, terms))
    }
}

// Hides from each query the keys that it does not see.
static void mask_group(const struct attend_unpaged_op *op, int first_query, const struct key_block *block,
                       float scores[][GROUP_QUERIES]) {
    for (int k = 0; k < block->count; k++)
        for (int q = 0; q < GROUP_QUERIES; q++) {
            const int ahead = block->first + k - (first_query + q);
            const bool is_too_far = op->window && max_int(ahead, -ahead) >= op->window;
            if (is_too_far || (op->is_causal && ahead > 0)) scores[k][q] = -INFINITY;
        }
}

// Adds `count` keys to a group's softmax. Their scores become weights, and `rescales` the factors of earlier weights.
INLINE void add_to_softmax(int vectors, struct query_group *group, float scores[][GROUP_QUERIES], int count,
                           vfloat rescales[]) {
    vfloat largest[GROUP_VECTORS], sums[GROUP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) largest[v] = group->largest[v];
    for (int k = 0; k < count; k++)
        UNROLL for (int v = 0; v < vectors; v++) largest[v] = f_max(f_load(scores[k] + v * LANES), largest[v]);
    UNROLL for (int v = 0; v < vectors; v++) {
        rescales[v] = f_exp2(f_sub(group->largest[v], largest[v]));
        sums[v] = f_mul(group->sums[v], rescales[v]);
    }
    for (int k = 0; k < count; k++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const vfloat weights = f_exp2(f_sub(f_load(scores[k] + v * LANES), largest[v]));
            f_store(scores[k] + v * LANES, weights);
            sums[v] = f_add(sums[v], weights);
        }
    UNROLL for (int v = 0; v < vectors; v++) {
        group->largest[v] = largest[v];
        group->sums[v] = sums[v];
    }
}

// Adds a block of keys to the softmax and the outputs of a group's first `vectors` vectors of queries.
INLINE void attend_group(int vectors, const struct attend_unpaged_op *op, struct query_group *group,
                         const struct key_block *block) {
    const int dim = op->head_dim, count = block->count;
    _Alignas(CACHE_LINE) float scores[BLOCK_KEYS][GROUP_QUERIES];
    group_product(count, vectors, (float *)scores, NULL, block->keys, dim, 1, group->queries, dim);
    if (op->is_causal || op->window) mask_group(op, group->first, block, scores);
    vfloat rescales[GROUP_VECTORS];
    add_to_softmax(vectors, group, scores, count, rescales);
    group_product(dim, vectors, group->outputs, rescales, block->values, 1, dim, (float *)scores, count);
}

// As `attend_group`, for rounded queries and a block of `count` rounded keys and values.
NOT_INLINE void attend_group_in_int16(int dim, struct query_group *group, const struct int16_strip *queries,
                                      const uint8_t *block, int count) {
    _Alignas(CACHE_LINE) float scores[BLOCK_KEYS][GROUP_QUERIES];
    int16_product(count, queries, block, int16_row_bytes(dim), dim, (float *)scores, false);
    vfloat rescales[GROUP_VECTORS];
    add_to_softmax(GROUP_VECTORS, group, scores, count, rescales);
    for (int d = 0; d < dim; d++)
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
            float *outputs = group->outputs + d * GROUP_QUERIES + v * LANES;
            f_store(outputs, f_mul(rescales[v], f_load(outputs)));
        }
    struct int16_strip weights;
    round_strip(F32, scores, count, &weights);
    const uint8_t *values = block + int16_keys_bytes(dim);
    int16_product(dim, &weights, values, int16_row_bytes(BLOCK_KEYS), count, group->outputs, true);
}

// Starts a group's softmax, and takes its `count` queries from rows of `stride` floats. Its other lanes get zeros.
static void start_group(const struct attend_unpaged_op *op, struct query_group *group, const float *queries,
                        size_t stride, int count) {
    const int dim = op->head_dim;
    const float log2_scale = op->scale * 1.44269504f;
    if (count < GROUP_QUERIES) memset(group->queries, 0, sizeof(float) * dim * GROUP_QUERIES);
    for (int q = 0; q < count; q++)
        for (int d = 0; d < dim; d++) group->queries[d * GROUP_QUERIES + q] = queries[q * stride + d] * log2_scale;
    memset(group->outputs, 0, sizeof(float) * dim * GROUP_QUERIES);
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
        group->largest[v] = f_all(-FLT_MAX);
        group->sums[v] = f_all(0.0f);
    }
}

// Divides a group's outputs by their sums, and writes `count` of them to rows of `stride` floats.
static void finish_group(const struct query_group *group, int dim, float *out, size_t stride, int count) {
    for (int v = 0; v * LANES < count; v++) {
        const vfloat inverse = f_div(f_all(1.0f), group->sums[v]);
        for (int d = 0; d < dim; d++) {
            float *lanes = group->outputs + d * GROUP_QUERIES + v * LANES;
            f_store(lanes, f_mul(f_load(lanes), inverse));
        }
    }
    for (int q = 0; q < count; q++)
        for (int d = 0; d < dim; d++) out[q * stride + d] = group->outputs[d * GROUP_QUERIES + q];
}

// Copies one head of `count` rows together. Whole rows apart, they would fall into the same few sets of the L1 cache.
INLINE void copy_heads(float *out, const float *heads, size_t stride, int dim, int count) {
    for (int row = 0; row < count; row++, out += dim, heads += stride)
        for (int d = 0; d < dim; d += LANES) f_store_some(out + d, dim - d, f_load_some(heads + d, dim - d, 0));
}

// A task of the first loop: rounds one head of one block of keys and values to int16.
static void round_key_block(const void *context, int index) {
    const struct unpaged_job *job = context;
    const struct attend_unpaged_op *op = job->op;
    const int sequence = index / job->kv_heads / job->max_blocks;
    const int first_row = op->batch.starts[sequence] + index / job->kv_heads % job->max_blocks * BLOCK_KEYS;
    const int count = min_int(BLOCK_KEYS, op->batch.starts[sequence + 1] - first_row);
    if (count <= 0) return;

    const int dim = op->head_dim;
    const size_t stride = op->qkv.width;
    const float *keys = op->qkv.data + first_row * stride + op->out.width + index % job->kv_heads * dim;
    const float *values = keys + job->kv_heads * dim;
    uint8_t *out = job->int16_kv + index * int16_block_bytes(dim);
    float transposed[MAX_INT16_TERMS][BLOCK_KEYS + LANES];  // The padding spreads a key's values over the cache's sets.
    for (int k = 0; k < count; k++) {
        round_row(keys + k * stride, dim, (struct int16_row *)(out + k * int16_row_bytes(dim)));
        for (int d = 0; d < dim; d++) transposed[d][k] = values[k * stride + d];
    }
    out += int16_keys_bytes(dim);
    for (int d = 0; d < dim; d++, out += int16_row_bytes(BLOCK_KEYS))
        round_row(transposed[d], count, (struct int16_row *)out);
}

// Takes a task's groups through all of a sequence's `length` keys, of which `int16_kv` has the first block.
NOT_INLINE void attend_in_int16(const struct unpaged_job *job, struct query_group groups[], int group_count,
                                const uint8_t *int16_kv, int length) {
    const int dim = job->op->head_dim;
    struct int16_strip queries[TASK_QUERIES / GROUP_QUERIES];
    for (int g = 0; g < group_count; g++) round_strip(F32, groups[g].queries, dim, &queries[g]);
    for (int first = 0; first < length; first += BLOCK_KEYS) {
        const uint8_t *block = int16_kv + first / BLOCK_KEYS * job->kv_heads * int16_block_bytes(dim);
        for (int g = 0; g < group_count; g++)
            attend_group_in_int16(dim, &groups[g], &queries[g], block, min_int(BLOCK_KEYS, length - first));
    }
}

// Takes a task's groups through the keys that they see. `keys` has the head's first, and `space` has room for a block.
INLINE void attend_in_floats(const struct unpaged_job *job, struct query_group groups[], int group_count,
                             const float *keys, int length, float *space) {
    const struct attend_unpaged_op *op = job->op;
    const int dim = op->head_dim, kv_width = job->kv_heads * dim;
    const size_t stride = op->qkv.width;
    const int first_query = groups[0].first;
    const int query_count = min_int(TASK_QUERIES, length - first_query);
    float *block_keys = space, *block_values = space + BLOCK_KEYS * dim;
    const int reach = op->window ? min_int(op->window, length) : length;  // Only nearer keys are seen.
    const int end_key = min_int(length, first_query + query_count + (op->is_causal ? 0 : reach - 1));
    const int first_key = max_int(0, first_query + 1 - reach) / BLOCK_KEYS * BLOCK_KEYS;
    for (int first = first_key; first < end_key; first += BLOCK_KEYS) {
        const struct key_block block = {first, min_int(BLOCK_KEYS, end_key - first), block_keys, block_values};
        copy_heads(block_keys, keys + first * stride, stride, dim, block.count);
        copy_heads(block_values, keys + first * stride + kv_width, stride, dim, block.count);
        for (int g = 0; g < group_count; g++) {
            if (length - groups[g].first <= LANES) attend_group(1, op, &groups[g], &block);
            else attend_group(GROUP_VECTORS, op, &groups[g], &block);
        }
    }
}

// A task of the pool: one head of one block of queries.
static void attend_unpaged_block(const void *context, int index) {
    const struct unpaged_job *job = context;
    const struct attend_unpaged_op *op = job->op;
    const int head = index % job->heads;
    const int first_query = index / job->heads % job->max_blocks * TASK_QUERIES;
    const int sequence = index / job->heads / job->max_blocks;
    const int first_row = op->batch.starts[sequence];
    const int length = op->batch.starts[sequence + 1] - first_row;
    if (first_query >= length) return;

    const int dim = op->head_dim;
    const int query_count = min_int(TASK_QUERIES, length - first_query);
    const int group_count = divide_up(query_count, GROUP_QUERIES);
    const size_t stride = op->qkv.width;
    const float *rows = op->qkv.data + first_row * stride;
    const int kv_head = head / (job->heads / job->kv_heads);

    // Only as much of this is touched as `dim` needs.
    _Alignas(CACHE_LINE) float space[2 * (TASK_QUERIES + BLOCK_KEYS) * MAX_HEAD_DIM];
    struct query_group groups[TASK_QUERIES / GROUP_QUERIES];
    for (int g = 0; g < group_count; g++) {
        struct query_group *group = &groups[g];
        group->first = first_query + g * GROUP_QUERIES;
        group->queries = space + 2 * g * GROUP_QUERIES * dim;
        group->outputs = group->queries + GROUP_QUERIES * dim;
        start_group(op, group, rows + group->first * stride + head * dim, stride,
                    min_int(GROUP_QUERIES, length - group->first));
    }

    if (job->int16_kv) {
        const size_t first_block = (size_t)sequence * job->max_blocks * job->kv_heads + kv_head;
        attend_in_int16(job, groups, group_count, job->int16_kv + first_block * int16_block_bytes(dim), length);
    } else {
        const float *keys = rows + op->out.width + kv_head * dim;
        attend_in_floats(job, groups, group_count, keys, length, space + 2 * TASK_QUERIES * dim);
    }

    for (int g = 0; g < group_count; g++) {
        float *out = op->out.data + (size_t)(first_row + groups[g].first) * op->out.width + head * dim;
        finish_group(&groups[g], dim, out, op->out.width, min_int(GROUP_QUERIES, length - groups[g].first));
    }
}

static bool run_attend_unpaged(struct device *device, const void *args) {
    const struct attend_unpaged_op *op = args;
    const int kv_heads = (op->qkv.width - op->out.width) / 2 / op->head_dim;
    struct unpaged_job job = {op, op->out.width / op->head_dim, .kv_heads = kv_heads};
    const int sequences = *op->batch.sequences;
    const int32_t *starts = op->batch.starts;
    for (int s = 0; s < sequences; s++)
        job.max_blocks = max_int(job.max_blocks, divide_up(starts[s + 1] - starts[s], TASK_QUERIES));
    if (op->uses_int16 && !op->is_causal && !op->window && op->head_dim <= MAX_INT16_TERMS) {
        const int blocks = sequences * job.max_blocks * kv_heads;
        void *int16_kv;
        if (!device_scratch(device, 1, &(size_t){blocks * int16_block_bytes(op->head_dim)}, &int16_kv)) return false;
        job.int16_kv = int16_kv;
        pool_for(device->pool, blocks, round_key_block, &job);
    }
    pool_for(device->pool, sequences * job.max_blocks * job.heads, attend_unpaged_block, &job);
    return true;
}
