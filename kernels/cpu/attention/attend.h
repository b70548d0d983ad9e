// Causal attention over paged K and V: runs the tasks and merges that plan.h lists.
#pragma once

#include "attention/split_tile.h"
#include "matmul/tiling.h"

INLINE struct query query_of(const struct attention *job, const struct block *block, int index, const float **head) {
    const struct attend_op *op = job->op;
    const int number = block->first + index, dim = op->cache.head_dim;
    const size_t row = block->rows[number / job->group], own_head = block->kv_head * job->group + number % job->group;
    const int position = op->batch.positions[row];
    *head = op->qkv.data + row * op->qkv.width + own_head * dim;
    return (struct query){
        horizon_of(op, position),
        position,
        .total = job->totals + (row * op->cache.kv_heads * job->group + own_head) * job->part_floats,
        .out = op->out.data + row * op->out.width + own_head * dim,
    };
}

INLINE bool sees_split(const struct query *query, int start) {
    return query->horizon < start + SPLIT_TOKENS && query->position >= start;
}

// Takes a query's result for the split at `start` into its total, and writes its output if that split is its last.
INLINE void merge_part(const struct attention *job, const struct query *query, int start, const float *part) {
    if (!sees_split(query, start)) return;
    const int dim = job->part_floats - PART_EXTRA;
    const bool is_first = query->horizon >= start, is_last = query->position < start + SPLIT_TOKENS;
    float *total = query->total;
    if (!is_first) {
        const float rise = part[dim + PART_MAX] - total[dim + PART_MAX];
        const vfloat lower = f_exp2(f_all(-fabsf(rise) * sharpness_of(job->op))), one = f_all(1.0f);
        const vfloat old_share = f_if_at_least(f_all(0.0f), f_all(rise), one, lower);
        const vfloat new_share = f_if_at_least(f_all(0.0f), f_all(rise), lower, one);
        for (int d = 0; d < dim; d += LANES)
            f_store(total + d, f_fma(f_load(total + d), old_share, f_mul(f_load(part + d), new_share)));
        total[dim + PART_SUM] = total[dim + PART_SUM] * f_first(old_share) + part[dim + PART_SUM] * f_first(new_share);
        total[dim + PART_MAX] = larger_float(part[dim + PART_MAX], total[dim + PART_MAX]);
    } else if (!is_last) {
        memcpy(total, part, job->part_floats * sizeof *part);
    }
    if (!is_last) return;
    const float *whole = is_first ? part : total, inverse = 1 / whole[dim + PART_SUM];
    for (int d = 0, head_dim = job->op->cache.head_dim; d < head_dim; d += LANES)
        f_store_some(query->out + d, head_dim - d, f_mul(f_load(whole + d), f_all(inverse)));
}

// All of a block's rows have the same pages in its splits, so those of its last row serve.
static void find_split(const struct attention *job, const struct block *block, int index, struct split *split) {
    const struct batch *batch = &job->op->batch;
    const int row = block->rows[(block->first + block->count - 1) / job->group];
    const int32_t *pages = pages_of(batch, batch->owners[row]);
    const int last_page = batch->positions[row] / PAGE_TOKENS;
    split->start = index * SPLIT_TOKENS;
    for (int p = 0; p < SPLIT_PAGES; p++)
        split->keys[p] = keys_of(&job->op->cache, pages[min_int(index * SPLIT_PAGES + p, last_page)], block->kv_head);
}

static void attend_split(const struct attention *job, const struct block *block, const struct query *queries,
                         const float *heads, const struct split *split, const struct split *next, float *parts) {
    _Alignas(CACHE_LINE) float own_parts[ATTENTION_TILE_ROWS * (MAX_HEAD_DIM + PART_EXTRA)];
    for (int q = 0, count; q < block->count; q += count) {
        count = next_tile_rows(block->count - q, ATTENTION_TILE_ROWS);
        int length = 0;  // of the positions that any of the tile's queries sees
        for (int i = q; i < q + count; i++)
            if (sees_split(&queries[i], split->start)) length = max_int(length, queries[i].position + 1 - split->start);
        if (!length) continue;
        float *results = parts ? parts + q * job->part_floats : own_parts;
        split_tile(count, job, queries + q, heads + q * MAX_HEAD_DIM, split, q + count == block->count ? next : NULL,
                   q == 0, min_int(length, SPLIT_TOKENS), results);
        for (int i = 0; !parts && i < count; i++)
            merge_part(job, &queries[q + i], split->start, results + i * job->part_floats);
    }
}

static void attend_task(const void *context, int index) {
    const struct attention *job = context;
    const struct block *block = &job->tasks[index];
    struct query queries[BLOCK_QUERIES];
    _Alignas(CACHE_LINE) float heads[BLOCK_QUERIES][MAX_HEAD_DIM];
    for (int q = 0; q < block->count; q++) {
        const float *head;
        queries[q] = query_of(job, block, q, &head);
        memcpy(heads[q], head, job->op->cache.head_dim * sizeof *head);
    }

    // The next task is likely this thread's too. Prefetching its keys keeps the memory bus always busy.
    const struct block *following = index + 1 < job->task_count ? block + 1 : block;
    struct split split, next;
    find_split(job, block, block->first_split, &next);
    float *parts = block->parts;
    for (int i = block->first_split; i < block->end_split; i++) {
        split = next;
        if (i + 1 < block->end_split) find_split(job, block, i + 1, &next);
        else find_split(job, following, following->first_split, &next);
        attend_split(job, block, queries, heads[0], &split, &next, parts);
        if (parts) parts += block->count * job->part_floats;
    }
}

static void merge_task(const void *context, int index) {
    const struct attention *job = context;
    const struct block *block = &job->merges[index / job->merge_width];
    const int q = index % job->merge_width;
    if (q >= block->count) return;
    const float *head, *part = block->parts + q * job->part_floats;
    const struct query query = query_of(job, block, q, &head);
    for (int i = block->first_split; i < block->end_split; i++) {
        const size_t offset = (size_t)(i - block->first_split) * block->count * job->part_floats;
        merge_part(job, &query, i * SPLIT_TOKENS, part + offset);
    }
}

static bool run_attend(struct device *device, const void *args) {
    struct attention job;
    if (!start_attention(&job, device, args)) return false;
    while (plan_round(&job)) {
        pool_for(device->pool, job.task_count, attend_task, &job);
        pool_for(device->pool, job.merge_count * job.merge_width, merge_task, &job);
    }
    return true;
}
