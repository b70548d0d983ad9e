// The penalties and DRY on the full vocabulary, fused into top-k: a stretch of the row is penalised just before top-k
// first reads it. Applied in a pass of their own, they would cost a cache miss for each distinct token in the window.
#pragma once

#include <float.h>

#include "sampling/history.h"
#include "simd/vector_math.h"

enum { PENALTIES_AT_ONCE = 128 };

// How far the penalties have come along a row.
struct penalty_pass {
    struct history *history;  // or NULL, for a row that has none
    float *row;
    int next, end;      // the indices of `window_tokens` that are still to do
    int num_set_aside;  // how many of `dry_tokens` hold their token's final logit, while the row has -inf for it
};

// Starts a pass, and makes DRY's few edits at once. If DRY comes after the penalties, DRY's tokens get the penalties
// and DRY now, and are set aside so that the pass does not penalise them again.
static struct penalty_pass start_penalties(struct history *history, float *row) {
    struct penalty_pass pass = {.history = history, .row = row};
    if (!history) return pass;
    history_catch_up(history);
    const enum penalty *order = history->settings.before_top_k;
    if (order[0] == PENALTIES || order[1] == PENALTIES) pass.end = history->num_distinct;
    const bool is_dry_second = order[1] == DRY;
    const int num_dry_tokens = order[0] == DRY || is_dry_second ? history_find_dry_tokens(history) : 0;
    for (int i = 0; i < num_dry_tokens; i++) {
        struct dry_token *listed = &history->dry_tokens[i];
        float *logit = row + listed->token;
        if (is_dry_second) history_apply(PENALTIES, history, &listed->token, logit, 1);
        listed->value = edited_logit(*logit, 1, listed->value);
        *logit = is_dry_second ? -INFINITY : listed->value;
    }
    if (is_dry_second) pass.num_set_aside = num_dry_tokens;
    return pass;
}

// The arithmetic of `edited_logit`, on eight tokens that are in the window `counts` times.
INLINE vfloat penalised_logits(const struct history_settings *settings, vfloat logits, vfloat divisors, vfloat counts) {
    const vfloat scaled = f_if_at_least(f_all(0.0f), logits, f_mul(logits, divisors), f_div(logits, divisors));
    const vfloat clamped = f_min(f_all(MAX_LOGIT), f_max(f_all(-MAX_LOGIT), scaled));
    const vfloat magnitudes = f_max_size(f_all(0.0f), logits);
    const vfloat loss = f_add(f_mul(counts, f_all(settings->frequency_penalty)), f_all(settings->presence_penalty));
    return f_sub(f_if_at_least(f_all(FLT_MAX), magnitudes, clamped, logits), loss);
}

// Penalises the tokens below `end_token` that the pass has not yet come to.
static void penalise_until(struct penalty_pass *pass, int end_token) {
    const struct history *history = pass->history;
    while (pass->next < pass->end && history->window_tokens[pass->next] < end_token) {
        const struct history_settings *settings = &history->settings;
        const int32_t *tokens = history->window_tokens + pass->next;
        const int32_t *window_counts = history->window_counts + pass->next;
        const int max_count = min_int(PENALTIES_AT_ONCE, pass->end - pass->next);
        float *row = pass->row;
        float logits[PENALTIES_AT_ONCE], counts[PENALTIES_AT_ONCE], divisors[PENALTIES_AT_ONCE];

        int count = 0;
        for (; count < max_count && tokens[count] < end_token; count++) logits[count] = row[tokens[count]];
        for (int i = 0; i < count; i++) counts[i] = window_counts[i];
        for (int i = count; i % 8; i++) logits[i] = counts[i] = divisors[i] = 1;  // pads the last vector
        const bool has_slope = settings->older_repeat_penalty != settings->repeat_penalty;
        if (has_slope)
            for (int i = 0; i < count; i++) divisors[i] = repeat_divisor(history, tokens[i]);

        for (int i = 0; i < count; i += 8) {
            const vfloat divisor = has_slope ? f_load(divisors + i) : f_all(settings->repeat_penalty);
            f_store(logits + i, penalised_logits(settings, f_load(logits + i), divisor, f_load(counts + i)));
        }
        for (int i = 0; i < count; i++) row[tokens[i]] = logits[i];
        pass->next += count;
    }
}

// Penalises the rest of the row, and puts back the logits that were set aside.
static void finish_penalties(struct penalty_pass *pass) {
    penalise_until(pass, INT32_MAX);
    for (int i = 0; i < pass->num_set_aside; i++) {
        const struct dry_token *listed = &pass->history->dry_tokens[i];
        pass->row[listed->token] = listed->value;
    }
}
