// Plans attention's rounds, as plan.h describes.
#include "attention/plan.h"

#include <stdlib.h>

enum {
    TASKS_PER_THREAD = 8,   // A block that costs more than a task's share of the round is cut along the context.
    MOST_TASK_SPLITS = 4,   // in each task of a block that is cut
    READING_COST = 8,       // Reading a split takes about as long as the arithmetic of this many queries.
    CUTS_PER_THREAD = 64,   // These two bound a round's memory, whatever the context's length.
    PART_BYTES_PER_THREAD = 1 << 20,
};

// How far a sequence has come.
struct progress {
    int first_row, end_row;
    int next_split, end_split;
    int past_splits;       // those that end before its first row, and so can be shared
    const int32_t *pages;  // its page table

    // A team is the sequences that read the same pages in this round. Its first, the leader, holds its totals:
    int team_size, team_rows, team_end_split;
};

// What is left of a round's scratch space: for tasks beyond each block's first, and for their results.
struct room {
    int cuts;
    float *parts;
    size_t part_floats;
};

static int first_split_of(const struct attend_op *op, int row) {
    return horizon_of(op, op->batch.positions[row]) / SPLIT_TOKENS;
}

static int end_split_of(const struct attend_op *op, int row) { return op->batch.positions[row] / SPLIT_TOKENS + 1; }

bool start_attention(struct attention *job, struct device *device, const struct attend_op *op) {
    const struct batch *batch = &op->batch;
    const int rows = *op->out.rows, sequences = *batch->sequences, heads = op->out.width / op->cache.head_dim;
    *job = (struct attention){
        .op = op,
        .threads = device->threads,
        .group = heads / op->cache.kv_heads,
        .part_floats = padded_dim(op->cache.head_dim) + PART_EXTRA,
        .part_room = (size_t)device->threads * PART_BYTES_PER_THREAD / sizeof(float),
    };
    const int most_blocks = op->cache.kv_heads * (rows * job->group / BLOCK_QUERIES + sequences);
    enum { TOTALS, TASKS, MERGES, PENDING, ROWS, PARTS, COUNT };
    const size_t sizes[COUNT] = {
        [TOTALS] = sizeof(float) * rows * heads * job->part_floats,
        [TASKS] = sizeof(struct block) * (most_blocks + CUTS_PER_THREAD * job->threads),
        [MERGES] = sizeof(struct block) * most_blocks,
        [PENDING] = sizeof(struct progress) * sequences,
        [ROWS] = sizeof(int32_t) * rows,
        [PARTS] = sizeof(float) * job->part_room,
    };
    void *scratch[COUNT];
    if (!device_scratch(device, COUNT, sizes, scratch)) return false;
    job->totals = scratch[TOTALS], job->tasks = scratch[TASKS], job->merges = scratch[MERGES];
    job->pending = scratch[PENDING], job->rows = scratch[ROWS], job->parts = scratch[PARTS];

    for (int sequence = 0; sequence < sequences; sequence++) {
        const int first = batch->starts[sequence], end = batch->starts[sequence + 1];
        if (first == end) continue;
        job->pending[job->pending_count++] = (struct progress){
            first, end, first_split_of(op, first), end_split_of(op, end - 1),
            .past_splits = batch->positions[first] / SPLIT_TOKENS, .pages = pages_of(batch, sequence),
        };
    }
    return true;
}

static int compare_pages(const struct progress *a, const struct progress *b, int split) {
    return memcmp(a->pages + split * SPLIT_PAGES, b->pages + split * SPLIT_PAGES, SPLIT_PAGES * sizeof *a->pages);
}

static bool share_split(const struct progress *a, const struct progress *b, int split) {
    return split < a->past_splits && split < b->past_splits && !compare_pages(a, b, split);
}

// An order in which the sequences that share their next split are neighbours.
static int compare_progress(const void *one, const void *other) {
    const struct progress *a = one, *b = other;
    const bool a_can_share = a->next_split < a->past_splits, b_can_share = b->next_split < b->past_splits;
    if (a->next_split != b->next_split) return a->next_split - b->next_split;
    if (a_can_share != b_can_share) return a_can_share - b_can_share;
    const int order = a_can_share ? compare_pages(a, b, a->next_split) : 0;
    return order ? order : a->first_row - b->first_row;
}

// Takes in the sequences that share the leader's next split, and finds how far all of them share.
static void form_team(struct progress *leader, const struct progress *end) {
    leader->team_size = 1;
    leader->team_rows = leader->end_row - leader->first_row;
    leader->team_end_split = leader->end_split;
    for (const struct progress *other = leader + 1; other < end && other->next_split == leader->next_split; other++) {
        int split = leader->next_split;
        while (split < leader->team_end_split && share_split(leader, other, split)) split++;
        if (split == leader->next_split) return;
        leader->team_size++;
        leader->team_rows += other->end_row - other->first_row;
        leader->team_end_split = split;
    }
}

static int team_blocks(const struct attention *job, const struct progress *leader) {
    return divide_up(leader->team_rows * job->group, BLOCK_QUERIES);
}

// The cost of one split, for all of a team's blocks of one KV head.
static int64_t split_cost(const struct attention *job, const struct progress *leader) {
    return leader->team_rows * job->group + READING_COST * team_blocks(job, leader);
}

// Narrows a block's range to the splits that any of its queries sees.
static void clip_block(const struct attention *job, struct block *block) {
    int first = INT32_MAX, end = 0;
    for (int i = block->first / job->group; i <= (block->first + block->count - 1) / job->group; i++) {
        first = min_int(first, first_split_of(job->op, block->rows[i]));
        end = max_int(end, end_split_of(job->op, block->rows[i]));
    }
    block->first_split = max_int(block->first_split, first);
    block->end_split = min_int(block->end_split, end);
}

// Lists a block as tasks of up to `task_splits`, with a merge for all but the first.
static void add_block(struct attention *job, struct block block, int task_splits, struct room *room) {
    const int end = block.end_split;
    for (; block.first_split < end; block.first_split = block.end_split) {
        block.end_split = block.first_split + min_int(task_splits, end - block.first_split);
        job->tasks[job->task_count++] = block;
        if (block.parts) {
            const size_t floats = (size_t)(block.end_split - block.first_split) * block.count * job->part_floats;
            room->cuts--, room->parts += floats, room->part_floats -= floats;
        } else if (block.end_split < end) {
            job->merges[job->merge_count++] =
                (struct block){block.rows, block.first, block.count, block.kv_head, block.end_split, end, room->parts};
            job->merge_width = max_int(job->merge_width, block.count);
        }
        block.parts = room->parts;
    }
}

// Lists a team's tasks, of at most about `share` each, and moves its sequences on as far as the round has room for.
static void add_team(struct attention *job, struct progress *leader, int32_t *rows, int64_t share, struct room *room) {
    const int kv_heads = job->op->cache.kv_heads, queries = leader->team_rows * job->group;
    const int blocks = team_blocks(job, leader), first_split = leader->next_split;
    int splits = leader->team_end_split - first_split, task_splits = splits;
    const int64_t splits_in_share = share * blocks / split_cost(job, leader);
    if (job->threads > 1 && splits_in_share < splits) {
        task_splits = splits_in_share > MOST_TASK_SPLITS ? MOST_TASK_SPLITS : max_int(1, (int)splits_in_share);
        const int by_parts = room->part_floats / ((size_t)kv_heads * queries * job->part_floats);
        const int by_tasks = room->cuts / (kv_heads * blocks) * task_splits;
        splits = min_int(splits, task_splits + min_int(by_parts, by_tasks));
    }

    int32_t *next_row = rows;
    for (struct progress *member = leader; member < leader + leader->team_size; member++) {
        for (int row = member->first_row; row < member->end_row; row++) *next_row++ = row;
        member->next_split += splits;
    }
    for (int kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int i = 0; i < blocks; i++) {
            const int first = share_start(queries, blocks, i), count = share_start(queries, blocks, i + 1) - first;
            struct block block = {rows, first, count, kv_head, first_split, first_split + splits, NULL};
            clip_block(job, &block);
            add_block(job, block, task_splits, room);
        }
}

bool plan_round(struct attention *job) {
    struct progress *const first = job->pending, *end = first;
    for (int i = 0; i < job->pending_count; i++)
        if (first[i].next_split < first[i].end_split) *end++ = first[i];
    job->pending_count = end - first;
    qsort(first, job->pending_count, sizeof *first, compare_progress);

    int64_t cost = 0;
    for (struct progress *leader = first; leader < end; leader += leader->team_size) {
        form_team(leader, end);
        cost += job->op->cache.kv_heads * (leader->team_end_split - leader->next_split) * split_cost(job, leader);
    }

    job->task_count = job->merge_count = job->merge_width = 0;
    struct room room = {CUTS_PER_THREAD * job->threads, job->parts, job->part_room};
    int32_t *rows = job->rows;
    for (struct progress *leader = first; leader < end; rows += leader->team_rows, leader += leader->team_size)
        add_team(job, leader, rows, cost / (TASKS_PER_THREAD * job->threads), &room);
    return job->pending_count;
}
