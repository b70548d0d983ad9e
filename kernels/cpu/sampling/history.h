// A sequence's token history, as the repetition penalties and DRY need it. It is updated token by token, so that a step
// never walks the whole window.
//
// The penalties keep the distinct tokens of their window, sorted by id, with a count for each.
//
// DRY penalises the tokens that would extend a repeat. For each earlier occurrence of the newest n-gram it keeps a
// match length: how many tokens that end there equal the end of the sequence. The n-gram is the shortest match that
// matters: two tokens, or one if DRY allows less. A new token can only extend the matches at its own n-gram's earlier
// occurrences, and a hash table links those.
//
// By the next step a history has left the processor's cache, so its main cost is cache misses. That is why a pushed
// token stays pending, until the thread that next reads the history takes it in with `history_catch_up`.
#pragma once

#include "runtime/base.h"

#define MAX_LOGIT 1e37f  // as in kernels/sampling.py

// A logit after one edit: divided if positive and multiplied if not, clamped if it was finite, and then biased.
INLINE float edited_logit(float logit, float divisor, float bias) {
    const float scaled = logit > 0 ? logit / divisor : logit * divisor;
    const float clamped = scaled > MAX_LOGIT ? MAX_LOGIT : scaled < -MAX_LOGIT ? -MAX_LOGIT : scaled;
    return (isfinite(logit) ? clamped : logit) + bias;
}

// What is known of one position in the sequence.
struct history_entry {
    int32_t token;
    int32_t previous_same_hash;  // the previous position whose n-gram has the same hash, or -1
    int32_t previous_use;        // 1 + the previous position of this token, or 0
    int32_t match_length;        // valid only at earlier occurrences of the newest n-gram
    int32_t mark;                // scratch for DRY, at a token's last use. It is 0 between calls
    int32_t unbroken_from;       // the position after the latest sequence breaker up to here
    int32_t flags;               // of enum token_flags
};

// A token that would extend a repeat.
struct dry_token {
    int32_t token;
    float value;  // its bias, which fused_penalties.h replaces by its logit
};

struct history {
    int count, capacity;               // of tokens
    int pending_token, pending_flags;  // The token is -1 once it is taken in.
    struct history_settings settings;
    int vocab_size;
    int num_distinct;  // tokens in the penalties' window
    int ngram_length;
    int hash_bits;
    int32_t *window_tokens;         // [num_distinct] in order of id
    int32_t *window_counts;         // [num_distinct] how often each is in the window
    int32_t *latest_by_hash;        // [1 << hash_bits] 1 + the last position with each hash, or 0
    struct history_entry *entries;  // [capacity]
    int32_t *last_uses;             // [vocab_size] 1 + each token's last position, or 0
    struct dry_token *dry_tokens;   // [capacity] scratch
};

// Takes in the pending token, if there is one. It must be called before the history is read.
void history_catch_up(struct history *history);

// Fills `dry_tokens` with the tokens that DRY penalises next, and returns their number.
int history_find_dry_tokens(struct history *history);

// Applies a penalty to the logits [count] of `tokens` [count].
void history_apply(enum penalty penalty, struct history *history, const int32_t *tokens, float *logits, int count);

// The repeat penalty of a token in the window. A token that is only in the older half gets `older_repeat_penalty`.
INLINE float repeat_divisor(const struct history *history, int token) {
    const struct history_settings *settings = &history->settings;
    if (settings->older_repeat_penalty == settings->repeat_penalty) return settings->repeat_penalty;
    const int newer_from = history->count - min_int(history->count, settings->penalty_window) / 2;
    return history->last_uses[token] > newer_from ? settings->repeat_penalty : settings->older_repeat_penalty;
}
