// Divides a step's attention into tasks. It uses no vector arithmetic, so one build serves every instruction set.
//
// A query is one head of one row. A split is a run of 128 positions. A query gets a partial result, a softmax and an
// output, for each split alone, and its partials are merged in order (split-KV). So the query's output has the same
// bits however the work is divided.
//
// A block is a list of queries that read the same pages of one KV head, and a range of splits. It reads each page once
// for all of them. Sequences with a common prefix share blocks as far as its pages go.
//
// The work is done in rounds, and each round continues the sequences from where the last one left them. A block that is
// too much for one thread is cut along its splits: the first task merges as it goes, and the others leave their
// results in `partials`, which are merged when the round's tasks are done.
#pragma once

#include "attention/cache.h"
#include "runtime/device.h"

enum { SPLIT_TOKENS = 128, SPLIT_PAGES = SPLIT_TOKENS / PAGE_TOKENS, BLOCK_QUERIES = 48 };

// A partial result is padded_dim output values, not yet divided by the softmax's sum, and then PARTIAL_EXTRA floats.
// Of the extra floats, two are used: the largest score and the softmax's sum.
enum { PARTIAL_MAX, PARTIAL_SUM, PARTIAL_EXTRA = 16 };

struct query_block {
    // Query i is head i % group_size, among those that share the KV head, of rows[i / group_size].
    const int32_t *rows;
    int first, count;  // of queries
    int kv_head;
    int first_split, end_split;
    float *partials;  // [split - first_split][query], or NULL for results that are merged at once
};

// One step's attention, as it goes from round to round.
struct attention_job {
    const struct attend_op *op;
    int threads;
    int group_size;        // how many query heads share a KV head
    int partial_floats;  // the size of one result
    float *totals;    // [row][head] each query's result over the splits that are merged so far

    // This round's work: the tasks, and then the blocks whose partials are to be merged, a query at a time.
    struct query_block *tasks, *merges;
    int task_count, merge_count;
    int max_merge_queries;  // the most queries in any of the merges

    // Used only by the planner.
    struct sequence_progress *pending;
    int pending_count;
    int32_t *rows;
    float *partials;
    size_t partial_capacity;  // in floats
};

// Sets up a step's attention in the device's scratch space. False if there is no memory.
bool start_attention(struct attention_job *job, struct device *device, const struct attend_op *op);

// Lists the next round's work. False if all is done.
bool plan_round(struct attention_job *job);

// The last position that a row sees.
INLINE int last_visible_position(const struct attend_op *op, int row) {
    return op->span_ends ? op->span_ends[row] : op->batch.positions[row];
}

// The first position that a query at `position` sees. Splits before a window are not read.
INLINE int first_visible_position(const struct attend_op *op, int position) {
    return op->window ? max_int(0, position + 1 - op->window) : 0;
}
