// Each row's k best logits, found in two passes without sorting the row.
//
// The first pass finds a floor that at least k logits reach. The second collects the sort keys of the logits that
// reach it. A row that has a history also gets its penalties here, before or after it is cut to its k best.
#pragma once

#include <float.h>

#include "sampling/fused_penalties.h"
#include "sampling/keys.h"
#include "sampling/logit_rows.h"

enum {
    MAX_CANDIDATES = 1024,                  // as in kernels/sampling.py
    MAX_SORT_KEYS = 2 * MAX_CANDIDATES + 8  // The list is cut back once it is twice that long, give or take a vector.
};

// The first pass: returns the floor, and advances the penalties on the way. It deals the row's logits into groups, as
// cards are dealt, and the floor is the k-th best of the groups' maxima. At least k logits reach that, and seldom many
// more. `keys` is scratch space.
static float top_k_floor(struct penalty_pass *pass, int width, int k, uint64_t *keys) {
    const float *row = pass->row;
    const int groups = divide_up(2 * k, 64) * 64;
    if (width < 2 * groups) return -FLT_MAX;
    float maxima[2 * MAX_CANDIDATES];
    for (int i = 0; i < groups; i += 8) f_store(maxima + i, f_all(-FLT_MAX));
    int penalised_until = 0;
    for (int first = 0; first + groups <= width; first += groups) {
        if (pass->end) {
            if (first + groups > penalised_until) {
                penalised_until = first + 2 * groups;
                penalise_until(pass, penalised_until);
            }
            // The edits run ahead of the processor's own prefetching.
            for (int i = 0; i < groups; i += 16) prefetch(row + first + i, 4 * groups * sizeof *row, 1);
        }
        for (int i = 0; i < groups; i += 8) f_store(maxima + i, f_max(f_load(row + first + i), f_load(maxima + i)));
    }
    for (int i = 0; i < groups; i++) keys[i] = sort_key(maxima[i], i);
    select_keys(keys, groups, k, false);
    return logit_of_key(keys[k - 1]);
}

// Lists keys that include the k best of the pass's `width` logits, whose tokens begin at `first_token`.
// Returns their number, which is less than k only where finite logits run out.
static int collect_best_keys(struct penalty_pass pass, int first_token, int width, int k,
                             uint64_t keys[MAX_SORT_KEYS]) {
    const float *row = pass.row;
    float floor = top_k_floor(&pass, width, k, keys);
    finish_penalties(&pass);
    int count = 0;
    for (int first = 0; first < width; first += 8) {
        unsigned lanes = f_lanes_at_least(f_load_some(row + first, width - first, NAN), f_all(floor));
        if (__builtin_expect(!lanes, 1)) continue;
        for (; lanes; lanes &= lanes - 1) {
            const int offset = first + __builtin_ctz(lanes);
            keys[count++] = sort_key(row[offset], first_token + offset);
        }
        if (count >= 2 * MAX_CANDIDATES) {  // From here on, a logit must beat the k-th: it would lose a tie.
            select_keys(keys, count, k, false);
            count = k;
            floor = nextafterf(logit_of_key(keys[k - 1]), INFINITY);
        }
    }
    return count;
}

// Applies the penalties that follow the cut to unsorted keys. `tokens` and `logits` [count] are scratch space.
static void penalise_keys(struct history *history, uint64_t *keys, int count, int32_t *tokens, float *logits) {
    for (int i = 0; i < count; i++) {
        tokens[i] = token_of_key(keys[i]);
        logits[i] = logit_of_key(keys[i]);
    }
    for (int i = 0; i < 2; i++) history_apply(history->settings.after_top_k[i], history, tokens, logits, count);
    for (int i = 0; i < count; i++) keys[i] = sort_key(logits[i], tokens[i]);
}

INLINE struct history *row_history(const struct top_k_op *op, int index) {
    return op->histories ? op->histories[index] : NULL;
}

// How many candidates a row keeps. Penalties after the cut must see the row's own top-k, which may be less than k.
INLINE int row_k(const struct top_k_op *op, const struct history *history) {
    return history && history->settings.top_k ? min_int(history->settings.top_k, op->k) : op->k;
}

// Writes a row's results, from `count` keys that include its best.
static void write_candidates(const struct top_k_op *op, int index, uint64_t *keys, int count) {
    struct history *history = row_history(op, index);
    float *values = op->values + (size_t)index * op->k;
    int32_t *tokens = op->tokens + (size_t)index * op->k;
    const int num_kept = min_int(row_k(op, history), count);
    if (history && history->settings.after_top_k[0] != NO_PENALTY) {
        history_catch_up(history);
        select_keys(keys, count, num_kept, false);
        count = num_kept;
        penalise_keys(history, keys, count, tokens, values);
    }
    select_keys(keys, count, num_kept, true);
    for (int i = 0; i < op->k; i++) {
        tokens[i] = i < num_kept ? token_of_key(keys[i]) : 0;
        values[i] = i < num_kept ? logit_of_key(keys[i]) : -INFINITY;
    }
}

static void top_k_row(const void *context, int index) {
    const struct top_k_op *op = context;
    struct history *history = row_history(op, index);
    const struct penalty_pass pass = start_penalties(history, logit_row(&op->logits, index));
    uint64_t keys[MAX_SORT_KEYS];
    const int count = collect_best_keys(pass, 0, op->logits.width, row_k(op, history), keys);
    write_candidates(op, index, keys, count);
}

// A top-k for when threads far outnumber rows. Each thread finds the best logits of one piece of a row, and the row's
// best are then chosen from the pieces' results.
struct split_top_k {
    const struct top_k_op *op;
    int pieces;      // of each row
    uint64_t *keys;  // [row][piece][op->k]
    int *counts;     // [row][piece]
};

// Penalties that come before the cut pass over a row in order, so such a row cannot be split.
INLINE bool has_penalty_pass(const struct history *history) {
    return history && history->settings.before_top_k[0] != NO_PENALTY;
}

static void top_k_piece(const void *context, int task) {
    const struct split_top_k *job = context;
    const struct top_k_op *op = job->op;
    const int row = task / job->pieces, piece = task % job->pieces;
    const struct history *history = row_history(op, row);
    if (has_penalty_pass(history)) {
        if (piece == 0) top_k_row(op, row);
        return;
    }
    const int k = row_k(op, history);
    const int first = share_start(op->logits.width, job->pieces, piece);
    const int width = share_start(op->logits.width, job->pieces, piece + 1) - first;
    const struct penalty_pass no_penalties = start_penalties(NULL, logit_row(&op->logits, row) + first);
    uint64_t keys[MAX_SORT_KEYS];
    const int count = collect_best_keys(no_penalties, first, width, k, keys);
    job->counts[task] = min_int(count, k);
    select_keys(keys, count, job->counts[task], false);
    memcpy(job->keys + (size_t)task * op->k, keys, job->counts[task] * sizeof *keys);
}

static void join_top_k_pieces(const void *context, int row) {
    const struct split_top_k *job = context;
    if (has_penalty_pass(row_history(job->op, row))) return;
    uint64_t *keys = job->keys + (size_t)row * job->pieces * job->op->k;
    int count = 0;
    for (int piece = 0; piece < job->pieces; piece++) {
        const int piece_count = job->counts[row * job->pieces + piece];
        memmove(keys + count, keys + piece * job->op->k, piece_count * sizeof *keys);
        count += piece_count;
    }
    write_candidates(job->op, row, keys, count);
}

static bool run_top_k(struct device *device, const void *args) {
    // With smaller pieces, joining them would cost more than splitting saves.
    enum { MIN_LOGITS_PER_CANDIDATE = 32, MIN_PIECE_LOGITS = 1024 };
    const struct top_k_op *op = args;
    const int rows = op->logits.count;
    const int min_piece_logits = max_int(MIN_LOGITS_PER_CANDIDATE * op->k, MIN_PIECE_LOGITS);
    const int pieces = pieces_per_row(device, rows, op->logits.width / min_piece_logits);
    if (pieces <= 1) {
        pool_for(device->pool, rows, top_k_row, op);
        return true;
    }
    const size_t scratch_bytes[] = {sizeof(uint64_t) * rows * pieces * op->k, sizeof(int) * rows * pieces};
    void *scratch[2];
    if (!device_scratch(device, 2, scratch_bytes, scratch)) return false;
    const struct split_top_k job = {.op = op, .pieces = pieces, .keys = scratch[0], .counts = scratch[1]};
    pool_for(device->pool, rows * pieces, top_k_piece, &job);
    pool_for(device->pool, rows, join_top_k_pieces, &job);
    return true;
}
