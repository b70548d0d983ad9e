// Each row's k best logits, found in two passes without sorting the row.
#pragma once

#include <float.h>

#include "runtime/device.h"
#include "sampling/keys.h"
#include "sampling/penalties.h"

enum { MAX_CANDIDATES = 1024, KEY_ROOM = 2 * MAX_CANDIDATES + 8 };

INLINE float *row_of(const struct logits *logits, int index) {
    return logits->data + (size_t)logits->rows[index] * logits->width;
}

// Defines run_NAME, which shares the rows of a NAME_op among the threads and calls NAME_row for each.
#define FOR_EACH_ROW(name)                                                                      \
    static bool run_##name(struct device *device, const void *args) {                           \
        pool_for(device->pool, ((const struct name##_op *)args)->logits.count, name##_row, args); \
        return true;                                                                            \
    }

// Deals the row into groups. At least k logits reach the k-th best of the groups' maxima, and seldom many more.
static float top_k_floor(struct penaliser *penaliser, int width, int k, uint64_t *keys) {
    const float *row = penaliser->row;
    const int groups = divide_up(2 * k, 64) * 64;
    if (width < 2 * groups) return -FLT_MAX;
    float maxima[2 * MAX_CANDIDATES];
    for (int g = 0; g < groups; g += 8) f_store(maxima + g, f_all(-FLT_MAX));
    for (int first = 0, penalised = 0; first + groups <= width; first += groups) {
        if (penaliser->end) {  // Edits run ahead of the processor's own prefetching.
            if (first + groups > penalised) penalise_until(penaliser, penalised = first + 2 * groups);
            for (int g = 0; g < groups; g += 16) prefetch(row + first + g, 4 * groups * sizeof *row, 1);
        }
        for (int g = 0; g < groups; g += 8) f_store(maxima + g, f_max(f_load(row + first + g), f_load(maxima + g)));
    }
    for (int g = 0; g < groups; g++) keys[g] = key_of(maxima[g], g);
    select_keys(keys, groups, k, false);
    return logit_of(keys[k - 1] >> 32);
}

// Gives the unsorted candidates the stages that follow the cut.
static void penalise_keys(struct history *h, uint64_t *keys, int count, int32_t *tokens, float *logits) {
    for (int i = 0; i < count; i++) tokens[i] = ~(uint32_t)keys[i], logits[i] = logit_of(keys[i] >> 32);
    for (int stage = 0; stage < 2; stage++) history_apply(h->settings.after[stage], h, tokens, logits, count);
    for (int i = 0; i < count; i++) keys[i] = key_of(logits[i], tokens[i]);
}

// Lists keys that include the k best of the penaliser's `width` logits, whose tokens begin at `first_token`.
// Returns their number, which is less than k only where finite logits run out.
static int find_best(struct penaliser penaliser, int first_token, int width, int k, uint64_t keys[KEY_ROOM]) {
    const float *row = penaliser.row;
    float floor = top_k_floor(&penaliser, width, k, keys);
    finish_penalties(&penaliser);
    int count = 0;
    for (int first = 0; first < width; first += 8) {
        unsigned lanes = f_lanes_at_least(f_load_some(row + first, width - first, NAN), f_all(floor));
        if (__builtin_expect(!lanes, 1)) continue;
        for (; lanes; lanes &= lanes - 1) {
            const int place = first + __builtin_ctz(lanes);
            keys[count++] = key_of(row[place], first_token + place);
        }
        if (count >= 2 * MAX_CANDIDATES) {  // From here on, a logit must beat the k-th: it would lose a tie.
            select_keys(keys, count, k, false);
            count = k;
            floor = nextafterf(logit_of(keys[k - 1] >> 32), INFINITY);
        }
    }
    return count;
}

INLINE struct history *history_of(const struct top_k_op *op, int index) {
    return op->histories ? op->histories[index] : NULL;
}

INLINE int k_of(const struct top_k_op *op, const struct history *h) {
    return h && h->settings.top_k ? min_int(h->settings.top_k, op->k) : op->k;
}

// Writes a row's results, from `count` keys that hold its best.
static void write_best(const struct top_k_op *op, int index, uint64_t *keys, int count) {
    struct history *h = history_of(op, index);
    float *values = op->values + (size_t)index * op->k;
    int32_t *tokens = op->tokens + (size_t)index * op->k;
    const int kept = min_int(k_of(op, h), count);
    if (h && h->settings.after[0]) {
        history_catch_up(h);
        select_keys(keys, count, kept, false);
        penalise_keys(h, keys, count = kept, tokens, values);
    }
    select_keys(keys, count, kept, true);
    for (int i = 0; i < op->k; i++) {
        tokens[i] = i < kept ? (int32_t)~(uint32_t)keys[i] : 0;
        values[i] = i < kept ? logit_of(keys[i] >> 32) : -INFINITY;
    }
}

static void top_k_row(const void *context, int index) {
    const struct top_k_op *op = context;
    struct history *h = history_of(op, index);
    uint64_t keys[KEY_ROOM];
    const int count = find_best(start_penalties(h, row_of(&op->logits, index)), 0, op->logits.width, k_of(op, h), keys);
    write_best(op, index, keys, count);
}

// Where threads far outnumber rows, each finds the best of a piece of a row, and the row's best are among those.
struct divided_top_k {
    const struct top_k_op *op;
    int pieces;      // of each row
    uint64_t *keys;  // [row][piece][op->k]
    int *counts;     // [row][piece]
};

// Penalties that come before the cut pass over a row in order, so such a row stays whole.
INLINE bool stays_whole(const struct history *h) { return h && h->settings.before[0]; }

static void top_k_piece(const void *context, int index) {
    const struct divided_top_k *job = context;
    const struct top_k_op *op = job->op;
    const int row = index / job->pieces, piece = index % job->pieces, k = k_of(op, history_of(op, row));
    if (stays_whole(history_of(op, row))) {
        if (piece == 0) top_k_row(op, row);
        return;
    }
    const int first = share_start(op->logits.width, job->pieces, piece);
    const int width = share_start(op->logits.width, job->pieces, piece + 1) - first;
    uint64_t keys[KEY_ROOM];
    const int count = find_best(start_penalties(NULL, row_of(&op->logits, row) + first), first, width, k, keys);
    job->counts[index] = min_int(count, k);
    select_keys(keys, count, job->counts[index], false);
    memcpy(job->keys + (size_t)index * op->k, keys, job->counts[index] * sizeof *keys);
}

static void join_pieces(const void *context, int row) {
    const struct divided_top_k *job = context;
    if (stays_whole(history_of(job->op, row))) return;
    uint64_t *keys = job->keys + (size_t)row * job->pieces * job->op->k;
    int count = 0;
    for (int piece = 0; piece < job->pieces; piece++) {
        const int found = job->counts[row * job->pieces + piece];
        memmove(keys + count, keys + piece * job->op->k, found * sizeof *keys);
        count += found;
    }
    write_best(job->op, row, keys, count);
}

static bool run_top_k(struct device *device, const void *args) {
    enum { LOGITS_PER_CANDIDATE = 32, LEAST_PIECE_LOGITS = 1024 };  // In less, joining would cost more than it saves.
    const struct top_k_op *op = args;
    const int rows = op->logits.count, least = max_int(LOGITS_PER_CANDIDATE * op->k, LEAST_PIECE_LOGITS);
    const int pieces = pieces_per_row(device, rows, op->logits.width / least);
    if (pieces <= 1) {
        pool_for(device->pool, rows, top_k_row, op);
        return true;
    }
    const size_t sizes[] = {sizeof(uint64_t) * rows * pieces * op->k, sizeof(int) * rows * pieces};
    void *parts[2];
    if (!device_scratch(device, 2, sizes, parts)) return false;
    const struct divided_top_k job = {op, pieces, parts[0], parts[1]};
    pool_for(device->pool, rows * pieces, top_k_piece, &job);
    pool_for(device->pool, rows, join_pieces, &job);
    return true;
}
