// The sampler's stages on one row's candidates, and the draw that ends them. Nothing here depends on another row.
// workers/sampling/stages.py has the table of stages.
//
// The survivors are the candidates that no stage has dropped yet. Between stages they are sorted best first.
// Probabilities are doubles, and are summed from the best on. They come from the C library's exp, whose last bit may
// differ between systems: that changes about one draw in 10^15.
#include <stdlib.h>

#include "sampling/history.h"
#include "sampling/keys.h"

static const double MIN_TEMPERATURE = 1e-20, MAX_TEMPERATURE = 1e30;  // as in workers/sampling/full_vocabulary.py

// A number that a stage notes for a candidate.
struct score {
    double value;
    int id;  // the candidate's index for typical sampling, and its token for adaptive-p
};

struct candidates {
    const struct stage_settings *settings;
    int32_t *tokens;  // [count]
    float *logits;    // [count]
    int count;        // of survivors

    // Scratch space, each with room for every candidate.
    double *weights;  // what `compute_weights` last wrote
    uint64_t *keys;
    struct score *scores;
};

// What the stages share.

static double clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

// A candidate's logit minus the best one, so 0 or less.
static double relative_logit(const struct candidates *row, int i) { return (double)row->logits[i] - row->logits[0]; }

static void set_logit(struct candidates *row, int i, double logit) {
    row->logits[i] = clamp(logit, -MAX_LOGIT, MAX_LOGIT);
}

// Writes each survivor's weight, e^(logit - best), and returns their sum.
static double compute_weights(const struct candidates *row) {
    double total = 0;
    for (int i = 0; i < row->count; i++) {
        row->weights[i] = exp(relative_logit(row, i));
        total += row->weights[i];
    }
    return total;
}

// The survivors' entropy, in nats. `total` is what `compute_weights` has just returned.
static double entropy(const struct candidates *row, double total) {
    const double log_total = log(total);
    double sum = 0;
    for (int i = 0; i < row->count; i++) sum -= row->weights[i] / total * (relative_logit(row, i) - log_total);
    return sum;
}

// Drops the candidates at the end whose logit is -inf or NaN.
static void drop_banned(struct candidates *row) {
    while (row->count && !(row->logits[row->count - 1] > -INFINITY)) row->count--;
}

// Puts the candidates best first again, after a stage has changed their logits.
static void sort_candidates(struct candidates *row) {
    for (int i = 0; i < row->count; i++) row->keys[i] = sort_key(row->logits[i], row->tokens[i]);
    select_keys(row->keys, row->count, row->count, true);
    for (int i = 0; i < row->count; i++) {
        row->tokens[i] = token_of_key(row->keys[i]);
        row->logits[i] = logit_of_key(row->keys[i]);
    }
    drop_banned(row);
}

// Keeps the first `count`, but at least `min_keep` and at least one.
static void keep_first(struct candidates *row, double count, double min_keep) {
    row->count = (int)clamp(fmax(count, min_keep), 1, row->count);
}

// Keeps the candidates whose logit is no more than `depth` below the best.
static void keep_within(struct candidates *row, double depth, double min_keep) {
    int count = 0;
    while (count < row->count && relative_logit(row, count) >= -depth) count++;
    keep_first(row, count, min_keep);
}

// The stages.

static void penalise(struct candidates *row, enum penalty penalty, struct history *history) {
    history_catch_up(history);
    history_apply(penalty, history, row->tokens, row->logits, row->count);
    sort_candidates(row);
}

// Keeps the candidates within top_n_sigma standard deviations of the best logit.
static void top_n_sigma(struct candidates *row) {
    double sum = 0, squares = 0;
    for (int i = 0; i < row->count; i++) sum += relative_logit(row, i);
    for (int i = 0; i < row->count; i++) {
        const double distance = relative_logit(row, i) - sum / row->count;
        squares += distance * distance;
    }
    keep_within(row, row->settings->top_n_sigma * sqrt(squares / row->count), 1);
}

// Keeps the candidates whose probability reaches top_a times the square of the best probability.
static void top_a(struct candidates *row) {
    keep_within(row, log(compute_weights(row)) - log(row->settings->top_a), 1);
}

// The size of the probabilities' second difference, at the candidate after i.
static double curvature(const struct candidates *row, double total, int i) {
    const double *weights = row->weights;
    return fabs((weights[i + 2] - weights[i + 1]) - (weights[i + 1] - weights[i])) / total;
}

// Tail-free sampling: cuts where the running sum of the curvature passes tfs_z of its total. If the total is next to
// nothing, each candidate counts as 1.
static void tail_free(struct candidates *row) {
    const int num_points = row->count - 2;
    const double total = compute_weights(row);
    double total_curvature = 0;
    for (int i = 0; i < num_points; i++) total_curvature += curvature(row, total, i);
    const bool is_flat = total_curvature <= 1e-6;
    const double limit = row->settings->tfs_z * (is_flat ? num_points : total_curvature);
    double sum = 0;
    for (int i = 0; i < num_points; i++) {
        sum += is_flat ? 1 : curvature(row, total, i);
        if (sum > limit && i >= fmax(row->settings->min_keep, 1)) {
            row->count = i;
            return;
        }
    }
}

// For qsort: the lower value first, and then the lower id.
static int compare_scores(const void *left_pointer, const void *right_pointer) {
    const struct score *left = left_pointer, *right = right_pointer;
    if (left->value < right->value) return -1;
    if (left->value > right->value) return 1;
    return left->id - right->id;
}

// Keeps the candidates whose surprise (-log p) is nearest the entropy, until their probabilities pass typical_p.
static void typical(struct candidates *row) {
    const double total = compute_weights(row);
    const double offset = entropy(row, total) - log(total);
    for (int i = 0; i < row->count; i++)
        row->scores[i] = (struct score){.value = fabs(relative_logit(row, i) + offset), .id = i};
    qsort(row->scores, row->count, sizeof *row->scores, compare_scores);
    double mass = 0;
    for (int i = 0; i < row->count; i++) {
        const int index = row->scores[i].id;
        if (mass > row->settings->typical_p && i >= row->settings->min_keep) row->logits[index] = -INFINITY;
        mass += row->weights[index] / total;
    }
    sort_candidates(row);
}

// Keeps the fewest of the best candidates whose probabilities add up to top_p.
static void top_p(struct candidates *row) {
    const double wanted = row->settings->top_p * compute_weights(row);
    double mass = 0;
    int count = 0;
    for (; count < row->count && mass < wanted; count++) mass += row->weights[count];
    keep_first(row, count, row->settings->min_keep);
}

// XTC excludes the top choices: of the candidates that reach xtc_threshold, it drops all but the least likely.
static void xtc(struct candidates *row) {
    const double total = compute_weights(row), threshold = row->settings->xtc_threshold;
    int num_dropped = 0;
    while (num_dropped + 1 < row->count && row->weights[num_dropped + 1] / total >= threshold) num_dropped++;
    if (row->count - num_dropped < row->settings->min_keep) return;
    row->count -= num_dropped;
    memmove(row->tokens, row->tokens + num_dropped, row->count * sizeof *row->tokens);
    memmove(row->logits, row->logits + num_dropped, row->count * sizeof *row->logits);
}

static void apply_temperature(struct candidates *row, double temperature) {
    temperature = clamp(temperature, MIN_TEMPERATURE, MAX_TEMPERATURE);
    for (int i = 0; i < row->count; i++) set_logit(row, i, row->logits[i] / temperature);
}

// Quadratic sampling: bends the logits below the best into a parabola, or with a curve into a cubic.
static void smooth(struct candidates *row) {
    const double factor = row->settings->smoothing_factor, curve = row->settings->smoothing_curve;
    for (int i = 1; i < row->count; i++) {
        const double relative = relative_logit(row, i);
        const double shape = (curve - 1) * relative - (3 - curve);
        set_logit(row, i, row->logits[0] + factor / 2 * relative * relative * shape);
    }
}

// A temperature that follows the entropy, and then smoothing.
static void dynamic_temperature(struct candidates *row) {
    const struct stage_settings *settings = row->settings;
    const double range = fmax(settings->dynatemp_range, 0);
    const double low = fmax(settings->temperature - range, 0), high = settings->temperature + range;
    const double max_entropy = log(max_int(row->count, 2));
    const double relative_entropy = clamp(entropy(row, compute_weights(row)) / max_entropy, 0, 1);
    const double temperature = low + (high - low) * pow(relative_entropy, settings->dynatemp_exponent);
    if (!(temperature > 0)) row->count = 1;
    apply_temperature(row, temperature);
    if (settings->smoothing_factor > 0) smooth(row);
    sort_candidates(row);
}

// Favours the probabilities that would bring the running average to the target. It leaves each token's earlier
// probability in `scores`, for `next_adaptive_average`.
static void adaptive_p(struct candidates *row, double average) {
    const double total = compute_weights(row);
    const double aim = clamp(2 * row->settings->adaptive_target - average, 0, 1);
    for (int i = 0; i < row->count; i++) {
        const double probability = row->weights[i] / total;
        const double distance = fabs(probability - aim) / 0.3;
        row->scores[i] = (struct score){.value = probability, .id = row->tokens[i]};
        set_logit(row, i, 5 - 10 * distance * distance / (1 + distance));
    }
    sort_candidates(row);
}

// Adaptive-p's running average once `token` is drawn.
static double next_adaptive_average(const struct candidates *row, double average, int token) {
    const struct score *drawn = row->scores;
    while (drawn->id != token) drawn++;
    const double decay = fmin(row->settings->adaptive_decay, 0.99);
    return decay * average + (1 - decay) * drawn->value;
}

enum { INFILL_CANDIDATES = 256 };  // Each is compared with every other.
static const double INFILL_MIN_PROBABILITY = 0.2;

// Whether the text of `token` is not empty, and is the start of that of `other`.
static bool is_prefix(const struct pieces *pieces, int token, int other) {
    const int32_t *starts = pieces->starts;
    const int length = starts[token + 1] - starts[token];
    if (!length || length > starts[other + 1] - starts[other]) return false;
    return !memcmp(pieces->bytes + starts[token], pieces->bytes + starts[other], length);
}

// Where one candidate's text starts another's, moves the weight of the lighter to the heavier.
static void merge_prefixes(struct candidates *row, const struct pieces *pieces) {
    double *weights = row->weights;
    for (int i = 0; i < row->count; i++)
        for (int j = 0; j < row->count && weights[i] > 0; j++) {
            if (i == j || !(weights[j] > 0) || !is_prefix(pieces, row->tokens[i], row->tokens[j])) continue;
            const int kept = weights[j] > weights[i] ? j : i, dropped = i + j - kept;
            weights[kept] += weights[dropped];
            weights[dropped] = 0;
        }
}

// Drops the candidates that are text and weigh less than `min_weight`. Returns how many such remain, and sets `total`
// to the weight of all that remain.
static int drop_light_text(struct candidates *row, const struct pieces *pieces, double min_weight, double *total) {
    int count = 0, text_count = 0;
    *total = 0;
    for (int i = 0; i < row->count; i++) {
        const bool is_text = !pieces->is_end[row->tokens[i]];
        if (is_text && row->weights[i] < min_weight) continue;
        text_count += is_text;
        *total += row->weights[i];
        row->tokens[count] = row->tokens[i];
        row->logits[count] = row->logits[i];
        row->weights[count++] = row->weights[i];
    }
    row->count = count;
    return text_count;
}

// For code completion: ends the answer unless the model is sure how it goes on. The survivors keep their logits.
static void infill(struct candidates *row, const struct candidate_draw *draw) {
    const struct pieces *pieces = draw->pieces;
    const int best_token = row->tokens[0];
    const float best_logit = row->logits[0];
    double total = compute_weights(row), end_weight = 0;
    for (int i = 0; i < row->count; i++) end_weight += pieces->is_end[row->tokens[i]] ? row->weights[i] : 0;
    if (3 * end_weight * row->count > total - end_weight) {
        drop_light_text(row, pieces, INFINITY, &total);
        return;
    }
    row->count = min_int(row->count, INFILL_CANDIDATES);
    merge_prefixes(row, pieces);
    const int text_count = drop_light_text(row, pieces, INFILL_MIN_PROBABILITY * total, &total);
    if (text_count) drop_light_text(row, pieces, total / (text_count + 1), &total);
    if (text_count && row->count) return;
    row->count = 1;
    row->tokens[0] = draw->end_token < 0 ? best_token : draw->end_token;
    row->logits[0] = best_logit;
}

static void run_stage(struct candidates *row, enum stage stage, const struct candidate_draw *draw) {
    const struct stage_settings *settings = row->settings;
    switch (stage) {
    case STAGE_TOP_K: keep_first(row, settings->top_k, 1); break;
    case STAGE_PENALTIES: penalise(row, PENALTIES, draw->history); break;
    case STAGE_DRY: penalise(row, DRY, draw->history); break;
    case STAGE_TOP_N_SIGMA: top_n_sigma(row); break;
    case STAGE_TOP_A: top_a(row); break;
    case STAGE_TAIL_FREE: tail_free(row); break;
    case STAGE_TYPICAL: typical(row); break;
    case STAGE_TOP_P: top_p(row); break;
    case STAGE_MIN_P: keep_within(row, -log(settings->min_p), settings->min_keep); break;
    case STAGE_XTC: xtc(row); break;
    case STAGE_TEMPERATURE: apply_temperature(row, settings->temperature); break;
    case STAGE_DYNAMIC_TEMPERATURE: dynamic_temperature(row); break;
    case STAGE_GREEDY: row->count = 1; break;
    case STAGE_ADAPTIVE_P: adaptive_p(row, draw->adaptive_average); break;
    case STAGE_INFILL: infill(row, draw); break;
    case STAGE_END: break;
    }
}

// The draw.

// A token's own exponentially distributed random number, hashed by SplitMix64 from its id and the draw's `uniform`.
static double exponential_noise(double uniform, int token) {
    uint64_t bits = ((uint64_t)(uniform * 0x1p32) << 32 | (uint32_t)token) * 0x9e3779b97f4a7c15u + 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return -log(((double)((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52);
}

// Gumbel-max sampling: the token with the largest weight / noise wins, which it does with just its probability.
// The noise belongs to the token and not to its rank, so a draft model with similar logits mostly draws the same one.
static void draw_token(const struct candidates *row, struct candidate_draw *draw) {
    compute_weights(row);
    double best = 0, runner_up = 0;
    for (int i = 0; i < row->count; i++) {
        const double score = row->weights[i] / exponential_noise(draw->uniform, row->tokens[i]);
        runner_up = fmax(runner_up, fmin(score, best));
        if (score > best) {
            best = score;
            draw->token = row->tokens[i];
        }
    }
    draw->margin = log(best / runner_up);
}

// Runs the draw's stages on a row, and then draws from the survivors.
static void sample_row(struct candidates *row, struct candidate_draw *draw) {
    const int width = row->count;
    drop_banned(row);
    if (row->count && !isfinite(row->logits[0])) row->count = 0;
    enum stage last_stage = STAGE_END;
    for (const enum stage *stage = draw->stages; row->count && *stage != STAGE_END; stage++) {
        run_stage(row, *stage, draw);
        last_stage = *stage;
    }
    for (int i = row->count; i < width; i++) row->logits[i] = -INFINITY;
    if (!row->count) {
        draw->token = -1;
        return;
    }
    draw_token(row, draw);
    if (last_stage == STAGE_ADAPTIVE_P)
        draw->adaptive_average = next_adaptive_average(row, draw->adaptive_average, draw->token);
}

bool treadle_draw_candidates(struct candidate_draw *draws, int count, int32_t *tokens, float *logits, int width) {
    double *weights = malloc(width * sizeof *weights);
    uint64_t *keys = malloc(width * sizeof *keys);
    struct score *scores = malloc(width * sizeof *scores);
    const bool has_memory = weights && keys && scores;
    for (int i = 0; has_memory && i < count; i++) {
        struct candidates row = {
            .settings = draws[i].settings,
            .tokens = tokens + (size_t)i * width,
            .logits = logits + (size_t)i * width,
            .count = width,
            .weights = weights,
            .keys = keys,
            .scores = scores,
        };
        sample_row(&row, &draws[i]);
    }
    free(weights);
    free(keys);
    free(scores);
    return has_memory;
}

bool treadle_sort_candidates(int32_t *tokens, float *logits, int count) {
    uint64_t *keys = malloc(count * sizeof *keys);
    if (!keys) return false;
    sort_candidates(&(struct candidates){.tokens = tokens, .logits = logits, .count = count, .keys = keys});
    free(keys);
    return true;
}
