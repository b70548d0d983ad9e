// The penalties and DRY on a whole row, a stretch at a time as top-k first reads it. Applied beforehand they would cost
// a cache miss for each distinct token in the window.
#pragma once

#include <float.h>

#include "sampling/history.h"
#include "simd/vector_math.h"

enum { TALLIES_AT_ONCE = 128 };

struct penaliser {
    struct history *history;
    float *row;
    int next, end;  // of the tallies
    int hidden;     // followers whose logits wait in `followers`, and are -inf in the row
};

// DRY's few edits are made at once. If they come after the penalties, those tokens are done whole and set aside.
static struct penaliser start_penalties(struct history *h, float *row) {
    struct penaliser job = {h, row, 0, 0, 0};
    if (!h) return job;
    history_catch_up(h);
    const enum penalty *order = h->settings.before;
    if (order[0] == PENALTIES || order[1] == PENALTIES) job.end = h->distinct;
    const int followers = order[0] == DRY || order[1] == DRY ? history_find_followers(h) : 0;
    for (struct follower *each = h->followers; each < h->followers + followers; each++) {
        float *logit = row + each->token;
        if (order[1] == DRY) history_apply(PENALTIES, h, &each->token, logit, 1);
        *logit = each->value = edited_logit(*logit, 1, each->value);
        if (order[1] == DRY) *logit = -INFINITY, job.hidden++;
    }
    return job;
}

// The arithmetic of `edited_logit`, on vectors.
static void penalise_until(struct penaliser *job, int end_token) {
    const struct history *h = job->history;
    while (job->next < job->end && h->tallied[job->next] < end_token) {
        const int32_t *tokens = h->tallied + job->next, *tallies = h->tallies + job->next;
        const int most = min_int(TALLIES_AT_ONCE, job->end - job->next);
        float logits[TALLIES_AT_ONCE], counts[TALLIES_AT_ONCE], divisors[TALLIES_AT_ONCE], *row = job->row;
        int count = 0;
        for (; count < most && tokens[count] < end_token; count++) logits[count] = row[tokens[count]];
        for (int i = 0; i < count; i++) counts[i] = tallies[i];
        for (int i = count; i % 8; i++) logits[i] = counts[i] = divisors[i] = 1;
        const bool is_sloped = h->settings.older_repeat != h->settings.repeat;
        for (int i = 0; is_sloped && i < count; i++) divisors[i] = divisor_of(h, tokens[i]);
        for (int i = 0; i < count; i += 8) {
            const vfloat x = f_load(logits + i), by = is_sloped ? f_load(divisors + i) : f_all(h->settings.repeat);
            const vfloat scaled = f_if_at_least(f_all(0.0f), x, f_mul(x, by), f_div(x, by));
            const vfloat stopped = f_min(f_all(MAX_LOGIT), f_max(f_all(-MAX_LOGIT), scaled));
            const vfloat loss = f_add(f_mul(f_load(counts + i), f_all(h->settings.frequency)), f_all(h->settings.presence));
            f_store(logits + i, f_sub(f_if_at_least(f_all(FLT_MAX), f_max_size(f_all(0.0f), x), stopped, x), loss));
        }
        for (int i = 0; i < count; i++) row[tokens[i]] = logits[i];
        job->next += count;
    }
}

static void finish_penalties(struct penaliser *job) {
    penalise_until(job, INT32_MAX);
    for (int i = 0; i < job->hidden; i++) job->row[job->history->followers[i].token] = job->history->followers[i].value;
}
