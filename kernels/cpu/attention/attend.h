// Attention over paged K and V: runs the tasks and merges that plan.h lists.
#pragma once

#include "attention/latent.h"
#include "attention/split_tile.h"
#include "matmul/tiling.h"

// Describes query `index` of a block, and points `head` at the query's values in Q.
INLINE struct query query_of(const struct attention_job *job, const struct query_block *block, int index,
                             const float **head) {
    const struct attend_op *op = job->op;
    const int number = block->first + index;
    const int dim = op->cache.head_dim;
    const size_t row = block->rows[number / job->group_size];
    const size_t query_head = block->kv_head * job->group_size + number % job->group_size;
    const int position = op->batch.positions[row];
    *head = op->qkv.data + row * op->qkv.width + query_head * dim;
    return (struct query){
        first_visible_position(op, position),
        last_visible_position(op, row),
        query_head,
        .total = job->totals + (row * op->cache.kv_heads * job->group_size + query_head) * job->partial_floats,
        .out = op->out.data + row * op->out.width + query_head * dim,
    };
}

INLINE bool sees_split(const struct query *query, int start) {
    return query->first_visible < start + SPLIT_TOKENS && query->last_visible >= start;
}

// What a query's output is multiplied by at the end: 1 over its softmax's sum, to which its head's sink is added.
INLINE float inverse_softmax_sum(const struct attend_op *op, const struct query *query, const float *extras) {
    if (!op->sinks) return 1 / extras[PARTIAL_SUM];
    const float excess = op->sinks[query->head] * 1.44269504f - extras[PARTIAL_MAX] * softmax_log2_scale(op);
    const float ratio = f_first(f_exp2(f_all(-fabsf(excess))));
    return excess > 0 ? ratio / (extras[PARTIAL_SUM] * ratio + 1) : 1 / (extras[PARTIAL_SUM] + ratio);
}

// Merges a query's partial for the split at `start` into its total. At the query's last split, it writes the output.
INLINE void merge_partial(const struct attention_job *job, const struct query *query, int start, const float *partial) {
    if (!sees_split(query, start)) return;
    const int dim = job->partial_floats - PARTIAL_EXTRA;
    const bool is_first = query->first_visible >= start;
    const bool is_last = query->last_visible < start + SPLIT_TOKENS;
    float *total = query->total;
    if (!is_first) {
        const float max_increase = partial[dim + PARTIAL_MAX] - total[dim + PARTIAL_MAX];
        const vfloat rescale = f_exp2(f_all(-fabsf(max_increase) * softmax_log2_scale(job->op)));
        const vfloat one = f_all(1.0f);
        const vfloat total_factor = f_if_at_least(f_all(0.0f), f_all(max_increase), one, rescale);
        const vfloat partial_factor = f_if_at_least(f_all(0.0f), f_all(max_increase), rescale, one);
        for (int d = 0; d < dim; d += LANES)
            f_store(total + d, f_fma(f_load(total + d), total_factor, f_mul(f_load(partial + d), partial_factor)));
        total[dim + PARTIAL_SUM] =
            total[dim + PARTIAL_SUM] * f_first(total_factor) + partial[dim + PARTIAL_SUM] * f_first(partial_factor);
        total[dim + PARTIAL_MAX] = larger_float(partial[dim + PARTIAL_MAX], total[dim + PARTIAL_MAX]);
    } else if (!is_last) {
        memcpy(total, partial, job->partial_floats * sizeof *partial);
    }
    if (!is_last) return;
    const float *result = is_first ? partial : total;
    const float inverse = inverse_softmax_sum(job->op, query, result + dim);
    for (int d = 0, head_dim = job->op->cache.head_dim; d < head_dim; d += LANES)
        f_store_some(query->out + d, head_dim - d, f_mul(f_load(result + d), f_all(inverse)));
}

// Looks up the pages of a split. All of a block's rows share the pages of its splits, so the last row's page table
// serves for all. A page behind every row's window may have been freed, so its entry is not followed.
static void find_split(const struct attention_job *job, const struct query_block *block, int index,
                       struct split *split) {
    const struct attend_op *op = job->op;
    const int32_t *first_row = block->rows + block->first / job->group_size;
    const int32_t *last_row = block->rows + (block->first + block->count - 1) / job->group_size;
    const int32_t *pages = page_table_of(&op->batch, op->batch.owners[*last_row]);
    const int last_page = last_visible_position(op, *last_row) / PAGE_TOKENS;
    int first_page = op->window ? last_page : 0;
    for (const int32_t *row = first_row; first_page && row <= last_row; row++)
        first_page = min_int(first_page, first_visible_position(op, op->batch.positions[*row]) / PAGE_TOKENS);
    split->start = index * SPLIT_TOKENS;
    for (int p = 0; p < SPLIT_PAGES; p++) {
        const int page = pages[min_int(max_int(index * SPLIT_PAGES + p, first_page), last_page)];
        split->keys[p] = keys_of(&op->cache, page, block->kv_head);
        split->values[p] = values_of(&op->cache, page, block->kv_head);
    }
}

// Gives a split of a latent cache its values, in `room`. A page that is repeated is rearranged once.
static void add_latent_values(const struct cache *cache, struct split *split, uint8_t room[][MAX_VALUE_PAGE_BYTES]) {
    for (int p = 0; p < SPLIT_PAGES; p++) {
        const bool is_repeated = p && split->keys[p] == split->keys[p - 1];
        split->values[p] = is_repeated ? split->values[p - 1] : room[p];
        if (!is_repeated) keys_as_values(cache, room[p], split->keys[p]);
    }
}

// Runs a block's queries over one split, a tile at a time. The results go to `partials`, or if that is NULL, are merged
// at once.
static void attend_split(const struct attention_job *job, const struct query_block *block, const struct query *queries,
                         const float *heads, const struct split *split, const struct split *next, float *partials) {
    _Alignas(CACHE_LINE) float own_partials[ATTENTION_TILE_ROWS * (MAX_HEAD_DIM + PARTIAL_EXTRA)];
    for (int q = 0, count; q < block->count; q += count) {
        count = next_tile_rows(block->count - q, ATTENTION_TILE_ROWS);
        int length = 0;  // of the positions that any of the tile's queries sees
        for (int i = q; i < q + count; i++)
            if (sees_split(&queries[i], split->start))
                length = max_int(length, queries[i].last_visible + 1 - split->start);
        if (!length) continue;
        float *results = partials ? partials + q * job->partial_floats : own_partials;
        split_tile(count, job, queries + q, heads + q * MAX_HEAD_DIM, split, q + count == block->count ? next : NULL,
                   q == 0, min_int(length, SPLIT_TOKENS), results);
        for (int i = 0; !partials && i < count; i++)
            merge_partial(job, &queries[q + i], split->start, results + i * job->partial_floats);
    }
}

// A task of the pool: one block, over its range of splits.
static void attend_task(const void *context, int index) {
    const struct attention_job *job = context;
    const struct query_block *block = &job->tasks[index];
    struct query queries[BLOCK_QUERIES];
    _Alignas(CACHE_LINE) float heads[BLOCK_QUERIES][MAX_HEAD_DIM];
    _Alignas(CACHE_LINE) uint8_t latent_values[SPLIT_PAGES][MAX_VALUE_PAGE_BYTES];
    for (int q = 0; q < block->count; q++) {
        const float *head;
        queries[q] = query_of(job, block, q, &head);
        memcpy(heads[q], head, job->op->cache.head_dim * sizeof *head);
    }

    // The next task is likely this thread's too. Prefetching its keys keeps the memory bus always busy.
    const struct query_block *following = index + 1 < job->task_count ? block + 1 : block;
    struct split split, next;
    find_split(job, block, block->first_split, &next);
    float *partials = block->partials;
    for (int i = block->first_split; i < block->end_split; i++) {
        split = next;
        if (i + 1 < block->end_split) find_split(job, block, i + 1, &next);
        else find_split(job, following, following->first_split, &next);
        if (job->op->cache.is_latent) add_latent_values(&job->op->cache, &split, latent_values);
        attend_split(job, block, queries, heads[0], &split, &next, partials);
        if (partials) partials += block->count * job->partial_floats;
    }
}

// A task of the pool: merges one query's partial results, in order.
static void merge_task(const void *context, int index) {
    const struct attention_job *job = context;
    const struct query_block *block = &job->merges[index / job->max_merge_queries];
    const int q = index % job->max_merge_queries;
    if (q >= block->count) return;
    const float *head;
    const float *partial = block->partials + q * job->partial_floats;
    const struct query query = query_of(job, block, q, &head);
    for (int i = block->first_split; i < block->end_split; i++) {
        const size_t offset = (size_t)(i - block->first_split) * block->count * job->partial_floats;
        merge_partial(job, &query, i * SPLIT_TOKENS, partial + offset);
    }
}

static bool run_attend(struct device *device, const void *args) {
    struct attention_job job;
    if (!start_attention(&job, device, args)) return false;
    while (plan_round(&job)) {
        pool_for(device->pool, job.task_count, attend_task, &job);
        pool_for(device->pool, job.merge_count * job.max_merge_queries, merge_task, &job);
    }
    return true;
}
