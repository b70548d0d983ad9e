// The sampler's stages on one row's candidates, and the draw that ends them. Nothing here depends on another row.
//
// Between stages the survivors are best first. Chances are doubles, and are summed from the best on. They come from
// the C library, whose last bit may differ between systems: that moves one draw in about 10^15.
#include <stdlib.h>

#include "sampling/history.h"
#include "sampling/keys.h"

static const double MIN_TEMPERATURE = 1e-20, MAX_TEMPERATURE = 1e30;  // as in workers/sampling/full_vocabulary.py

// A candidate's place, with a number to order it by.
struct ranked {
    double value;
    int index;
};

struct candidates {
    const struct stage_settings *settings;
    int32_t *tokens;
    float *logits;
    int count;  // of survivors

    // Scratch space, each with room for every candidate.
    double *weights;  // what `weigh` last wrote
    uint64_t *keys;
    struct ranked *ranked;
};

static double clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

static double below_best(const struct candidates *c, int i) { return (double)c->logits[i] - c->logits[0]; }

// Writes each survivor's e^(logit - best), and returns their sum.
static double weigh(const struct candidates *c) {
    double total = 0;
    for (int i = 0; i < c->count; i++) total += c->weights[i] = exp(below_best(c, i));
    return total;
}

static double entropy(const struct candidates *c, double total) {
    const double log_total = log(total);
    double sum = 0;
    for (int i = 0; i < c->count; i++) sum -= c->weights[i] / total * (below_best(c, i) - log_total);
    return sum;
}

static void count_survivors(struct candidates *c) {
    while (c->count && !(c->logits[c->count - 1] > -INFINITY)) c->count--;
}

static void sort(struct candidates *c) {
    for (int i = 0; i < c->count; i++) c->keys[i] = key_of(c->logits[i], c->tokens[i]);
    select_keys(c->keys, c->count, c->count, true);
    for (int i = 0; i < c->count; i++) c->tokens[i] = ~(uint32_t)c->keys[i], c->logits[i] = logit_of(c->keys[i] >> 32);
    count_survivors(c);
}

// Keeps the first `count`, but at least `least` and at least one.
static void keep_first(struct candidates *c, double count, double least) {
    c->count = (int)clamp(fmax(count, least), 1, c->count);
}

// Keeps those that lie no more than `depth` below the best.
static void keep_within(struct candidates *c, double depth, double least) {
    int count = 0;
    while (count < c->count && below_best(c, count) >= -depth) count++;
    keep_first(c, count, least);
}

static void set_logit(struct candidates *c, int i, double logit) { c->logits[i] = clamp(logit, -MAX_LOGIT, MAX_LOGIT); }

static void divide(struct candidates *c, double temperature) {
    temperature = clamp(temperature, MIN_TEMPERATURE, MAX_TEMPERATURE);
    for (int i = 0; i < c->count; i++) set_logit(c, i, c->logits[i] / temperature);
}

static void penalise(struct candidates *c, enum penalty penalty, struct history *history) {
    history_catch_up(history);
    history_apply(penalty, history, c->tokens, c->logits, c->count);
    sort(c);
}

static void top_n_sigma(struct candidates *c) {
    double sum = 0, squares = 0;
    for (int i = 0; i < c->count; i++) sum += below_best(c, i);
    for (int i = 0; i < c->count; i++) {
        const double distance = below_best(c, i) - sum / c->count;
        squares += distance * distance;
    }
    keep_within(c, c->settings->top_n_sigma * sqrt(squares / c->count), 1);
}

// How sharply the chances bend at the candidate after i.
static double bend(const struct candidates *c, double total, int i) {
    return fabs((c->weights[i + 2] - c->weights[i + 1]) - (c->weights[i + 1] - c->weights[i])) / total;
}

// Cuts where the bends so far pass a share of them all. Where there are next to none, each counts the same.
static void tail_free(struct candidates *c) {
    const int bends = c->count - 2;
    const double total = weigh(c);
    double all = 0, sum = 0;
    for (int i = 0; i < bends; i++) all += bend(c, total, i);
    const bool is_flat = all <= 1e-6;
    for (int i = 0; i < bends; i++) {
        sum += is_flat ? 1 : bend(c, total, i);
        if (sum > c->settings->tfs_z * (is_flat ? bends : all) && i >= fmax(c->settings->min_keep, 1)) {
            c->count = i;
            return;
        }
    }
}

static int compare_ranked(const void *one, const void *other) {
    const struct ranked *a = one, *b = other;
    return a->value < b->value ? -1 : a->value > b->value ? 1 : a->index - b->index;
}

// Keeps those whose surprise is nearest the entropy, until they hold the mass.
static void typical(struct candidates *c) {
    const double total = weigh(c), offset = entropy(c, total) - log(total);
    for (int i = 0; i < c->count; i++) c->ranked[i] = (struct ranked){fabs(below_best(c, i) + offset), i};
    qsort(c->ranked, c->count, sizeof *c->ranked, compare_ranked);
    double mass = 0;
    for (int i = 0; i < c->count; i++) {
        const int index = c->ranked[i].index;
        if (mass > c->settings->typical_p && i >= c->settings->min_keep) c->logits[index] = -INFINITY;
        mass += c->weights[index] / total;
    }
    sort(c);
}

static void top_p(struct candidates *c) {
    const double wanted = c->settings->top_p * weigh(c);
    int count = 0;
    for (double mass = 0; count < c->count && mass < wanted; count++) mass += c->weights[count];
    keep_first(c, count, c->settings->min_keep);
}

// Drops all but the last of those that reach the threshold.
static void xtc(struct candidates *c) {
    const double total = weigh(c);
    int dropped = 0;
    while (dropped + 1 < c->count && c->weights[dropped + 1] / total >= c->settings->xtc_threshold) dropped++;
    if (c->count - dropped < c->settings->min_keep) return;
    c->count -= dropped;
    memmove(c->tokens, c->tokens + dropped, c->count * sizeof *c->tokens);
    memmove(c->logits, c->logits + dropped, c->count * sizeof *c->logits);
}

// A temperature that follows the entropy, and then smoothing.
static void shaped_temperature(struct candidates *c) {
    const struct stage_settings *s = c->settings;
    const double spread = fmax(s->dynatemp_range, 0), low = fmax(s->temperature - spread, 0);
    const double disorder = clamp(entropy(c, weigh(c)) / log(max_int(c->count, 2)), 0, 1);
    const double temperature = low + (s->temperature + spread - low) * pow(disorder, s->dynatemp_exponent);
    if (!(temperature > 0)) c->count = 1;
    divide(c, temperature);
    for (int i = 1; s->smoothing_factor > 0 && i < c->count; i++) {
        const double below = below_best(c, i), shape = (s->smoothing_curve - 1) * below - (3 - s->smoothing_curve);
        set_logit(c, i, c->logits[0] + s->smoothing_factor / 2 * below * below * shape);
    }
    sort(c);
}

// Favours the chances that would bring the average to the target. `ranked` keeps each token's chance from before.
static void adaptive_p(struct candidates *c, double average) {
    const double total = weigh(c), aim = clamp(2 * c->settings->adaptive_target - average, 0, 1);
    for (int i = 0; i < c->count; i++) {
        const double chance = c->weights[i] / total, distance = fabs(chance - aim) / 0.3;
        c->ranked[i] = (struct ranked){chance, c->tokens[i]};
        set_logit(c, i, 5 - 10 * distance * distance / (1 + distance));
    }
    sort(c);
}

// Adaptive-p's average once `token` is drawn.
static double next_average(const struct candidates *c, double average, int token) {
    const struct ranked *earlier = c->ranked;
    while (earlier->index != token) earlier++;
    const double decay = fmin(c->settings->adaptive_decay, 0.99);
    return decay * average + (1 - decay) * earlier->value;
}

static void run_stage(struct candidates *c, enum stage stage, const struct draw *draw) {
    const struct stage_settings *s = c->settings;
    switch (stage) {
    case STAGE_TOP_K: keep_first(c, s->top_k, 1); break;
    case STAGE_PENALTIES: penalise(c, PENALTIES, draw->history); break;
    case STAGE_DRY: penalise(c, DRY, draw->history); break;
    case STAGE_TOP_N_SIGMA: top_n_sigma(c); break;
    case STAGE_TOP_A: keep_within(c, log(weigh(c)) - log(s->top_a), 1); break;
    case STAGE_TFS_Z: tail_free(c); break;
    case STAGE_TYP_P: typical(c); break;
    case STAGE_TOP_P: top_p(c); break;
    case STAGE_MIN_P: keep_within(c, -log(s->min_p), s->min_keep); break;
    case STAGE_XTC: xtc(c); break;
    case STAGE_TEMPERATURE: divide(c, s->temperature); break;
    case STAGE_SHAPED_TEMPERATURE: shaped_temperature(c); break;
    case STAGE_GREEDY: c->count = 1; break;
    case STAGE_ADAPTIVE_P: adaptive_p(c, draw->average); break;
    case STAGE_END: break;
    }
}

// The first token at which the running sum of the chances passes the uniform.
static int draw_token(const struct candidates *c, double uniform) {
    const double target = uniform * weigh(c);
    int i = 0;
    for (double sum = c->weights[0]; sum <= target && i + 1 < c->count; sum += c->weights[i]) i++;
    return c->tokens[i];
}

static void draw_row(struct candidates c, struct draw *draw) {
    const int width = c.count;
    count_survivors(&c);
    if (c.count && !isfinite(c.logits[0])) c.count = 0;
    enum stage last = STAGE_END;
    for (const enum stage *next = draw->stages; c.count && *next != STAGE_END; next++)
        run_stage(&c, last = *next, draw);
    for (int i = c.count; i < width; i++) c.logits[i] = -INFINITY;
    draw->token = c.count ? draw_token(&c, draw->uniform) : -1;
    if (c.count && last == STAGE_ADAPTIVE_P) draw->average = next_average(&c, draw->average, draw->token);
}

bool treadle_draw_candidates(struct draw *draws, int count, int32_t *tokens, float *logits, int width) {
    double *weights = malloc(width * sizeof *weights);
    uint64_t *keys = malloc(width * sizeof *keys);
    struct ranked *ranked = malloc(width * sizeof *ranked);
    const bool has_room = weights && keys && ranked;
    for (int row = 0; has_room && row < count; row++, tokens += width, logits += width)
        draw_row((struct candidates){draws[row].settings, tokens, logits, width, weights, keys, ranked}, &draws[row]);
    free(weights), free(keys), free(ranked);
    return has_room;
}

bool treadle_sort_candidates(int32_t *tokens, float *logits, int count) {
    struct candidates c = {.tokens = tokens, .logits = logits, .count = count, .keys = malloc(count * sizeof *c.keys)};
    if (!c.keys) return false;
    sort(&c);
    free(c.keys);
    return true;
}
