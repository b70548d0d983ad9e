// Sampling over the full vocabulary, in a few passes and with no sort. Every cut is a threshold on the logit.
//
// A logit's weight is e^(logit - max). Floats add up the weights of one block of logits, and doubles add up the blocks.
#pragma once

#include <float.h>

#include "sampling/keys.h"
#include "sampling/logit_rows.h"

enum { LOGITS_PER_BLOCK = 256, RADIX_BITS = 11 };

static float max_logit(const float *row, int width) {
    vfloat maxima[4] = {f_all(-INFINITY), f_all(-INFINITY), f_all(-INFINITY), f_all(-INFINITY)};
    int first = 0;
    for (; first + 32 <= width; first += 32)
        UNROLL for (int i = 0; i < 4; i++) maxima[i] = f_max(f_load(row + first + 8 * i), maxima[i]);
    for (; first < width; first += 8) maxima[0] = f_max(load_logits(row, width, first), maxima[0]);
    return f_largest(f_max(f_max(maxima[0], maxima[1]), f_max(maxima[2], maxima[3])));
}

// The sum of all a row's weights, and the sum of the weights whose logits reach a floor.
struct row_masses {
    double all, above_floor;
};

static struct row_masses sum_weights(const float *row, int width, float max, float floor) {
    struct row_masses masses = {0, 0};
    for (int block = 0; block < width; block += LOGITS_PER_BLOCK) {
        vfloat all = f_all(0.0f), above_floor = f_all(0.0f);
        for (int first = block; first < min_int(block + LOGITS_PER_BLOCK, width); first += 8) {
            const vfloat logits = load_logits(row, width, first);
            const vfloat weights = f_exp(f_sub(logits, f_all(max)));
            all = f_add(all, weights);
            above_floor = f_add(above_floor, f_if_at_least(logits, f_all(floor), weights, f_all(0.0f)));
        }
        masses.all += f_sum(all);
        masses.above_floor += f_sum(above_floor);
    }
    return masses;
}

static float log_sum_exp(const float *row, int width) {
    const float max = max_logit(row, width);
    return isinf(max) ? max : (float)(max + log(sum_weights(row, width, max, max).all));
}

static void log_sum_exp_row(const void *context, int index) {
    const struct log_sum_exp_op *op = context;
    op->out[index] = log_sum_exp(logit_row(&op->logits, index), op->logits.width);
}

DEFINE_ROW_OPERATION(log_sum_exp)

// The number of a row's finite logits, the sum of their distances from a centre, and the sum of the squared distances.
struct row_moments {
    double count, sum, squares;
};

// Sums a row's moments about `centre`, with each distance multiplied by `scale`.
static struct row_moments sum_moments(const float *row, int width, float centre, float scale) {
    struct row_moments moments = {0, 0, 0};
    for (int block = 0; block < width; block += LOGITS_PER_BLOCK) {
        vfloat count = f_all(0.0f), sum = f_all(0.0f), squares = f_all(0.0f);
        for (int first = block; first < min_int(block + LOGITS_PER_BLOCK, width); first += 8) {
            const vfloat logits = load_logits(row, width, first);
            const vfloat scaled = f_mul(f_sub(logits, f_all(centre)), f_all(scale));
            const vfloat distances = f_if_at_least(logits, f_all(-FLT_MAX), scaled, f_all(0.0f));
            count = f_add(count, f_if_at_least(logits, f_all(-FLT_MAX), f_all(1.0f), f_all(0.0f)));
            sum = f_add(sum, distances);
            squares = f_fma(distances, distances, squares);
        }
        moments.count += f_sum(count);
        moments.sum += f_sum(sum);
        moments.squares += f_sum(squares);
    }
    return moments;
}

// The standard deviation of a row's finite logits. The first pass finds the mean, at a scale so small that nothing
// overflows. The second pass measures the distances from that mean.
static void deviation_row(const void *context, int index) {
    const struct deviation_op *op = context;
    const float *row = logit_row(&op->logits, index);
    const struct row_moments rough = sum_moments(row, op->logits.width, 0, 0x1p-64f);
    op->out[index] = 0;
    if (!rough.count) return;
    const double scale = rough.squares > 0x1p-40 ? 0x1p-64 : 1;
    const struct row_moments centred = sum_moments(row, op->logits.width, rough.sum / rough.count * 0x1p64, scale);
    const double mean = centred.sum / centred.count;
    op->out[index] = sqrt(fmax(0, centred.squares / centred.count - mean * mean)) / scale;
}

DEFINE_ROW_OPERATION(deviation)

// What a cut keeps: the logits above `floor`, and the first `ties` of those equal to it.
struct threshold {
    float floor;
    int ties;
};

INLINE bool keeps_more(struct threshold one, struct threshold other) {
    return one.floor < other.floor || (one.floor == other.floor && one.ties > other.ties);
}

// Sets to -inf the logits that the threshold does not keep.
static void apply_threshold(float *row, int width, struct threshold threshold) {
    const vfloat floor = f_all(threshold.floor);
    int ties_left = threshold.ties;
    for (int first = 0; first < width; first += 8) {
        const vfloat logits = load_logits(row, width, first);
        f_store_some(row + first, width - first, f_if_at_least(logits, floor, logits, f_all(-INFINITY)));
        if (ties_left >= width) continue;
        const unsigned tied_lanes = f_lanes_at_least(logits, floor) & f_lanes_at_least(floor, logits);
        if (!tied_lanes) continue;
        for (int i = first; i < min_int(first + 8, width); i++) {
            if (row[i] != threshold.floor) continue;
            if (ties_left <= 0) row[i] = -INFINITY;
            ties_left--;
        }
    }
}

// The threshold that keeps the fewest of the best logits, none below `floor`, that add up to `wanted`. A logit counts
// as its weight if `by_mass`, and else as 1.
//
// It is a radix select: the rank (see keys.h) of the last logit kept is found a digit at a time, from a histogram of
// that digit.
static struct threshold find_threshold(const float *row, int width, float floor, float max, bool by_mass,
                                       double wanted) {
    uint32_t low = rank_of_logit(floor), high = rank_of_logit(max);
    while (low < high) {
        const int shift = max_int(0, 32 - __builtin_clz(high - low) - RADIX_BITS);
        const vfloat lowest = f_all(logit_of_rank(low)), highest = f_all(logit_of_rank(high));
        double histogram[1 << RADIX_BITS] = {0};
        for (int first = 0; first < width; first += 8) {
            const vfloat logits = load_logits(row, width, first);
            unsigned lanes = f_lanes_at_least(logits, lowest) & f_lanes_at_least(highest, logits);
            if (!lanes) continue;
            float weights[8];
            f_store(weights, by_mass ? f_exp(f_sub(logits, f_all(max))) : f_all(1.0f));
            for (; lanes; lanes &= lanes - 1) {
                const int lane = __builtin_ctz(lanes);
                const uint32_t offset = rank_of_logit(row[first + lane]) - low;
                // Checked again by rank, since the float comparison cannot tell 0 from -0.
                if (offset <= high - low) histogram[offset >> shift] += weights[lane];
            }
        }
        uint32_t digit = (high - low) >> shift;
        for (; digit > 0 && histogram[digit] < wanted; digit--) wanted -= histogram[digit];
        low += digit << shift;
        if ((high - low) >> shift) high = low + (1u << shift) - 1;
    }
    const float last_logit = logit_of_rank(low);
    const double ties = ceil(wanted / (by_mass ? exp_of(last_logit - max) : 1));
    if (ties < 1) return (struct threshold){last_logit, 1};
    return (struct threshold){last_logit, ties < width ? (int)ties : width};
}

// The threshold that keeps the best `count` logits.
INLINE struct threshold threshold_for_count(const float *row, int width, float max, int count) {
    return find_threshold(row, width, -FLT_MAX, max, false, count);
}

static void cut_row(const void *context, int index) {
    const struct cut_op *op = context;
    const int width = op->logits.width, top_k = op->top_k[index], min_keep = op->min_keep[index];
    const float top_p = op->top_p[index], depth = op->depths[index];
    float *row = logit_row(&op->logits, index);
    const float max = max_logit(row, width);
    if (isinf(max)) return;
    if (top_k > 0 && top_k < width) apply_threshold(row, width, threshold_for_count(row, width, max, top_k));
    if (top_p >= 1 && isinf(depth)) return;

    struct threshold threshold = {.floor = larger_float(max - depth, -FLT_MAX), .ties = width};
    if (top_p < 1) {
        // Below this floor all the logits together weigh less than what top-p drops.
        const float floor = larger_float(threshold.floor, (float)(max + log((1.0 - top_p) / width)) - 1);
        const struct row_masses masses = sum_weights(row, width, max, floor);
        if (masses.above_floor >= top_p * masses.all)
            threshold = find_threshold(row, width, floor, max, true, top_p * masses.all);
    }
    if (min_keep > 1) {
        const struct threshold for_min_keep = threshold_for_count(row, width, max, min_keep);
        if (keeps_more(for_min_keep, threshold)) threshold = for_min_keep;
    }
    apply_threshold(row, width, threshold);
}

DEFINE_ROW_OPERATION(cut)

// Writes the `weights` [LOGITS_PER_BLOCK] of the block that begins at `first`, and returns their sum.
static double weigh_block(const float *row, int width, int first, float max, float *weights) {
    vfloat sums = f_all(0.0f);
    for (int i = 0; i < LOGITS_PER_BLOCK && first + i < width; i += 8) {
        const vfloat logits = load_logits(row, width, first + i);
        const bool has_survivor = f_lanes_at_least(logits, f_all(-FLT_MAX));  // After a cut, most vectors have none.
        const vfloat lane_weights = has_survivor ? f_exp(f_sub(logits, f_all(max))) : f_all(0.0f);
        f_store(weights + i, lane_weights);
        sums = f_add(sums, lane_weights);
    }
    return f_sum(sums);
}

// Draws a token. It finds the block in which the running sum of the weights passes the target, and then the token.
static void draw_row(const void *context, int index) {
    const struct draw_op *op = context;
    const int width = op->logits.width;
    const float *row = logit_row(&op->logits, index);
    const float max = max_logit(row, width);
    op->tokens[index] = -1;
    if (isinf(max)) return;

    const int num_blocks = divide_up(width, LOGITS_PER_BLOCK);
    float weights[LOGITS_PER_BLOCK];
    double running_sums[num_blocks];
    double total = 0;
    for (int block = 0; block < num_blocks; block++) {
        total += weigh_block(row, width, block * LOGITS_PER_BLOCK, max, weights);
        running_sums[block] = total;
    }
    const double target = op->uniforms[index] * total;
    int block = 0;
    while (block < num_blocks - 1 && running_sums[block] <= target) block++;

    const int first = block * LOGITS_PER_BLOCK;
    weigh_block(row, width, first, max, weights);
    // If rounding leaves the target just beyond the block, its last token with any weight is drawn.
    double sum = block ? running_sums[block - 1] : 0;
    for (int i = 0; i < min_int(LOGITS_PER_BLOCK, width - first) && sum <= target; i++) {
        if (weights[i] > 0) op->tokens[index] = first + i;
        sum += weights[i];
    }
}

DEFINE_ROW_OPERATION(draw)
