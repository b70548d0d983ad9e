// Causal attention over paged K and V.
//
// A query is one head of one row. The queries of a sequence that share a KV head are taken in blocks, so that a page
// is read once for all of them. Positions are split every 128: a query gets a softmax and an output for each split
// alone, and these are merged in order. So its bits are the same whether one thread does all of its splits, as for
// a prompt, or many threads do one each, as for a lone user's next token. Splits before a window are not read.
#pragma once

#include "attention/cache.h"
#include "matmul/float_tile.h"
#include "simd/vector_math.h"

enum { SPLIT_TOKENS = 128, BLOCK_QUERIES = 48, MAX_SHARED_QUERIES = 16 };

// A query's result over some positions is padded_dim values, not yet divided by their weights' sum, and then these.
enum { PART_MAX, PART_SUM, PART_EXTRA = 8 };

struct block {
    int sequence, kv_head;
    int first, count;  // of queries, numbered by row and then by head within the group
    int split;         // the one that this task does, or -1 for all
    float *parts;      // [count] results for that split. The block's next split follows them
};

struct attention {
    const struct attend_op *op;
    int group, part_floats;
    float sharpness;  // what the softmax multiplies scores by: the scale, or the cap once they are through tanh
    struct block *tasks, *merges, *tasks_end;
};

// The keys of the split that a thread will likely do next. Fetching them beside the values keeps the bus always busy.
struct upcoming {
    const int32_t *pages;  // NULL for none
    int last_page, kv_head;
};

INLINE int position_of(const struct attention *job, int query) { return job->op->batch.positions[query / job->group]; }

// The first position that a query sees.
INLINE int horizon_of(const struct attention *job, int query) {
    return job->op->window ? max_int(0, position_of(job, query) + 1 - job->op->window) : 0;
}

INLINE int first_split(const struct attention *job, int query) { return horizon_of(job, query) / SPLIT_TOKENS; }
INLINE int last_split(const struct attention *job, int query) { return position_of(job, query) / SPLIT_TOKENS; }

INLINE float *head_of(const struct attention *job, const struct buffer *buffer, const struct block *block, int query) {
    const int head = block->kv_head * job->group + query % job->group;
    return buffer->data + (size_t)(query / job->group) * buffer->width + head * job->op->cache.head_dim;
}

// Turns the scores from `from` to `seen` into weights, and the others up to `length` into zeros.
static void weigh(const struct attention *job, float *scores, int from, int seen, int length, float *extra) {
    const float scale = job->sharpness;
    for (int i = 0; job->op->cap && i < length; i += 8)
        f_store(scores + i, f_tanh(f_mul(f_load(scores + i), f_all(job->op->scale / job->op->cap))));
    for (int i = 0; i < min_int(from, length); i++) scores[i] = -INFINITY;
    for (int i = seen; i < divide_up(length, 8) * 8; i++) scores[i] = -INFINITY;
    vfloat maxima = f_all(-INFINITY), sums = f_all(0.0f);
    for (int i = 0; i < length; i += 8) maxima = f_max(f_load(scores + i), maxima);
    extra[PART_MAX] = f_largest(maxima);
    for (int i = 0; i < length; i += 8) {
        vfloat weights = f_exp(f_mul(f_sub(f_load(scores + i), f_all(extra[PART_MAX])), f_all(scale)));
        f_store(scores + i, weights);
        sums = f_add(sums, weights);
    }
    extra[PART_SUM] = f_sum(sums);
}

// The scores of a page's keys. `ahead` is fetched meanwhile, if set.
INLINE void score_page(int count, vfloat sums[][2], const float *const queries[], const struct cache *cache,
                       uint8_t *keys, const uint8_t *ahead) {
    const int dim = cache->head_dim;
    clear_sums(count, sums);
    if (cache->keys == F16) {
        float_tile(count, sums, queries, 0, F16, keys, dim, ahead);
        return;
    }
    for (int d = 0; d < dim; d += SCALE_DIMS) {
        vfloat some[FLOAT_TILE_ROWS][2];
        clear_sums(count, some);
        float_tile(count, some, queries, d, Q8_0, keys + d * PAGE_TOKENS, min_int(SCALE_DIMS, dim - d),
                   ahead ? ahead + d * PAGE_TOKENS : NULL);
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int half = 0; half < 2; half++)
                sums[q][half] = f_fma(some[q][half], f_load_half(scales_of(keys, dim, d) + 8 * half), sums[q][half]);
    }
}

// Adds dimensions d to d + 15 of a page's first `tokens` values, each times weights[q][first + token].
INLINE void add_values(int count, vfloat sums[][2], const float *const weights[], int first, const struct cache *cache,
                       uint8_t *values, int d, int tokens, const uint8_t *ahead) {
    if (cache->values == F16) {
        float_tile(count, sums, weights, first, F16, values + 2 * d * PAGE_TOKENS, tokens,
                   ahead ? ahead + 2 * d * PAGE_TOKENS : NULL);
        return;
    }
    const uint16_t *scales = scales_of(values, padded_dim(cache->head_dim), d);
    float scaled[FLOAT_TILE_ROWS][PAGE_TOKENS];
    const float *rows[FLOAT_TILE_ROWS];
    UNROLL for (int q = 0; q < count; q++) {
        rows[q] = scaled[q];
        UNROLL for (int i = 0; i < PAGE_TOKENS; i += 8)
            f_store(scaled[q] + i, f_mul(f_load(weights[q] + first + i), f_load_half(scales + i)));
    }
    float_tile(count, sums, rows, 0, Q8_0, values + d * PAGE_TOKENS, tokens, NULL);
}

// The results of `count` queries for one split. The first tile to read a split fetches its pages ahead.
INLINE void attend_tile(int count, const struct attention *job, const struct block *block, int first, int split,
                        float *parts, struct upcoming next) {
    const struct cache *cache = &job->op->cache;
    const int dim = cache->head_dim, start = split * SPLIT_TOKENS, head = block->kv_head;
    const int length = min_int(SPLIT_TOKENS, position_of(job, first + count - 1) + 1 - start);
    const int32_t *pages = pages_of(&job->op->batch, block->sequence) + start / PAGE_TOKENS;
    const int page_count = divide_up(length, PAGE_TOKENS);
    const int last_page = (position_of(job, first + count - 1) - start) / PAGE_TOKENS;

    float scores[FLOAT_TILE_ROWS][SPLIT_TOKENS];
    const float *queries[FLOAT_TILE_ROWS], *weights[FLOAT_TILE_ROWS];
    vfloat sums[FLOAT_TILE_ROWS][2];
    UNROLL for (int q = 0; q < count; q++) {
        queries[q] = head_of(job, &job->op->qkv, block, first + q);
        weights[q] = scores[q];
    }

    for (int p = 0; p < page_count; p++) {
        uint8_t *keys = keys_of(cache, pages[p], head);
        if (first == block->first) {
            for (int line = side_bytes(cache->keys, dim); line < head_bytes(cache); line += CACHE_LINE)
                prefetch(keys, line, 1);
            score_page(count, sums, queries, cache, keys, keys_of(cache, pages[min_int(p + 1, last_page)], head));
        } else {
            score_page(count, sums, queries, cache, keys, NULL);
        }
        UNROLL for (int q = 0; q < count; q++) {
            f_store(scores[q] + p * PAGE_TOKENS, sums[q][0]);
            f_store(scores[q] + p * PAGE_TOKENS + 8, sums[q][1]);
        }
    }
    for (int q = 0; q < count; q++)
        weigh(job, scores[q], horizon_of(job, first + q) - start, max_int(0, position_of(job, first + q) + 1 - start),
              length, parts + q * job->part_floats + padded_dim(dim));
    for (int d = 0; d < dim; d += 16) {
        clear_sums(count, sums);
        for (int p = 0; p < page_count; p++) {
            uint8_t *values = values_of(cache, pages[p], head);
            const int tokens = min_int(PAGE_TOKENS, length - p * PAGE_TOKENS);
            if (next.pages && cache->keys == F16)
                add_values(count, sums, weights, p * PAGE_TOKENS, cache, values, d, tokens,
                           keys_of(cache, next.pages[min_int(p, next.last_page)], next.kv_head));
            else add_values(count, sums, weights, p * PAGE_TOKENS, cache, values, d, tokens, NULL);
        }
        UNROLL for (int q = 0; q < count; q++) {
            f_store(parts + q * job->part_floats + d, sums[q][0]);
            f_store(parts + q * job->part_floats + d + 8, sums[q][1]);
        }
    }
}

static struct upcoming upcoming_after(const struct attention *job, const struct block *block, int split) {
    if (block->split >= 0 || ++split > last_split(job, block->first + block->count - 1)) {
        if (++block == job->tasks_end) return (struct upcoming){0};
        split = block->split >= 0 ? block->split : first_split(job, block->first);
    }
    const int start = split * SPLIT_TOKENS, last = position_of(job, block->first + block->count - 1);
    return (struct upcoming){pages_of(&job->op->batch, block->sequence) + start / PAGE_TOKENS,
                             (last - start) / PAGE_TOKENS, block->kv_head};
}

// Writes parts[q] for each of the block's queries that reaches the split.
static void attend_split(const struct attention *job, const struct block *block, int split, float *parts) {
    for (int q = 0, count; q < block->count; q += count) {
        count = next_tile_rows(block->count - q);
        if (last_split(job, block->first + q + count - 1) < split || first_split(job, block->first + q) > split)
            continue;
        const struct upcoming next = q + count == block->count ? upcoming_after(job, block, split) : (struct upcoming){0};
        switch (count) {
#define ATTEND_TILE(n) \
    case n: attend_tile(n, job, block, block->first + q, split, parts + q * job->part_floats, next); break;
            EACH_FLOAT_TILE(ATTEND_TILE)
        }
    }
}

static void merge_split(const struct attention *job, const struct block *block, int split, float *totals,
                        const float *parts) {
    const int dim = job->part_floats - PART_EXTRA;
    for (int q = 0; q < block->count; q++, totals += job->part_floats, parts += job->part_floats) {
        const int first = first_split(job, block->first + q);
        if (split == first) memcpy(totals, parts, job->part_floats * sizeof *parts);
        if (split <= first || split > last_split(job, block->first + q)) continue;
        const float rise = parts[dim + PART_MAX] - totals[dim + PART_MAX],
                    lower = exp_of(-fabsf(rise) * job->sharpness);
        const float old_share = rise > 0 ? lower : 1, new_share = rise > 0 ? 1 : lower;
        for (int d = 0; d < dim; d += 8)
            f_store(totals + d,
                    f_fma(f_load(totals + d), f_all(old_share), f_mul(f_load(parts + d), f_all(new_share))));
        totals[dim + PART_SUM] = totals[dim + PART_SUM] * old_share + parts[dim + PART_SUM] * new_share;
        if (rise > 0) totals[dim + PART_MAX] = parts[dim + PART_MAX];
    }
}

static void write_block(const struct attention *job, const struct block *block, const float *totals) {
    for (int q = 0; q < block->count; q++, totals += job->part_floats) {
        float *out = head_of(job, &job->op->out, block, block->first + q);
        const float inverse = 1 / totals[job->part_floats - PART_EXTRA + PART_SUM];
        for (int d = 0, dim = job->op->cache.head_dim; d < dim; d += 8)
            f_store_some(out + d, dim - d, f_mul(f_load(totals + d), f_all(inverse)));
    }
}

INLINE int splits_of(const struct attention *job, const struct block *block) {
    return last_split(job, block->first + block->count - 1) + 1 - first_split(job, block->first);
}

static void attend_task(const void *context, int index) {
    const struct attention *job = context;
    const struct block *block = &job->tasks[index];
    if (block->split >= 0) {
        attend_split(job, block, block->split, block->parts);
        return;
    }
    _Alignas(CACHE_LINE) float totals[block->count * job->part_floats], parts[block->count * job->part_floats];
    const int first = first_split(job, block->first);
    attend_split(job, block, first, totals);
    for (int split = first + 1; split < first + splits_of(job, block); split++) {
        attend_split(job, block, split, parts);
        merge_split(job, block, split, totals, parts);
    }
    write_block(job, block, totals);
}

static void merge_task(const void *context, int index) {
    const struct attention *job = context;
    const struct block *block = &job->merges[index];
    for (int i = 1; i < splits_of(job, block); i++)
        merge_split(job, block, block->split + i, block->parts,
                    block->parts + (size_t)i * block->count * job->part_floats);
    write_block(job, block, block->parts);
}

struct attention_plan {
    int tasks, merges;
    size_t floats;
};

// Counts the work and, given `parts`, lists it. A small block with more splits than `most_splits` is shared out.
static struct attention_plan plan_attention(struct attention *job, int most_splits, float *parts) {
    const struct batch *batch = &job->op->batch;
    struct attention_plan plan = {0};
    for (int kv_head = 0; kv_head < job->op->cache.kv_heads; kv_head++)
        for (int sequence = 0; sequence < *batch->sequences; sequence++) {
            const int end = batch->starts[sequence + 1] * job->group;
            for (int first = batch->starts[sequence] * job->group; first < end; first += BLOCK_QUERIES) {
                struct block block = {sequence, kv_head, first, min_int(BLOCK_QUERIES, end - first), -1, NULL};
                const int splits = splits_of(job, &block);
                if (splits <= most_splits || block.count > MAX_SHARED_QUERIES) {
                    if (parts) job->tasks[plan.tasks] = block;
                    plan.tasks++;
                    continue;
                }
                for (int i = 0; parts && i < splits; i++) {
                    block.split = first_split(job, first) + i;
                    block.parts = parts + plan.floats + (size_t)i * block.count * job->part_floats;
                    job->tasks[plan.tasks + i] = block;
                }
                if (parts) job->merges[plan.merges] = job->tasks[plan.tasks];
                plan.tasks += splits, plan.merges++, plan.floats += (size_t)splits * block.count * job->part_floats;
            }
        }
    return plan;
}

static bool run_attend(struct device *device, const void *args) {
    const struct attend_op *op = args;
    const int dim = op->cache.head_dim;
    struct attention job = {op, op->out.width / dim / op->cache.kv_heads, padded_dim(dim) + PART_EXTRA,
                            op->cap ? op->cap : op->scale, NULL, NULL, NULL};

    // No task should be more than an eighth of a thread's share of the step.
    int64_t splits = 0;
    for (int row = 0; row < *op->out.rows; row++)
        splits += last_split(&job, row * job.group) + 1 - first_split(&job, row * job.group);
    const int64_t share = splits * op->cache.kv_heads / (8 * device->threads);
    const int most_splits = device->threads == 1 || share > INT32_MAX ? INT32_MAX : max_int(1, (int)share);

    const struct attention_plan plan = plan_attention(&job, most_splits, NULL);
    const size_t list_bytes = whole_lines((size_t)(plan.tasks + plan.merges) * sizeof(struct block));
    uint8_t *scratch = device_scratch(device, list_bytes + plan.floats * sizeof(float));
    if (!scratch) return false;
    job.tasks = (struct block *)scratch;
    job.merges = job.tasks_end = job.tasks + plan.tasks;
    plan_attention(&job, most_splits, (float *)(scratch + list_bytes));
    pool_for(device->pool, plan.tasks, attend_task, &job);
    pool_for(device->pool, plan.merges, merge_task, &job);
    return true;
}
