// Plans attention's rounds, as plan.h describes.
#include "attention/plan.h"

#include <stdlib.h>

enum {
    TASKS_PER_THREAD = 8,  // A block that costs more than a task should is cut along the context.
    MAX_TASK_SPLITS = 4,   // the most splits in each task of a block that is cut
    READING_COST = 8,      // Reading a split takes about as long as the arithmetic of this many queries.
    // These two bound a round's memory, whatever the context's length.
    EXTRA_TASKS_PER_THREAD = 64,
    PARTIAL_BYTES_PER_THREAD = 1 << 20,
};

// How far one sequence's attention has come.
struct sequence_progress {
    int first_row, end_row;
    int next_split, end_split;
    int past_splits;       // how many splits end before its first row. Only these can be shared with other sequences
    const int32_t *pages;  // its page table

    // A prefix group is the sequences that read the same pages in this round. The first is the leader, and only the
    // leader's copy of these totals is set.
    int prefix_sequences, prefix_rows, prefix_end_split;
};

// What is left of a round's scratch space: for tasks beyond each block's first, and for their results.
struct round_budget {
    int extra_tasks;
    float *partials;
    size_t partial_floats;
};

static int first_split_of(const struct attend_op *op, int row) {
    return first_visible_position(op, op->batch.positions[row]) / SPLIT_TOKENS;
}

static int end_split_of(const struct attend_op *op, int row) {
    return last_visible_position(op, row) / SPLIT_TOKENS + 1;
}

bool start_attention(struct attention_job *job, struct device *device, const struct attend_op *op) {
    const struct batch *batch = &op->batch;
    const int rows = *op->out.rows;
    const int sequences = *batch->sequences;
    const int heads = op->out.width / op->cache.head_dim;
    *job = (struct attention_job){
        .op = op,
        .threads = device->threads,
        .group_size = heads / op->cache.kv_heads,
        .partial_floats = padded_dim(op->cache.head_dim) + PARTIAL_EXTRA,
        .partial_capacity = (size_t)device->threads * PARTIAL_BYTES_PER_THREAD / sizeof(float),
    };
    const int max_blocks = op->cache.kv_heads * (rows * job->group_size / BLOCK_QUERIES + sequences);
    enum { TOTALS, TASKS, MERGES, PENDING, ROWS, PARTIALS, COUNT };
    const size_t sizes[COUNT] = {
        [TOTALS] = sizeof(float) * rows * heads * job->partial_floats,
        [TASKS] = sizeof(struct query_block) * (max_blocks + EXTRA_TASKS_PER_THREAD * job->threads),
        [MERGES] = sizeof(struct query_block) * max_blocks,
        [PENDING] = sizeof(struct sequence_progress) * sequences,
        [ROWS] = sizeof(int32_t) * rows,
        [PARTIALS] = sizeof(float) * job->partial_capacity,
    };
    void *scratch[COUNT];
    if (!device_scratch(device, COUNT, sizes, scratch)) return false;
    job->totals = scratch[TOTALS];
    job->tasks = scratch[TASKS];
    job->merges = scratch[MERGES];
    job->pending = scratch[PENDING];
    job->rows = scratch[ROWS];
    job->partials = scratch[PARTIALS];

    for (int sequence = 0; sequence < sequences; sequence++) {
        const int first = batch->starts[sequence];
        const int end = batch->starts[sequence + 1];
        if (first == end) continue;
        job->pending[job->pending_count++] = (struct sequence_progress){
            first, end, first_split_of(op, first), end_split_of(op, end - 1),
            .past_splits = batch->positions[first] / SPLIT_TOKENS, .pages = page_table_of(batch, sequence),
        };
    }
    return true;
}

static int compare_pages(const struct sequence_progress *a, const struct sequence_progress *b, int split) {
    return memcmp(a->pages + split * SPLIT_PAGES, b->pages + split * SPLIT_PAGES, SPLIT_PAGES * sizeof *a->pages);
}

// Whether two sequences have the same pages in a split that lies before the new rows of both.
static bool share_split(const struct sequence_progress *a, const struct sequence_progress *b, int split) {
    return split < a->past_splits && split < b->past_splits && !compare_pages(a, b, split);
}

// For qsort: an order in which the sequences that share their next split are neighbours.
static int compare_progress(const void *one, const void *other) {
    const struct sequence_progress *a = one;
    const struct sequence_progress *b = other;
    const bool a_can_share = a->next_split < a->past_splits;
    const bool b_can_share = b->next_split < b->past_splits;
    if (a->next_split != b->next_split) return a->next_split - b->next_split;
    if (a_can_share != b_can_share) return a_can_share - b_can_share;
    const int order = a_can_share ? compare_pages(a, b, a->next_split) : 0;
    return order ? order : a->first_row - b->first_row;
}

// Forms the prefix group of the sequences that share the leader's next split, and finds how far all of them share.
static void form_prefix_group(struct sequence_progress *leader, const struct sequence_progress *end) {
    leader->prefix_sequences = 1;
    leader->prefix_rows = leader->end_row - leader->first_row;
    leader->prefix_end_split = leader->end_split;
    for (const struct sequence_progress *other = leader + 1; other < end && other->next_split == leader->next_split;
         other++) {
        int split = leader->next_split;
        while (split < leader->prefix_end_split && share_split(leader, other, split)) split++;
        if (split == leader->next_split) return;
        leader->prefix_sequences++;
        leader->prefix_rows += other->end_row - other->first_row;
        leader->prefix_end_split = split;
    }
}

// How many blocks a prefix group's queries make, for one KV head.
static int prefix_group_blocks(const struct attention_job *job, const struct sequence_progress *leader) {
    return divide_up(leader->prefix_rows * job->group_size, BLOCK_QUERIES);
}

// The cost of one split, for all of a prefix group's blocks of one KV head.
static int64_t split_cost(const struct attention_job *job, const struct sequence_progress *leader) {
    return leader->prefix_rows * job->group_size + READING_COST * prefix_group_blocks(job, leader);
}

// Cuts a block's range down to the splits that any of its queries sees.
static void clip_block(const struct attention_job *job, struct query_block *block) {
    int first = INT32_MAX;
    int end = 0;
    for (int i = block->first / job->group_size; i <= (block->first + block->count - 1) / job->group_size; i++) {
        first = min_int(first, first_split_of(job->op, block->rows[i]));
        end = max_int(end, end_split_of(job->op, block->rows[i]));
    }
    block->first_split = max_int(block->first_split, first);
    block->end_split = min_int(block->end_split, end);
}

// Lists a block as tasks of up to `task_splits`, with a merge for all but the first.
static void add_block(struct attention_job *job, struct query_block block, int task_splits,
                      struct round_budget *budget) {
    const int end = block.end_split;
    for (; block.first_split < end; block.first_split = block.end_split) {
        block.end_split = block.first_split + min_int(task_splits, end - block.first_split);
        job->tasks[job->task_count++] = block;
        if (block.partials) {
            const size_t floats = (size_t)(block.end_split - block.first_split) * block.count * job->partial_floats;
            budget->extra_tasks--;
            budget->partials += floats;
            budget->partial_floats -= floats;
        } else if (block.end_split < end) {
            job->merges[job->merge_count++] = (struct query_block){
                block.rows, block.first, block.count, block.kv_head, block.end_split, end, budget->partials};
            job->max_merge_queries = max_int(job->max_merge_queries, block.count);
        }
        block.partials = budget->partials;
    }
}

// Lists a prefix group's tasks, which cost at most about `task_cost`, and moves its sequences on as far as the round's
// budget allows.
static void add_prefix_group(struct attention_job *job, struct sequence_progress *leader, int32_t *rows,
                             int64_t task_cost, struct round_budget *budget) {
    const int kv_heads = job->op->cache.kv_heads;
    const int queries = leader->prefix_rows * job->group_size;
    const int blocks = prefix_group_blocks(job, leader);
    const int first_split = leader->next_split;
    int splits = leader->prefix_end_split - first_split;
    int task_splits = splits;
    const int64_t affordable_splits = task_cost * blocks / split_cost(job, leader);
    if (job->threads > 1 && affordable_splits < splits) {
        task_splits = affordable_splits > MAX_TASK_SPLITS ? MAX_TASK_SPLITS : max_int(1, (int)affordable_splits);
        const int limit_by_partials = budget->partial_floats / ((size_t)kv_heads * queries * job->partial_floats);
        const int limit_by_tasks = budget->extra_tasks / (kv_heads * blocks) * task_splits;
        splits = min_int(splits, task_splits + min_int(limit_by_partials, limit_by_tasks));
    }

    int32_t *next_row = rows;
    for (struct sequence_progress *member = leader; member < leader + leader->prefix_sequences; member++) {
        for (int row = member->first_row; row < member->end_row; row++) *next_row++ = row;
        member->next_split += splits;
    }
    for (int kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int i = 0; i < blocks; i++) {
            const int first = share_start(queries, blocks, i);
            const int count = share_start(queries, blocks, i + 1) - first;
            struct query_block block = {rows, first, count, kv_head, first_split, first_split + splits, NULL};
            clip_block(job, &block);
            add_block(job, block, task_splits, budget);
        }
}

bool plan_round(struct attention_job *job) {
    struct sequence_progress *const first = job->pending;
    struct sequence_progress *end = first;
    for (int i = 0; i < job->pending_count; i++)
        if (first[i].next_split < first[i].end_split) *end++ = first[i];
    job->pending_count = end - first;
    qsort(first, job->pending_count, sizeof *first, compare_progress);

    int64_t cost = 0;
    for (struct sequence_progress *leader = first; leader < end; leader += leader->prefix_sequences) {
        form_prefix_group(leader, end);
        cost += job->op->cache.kv_heads * (leader->prefix_end_split - leader->next_split) * split_cost(job, leader);
    }

    job->task_count = job->merge_count = job->max_merge_queries = 0;
    struct round_budget budget = {EXTRA_TASKS_PER_THREAD * job->threads, job->partials, job->partial_capacity};
    int32_t *rows = job->rows;
    for (struct sequence_progress *leader = first; leader < end;
         rows += leader->prefix_rows, leader += leader->prefix_sequences)
        add_prefix_group(job, leader, rows, cost / (TASKS_PER_THREAD * job->threads), &budget);
    return job->pending_count > 0;
}
