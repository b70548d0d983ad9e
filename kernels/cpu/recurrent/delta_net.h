// The gated delta rule, by the plain recurrence for prompts and single tokens alike, so that both round the same way.
//
// A head's state is a matrix [key dimension][value dimension], whose columns do not depend on one another. It is stored
// in blocks of 32 columns, so a state slot is [head][block][key dimension][32]. A block stays in the L1 cache while a
// sequence's rows go by, and each row takes one pass over it: that pass also starts the next row, by finding Sᵀk.
#pragma once

#include "recurrent/state.h"
#include "rows/activations.h"
#include "rows/columns.h"
#include "rows/norm.h"

enum { DELTA_COLUMNS = 32, DELTA_VECTORS = DELTA_COLUMNS / LANES, MAX_DELTA_HEAD_DIM = 256 };

struct delta_job {
    const struct delta_net_op *op;
    int rows;
    float *keys;   // [key head][row][k, q][head_dim], scaled to their lengths
    float *gates;  // [value head][row][decay, beta]
};

// A task of the pool: scales one row's q and k, and works out its gates.
static void prepare_delta_row(const void *context, int row) {
    const struct delta_job *job = context;
    const struct delta_net_op *op = job->op;
    const int dim = op->head_dim;
    for (int head = 0; head < op->key_heads; head++) {
        const float *q = op->qkv.data + (size_t)row * op->qkv.width + head * dim;
        const float *k = q + op->key_heads * dim;
        float *out = job->keys + ((size_t)head * job->rows + row) * 2 * dim;
        const float k_scale = inverse_rms(k, dim, 1e-6f / dim) / sqrtf(dim);
        const float q_scale = inverse_rms(q, dim, 1e-6f / dim) / dim;
        for (int i = 0; i < dim; i++) out[i] = k[i] * k_scale;
        for (int i = 0; i < dim; i++) out[dim + i] = q[i] * q_scale;
    }
    const float *b = run_of(&op->gates, row, 0);
    const float *a = b + op->value_heads;
    for (int head = 0; head < op->value_heads; head++) {
        float *gates = job->gates + ((size_t)head * job->rows + row) * 2;
        gates[0] = exp_of(op->decay_rates[head] * softplus_of(a[head] + op->decay_biases[head]));
        gates[1] = sigmoid_of(b[head]);
    }
}

// recalled = Sᵀk, for one block. Its first reader is this, so it prefetches what follows.
INLINE void recall_block(const float *block, const float *k, int dim, vfloat recalled[DELTA_VECTORS]) {
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) recalled[v] = f_all(0.0f);
    for (int i = 0; i < dim; i++, block += DELTA_COLUMNS) {
        prefetch(block, 2048, DELTA_COLUMNS * sizeof(float));
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++)
            recalled[v] = f_fma(f_load(block + v * LANES), f_all(k[i]), recalled[v]);
    }
}

// One row's pass over a block: to = decay · from + k correctionᵀ, and out = toᵀq. With a `next_k`, it also leaves
// toᵀ next_k in `recalled`, summed just as `recall_block` would.
INLINE void advance_block(float *to, const float *from, const float *k, const float *next_k, int dim, float decay,
                          const vfloat corrections[DELTA_VECTORS], vfloat recalled[DELTA_VECTORS], float *out) {
    const float *q = k + dim;
    vfloat outputs[DELTA_VECTORS];
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) outputs[v] = recalled[v] = f_all(0.0f);
    for (int i = 0; i < dim; i++, from += DELTA_COLUMNS, to += DELTA_COLUMNS) {
        if (!next_k) prefetch(from, sizeof(float) * dim * DELTA_COLUMNS, DELTA_COLUMNS * sizeof(float));
        const vfloat key = f_all(k[i]), query = f_all(q[i]), next_key = f_all(next_k ? next_k[i] : 0);
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            const vfloat value = f_fma(key, corrections[v], f_mul(f_load(from + v * LANES), f_all(decay)));
            f_store(to + v * LANES, value);
            outputs[v] = f_fma(value, query, outputs[v]);
            if (next_k) recalled[v] = f_fma(value, next_key, recalled[v]);
        }
    }
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) f_store(out + v * LANES, outputs[v]);
}

// A task of the pool: one block of one head, through all the rows of one sequence.
static void run_delta_block(const void *context, int index) {
    const struct delta_job *job = context;
    const struct delta_net_op *op = job->op;
    const int dim = op->head_dim;
    const int blocks = op->value_heads * dim / DELTA_COLUMNS;
    const int sequence = index / blocks;
    const int column = index % blocks * DELTA_COLUMNS;  // among those of all the value heads
    const int head = column / dim;
    const int key_head = op->tiles_key_heads ? head % op->key_heads : head / (op->value_heads / op->key_heads);
    const int first = op->batch.starts[sequence], end = op->batch.starts[sequence + 1];
    if (first == end) return;

    _Alignas(CACHE_LINE) float own[MAX_DELTA_HEAD_DIM * DELTA_COLUMNS];  // the state after a row that has no target
    const float *from = state_at(&op->state, op->batch.source_slots[sequence], (size_t)column * dim);
    if (!from) from = memset(own, 0, sizeof(float) * dim * DELTA_COLUMNS);
    const float *k = job->keys + ((size_t)key_head * job->rows + first) * 2 * dim;
    const float *gates = job->gates + ((size_t)head * job->rows + first) * 2;
    vfloat recalled[DELTA_VECTORS];
    recall_block(from, k, dim, recalled);

    for (int row = first; row < end; row++, k += 2 * dim, gates += 2) {
        const float *values = op->qkv.data + (size_t)row * op->qkv.width + 2 * op->key_heads * dim + column;
        float *out = op->out.data + (size_t)row * op->out.width + column;
        float *target = state_at(&op->state, op->batch.target_slots[row], (size_t)column * dim);
        float *to = target ? target : own;
        vfloat corrections[DELTA_VECTORS];
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++)
            corrections[v] = f_mul(f_fma(recalled[v], f_all(-gates[0]), f_load(values + v * LANES)), f_all(gates[1]));
        if (row + 1 < end) {
            prefetch(values, sizeof(float) * op->qkv.width, DELTA_COLUMNS * sizeof(float));
            prefetch(out, sizeof(float) * op->out.width, DELTA_COLUMNS * sizeof(float));
            advance_block(to, from, k, k + 2 * dim, dim, gates[0], corrections, recalled, out);
        } else {
            advance_block(to, from, k, NULL, dim, gates[0], corrections, recalled, out);
        }
        from = to;
    }
}

static bool run_delta_net(struct device *device, const void *args) {
    const struct delta_net_op *op = args;
    const int rows = *op->out.rows;
    enum { KEYS, GATES, PARTS };
    const size_t sizes[PARTS] = {
        [KEYS] = sizeof(float) * rows * op->key_heads * 2 * op->head_dim,
        [GATES] = sizeof(float) * rows * op->value_heads * 2,
    };
    void *parts[PARTS];
    if (!device_scratch(device, PARTS, sizes, parts)) return false;
    const struct delta_job job = {op, rows, parts[KEYS], parts[GATES]};
    pool_for(device->pool, rows, prepare_delta_row, &job);
    pool_for(device->pool, *op->batch.sequences * (op->out.width / DELTA_COLUMNS), run_delta_block, &job);
    return true;
}
