// What the penalties and DRY know of a sequence, kept up token by token so that a step never walks the window.
//
// The penalties keep the distinct tokens in their window, in order of id, with counts. DRY keeps, for each earlier use
// of the newest gram, the length of the run ending there that equals the end of the sequence. A gram is the shortest run
// that matters: two tokens, or one if DRY allows less. A new token can only extend runs at its gram's earlier uses, and
// a hash table links those. Every step finds all this out of the processor's cache, so misses are what it costs. That
// is why a pushed token is only taken in by whichever thread next reads the history.
#pragma once

#include "runtime/base.h"

#define MAX_LOGIT 1e37f  // as in kernels/backend.py

INLINE float edited_logit(float logit, float divisor, float bias) {
    const float result = logit > 0 ? logit / divisor : logit * divisor;
    return (!isfinite(logit)      ? logit
            : result > MAX_LOGIT  ? MAX_LOGIT
            : result < -MAX_LOGIT ? -MAX_LOGIT
                                  : result) +
           bias;
}

struct place {
    int32_t token, earlier;  // the previous position whose gram has the same hash, or -1
    int32_t previous_use;    // 1 + the position of this token's, or 0
    int32_t run;             // valid only at earlier uses of the newest gram
    int32_t longest;         // at a follower's last use, 1 + its longest run while they are found; else 0
    int32_t unbroken_from;   // the position after the latest breaker up to here
    int32_t flags;
};

struct follower {
    int32_t token;  // which would extend a run
    float value;    // its bias, until the reader has another use for the room
};

struct history {
    int count, capacity, pushed_token, pushed_flags;  // The token is -1 once it is taken in.
    struct history_settings settings;
    int vocab_size, distinct, gram, hash_bits;
    int32_t *tallied, *tallies;  // [distinct] tokens, and their counts
    int32_t *latest;             // [1 << hash_bits] 1 + the last position with each hash, or 0
    struct place *places;        // [capacity]
    int32_t *last_uses;          // [vocabulary] 1 + the position, or 0
    struct follower *followers;  // [capacity] scratch
};

// Before anything is read.
void history_catch_up(struct history *h);

// Fills `followers`, and returns their number.
int history_find_followers(struct history *h);

void history_apply(enum penalty penalty, struct history *h, const int32_t *tokens, float *logits, int count);

// A token seen only in the older half of the window gets the gentler divisor.
INLINE float divisor_of(const struct history *h, int token) {
    if (h->settings.older_repeat == h->settings.repeat) return h->settings.repeat;
    const int newer_from = h->count - min_int(h->count, h->settings.window) / 2;
    return h->last_uses[token] > newer_from ? h->settings.repeat : h->settings.older_repeat;
}
