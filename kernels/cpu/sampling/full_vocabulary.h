// Sampling from whole rows of logits, in a few passes and with no sort. Every cut is a threshold on the logit.
#pragma once

#include "sampling/top_k.h"

enum { RUN_LOGITS = 256, DIGIT_BITS = 11 };

INLINE vfloat logits_at(const float *row, int width, int first) {
    return f_load_some(row + first, width - first, -INFINITY);
}

static float row_max(const float *row, int width) {
    vfloat maxima[4] = {f_all(-INFINITY), f_all(-INFINITY), f_all(-INFINITY), f_all(-INFINITY)};
    int first = 0;
    for (; first + 32 <= width; first += 32)
        UNROLL for (int i = 0; i < 4; i++) maxima[i] = f_max(f_load(row + first + 8 * i), maxima[i]);
    for (; first < width; first += 8) maxima[0] = f_max(logits_at(row, width, first), maxima[0]);
    return f_largest(f_max(f_max(maxima[0], maxima[1]), f_max(maxima[2], maxima[3])));
}

struct masses {
    double all, above;
};

// The sum of e^(logit - max) over the row, and over the logits that reach `floor`. Floats add up short runs only.
static struct masses row_masses(const float *row, int width, float max, float floor) {
    struct masses masses = {0, 0};
    for (int run = 0; run < width; run += RUN_LOGITS) {
        vfloat all = f_all(0.0f), above = f_all(0.0f);
        for (int first = run; first < min_int(run + RUN_LOGITS, width); first += 8) {
            vfloat logits = logits_at(row, width, first), weights = f_exp(f_sub(logits, f_all(max)));
            all = f_add(all, weights);
            above = f_add(above, f_if_at_least(logits, f_all(floor), weights, f_all(0.0f)));
        }
        masses.all += f_sum(all);
        masses.above += f_sum(above);
    }
    return masses;
}

static float log_sum_exp(const float *row, int width) {
    const float max = row_max(row, width);
    return isinf(max) ? max : (float)(max + log(row_masses(row, width, max, max).all));
}

static void log_sum_exp_row(const void *context, int index) {
    const struct log_sum_exp_op *op = context;
    op->out[index] = log_sum_exp(row_of(&op->logits, index), op->logits.width);
}

FOR_EACH_ROW(log_sum_exp)

// The number of finite logits, and the sums of their distances from `centre` and of the squares of those.
static void row_moments(const float *row, int width, float centre, float unit, double moments[3]) {
    moments[0] = moments[1] = moments[2] = 0;
    for (int run = 0; run < width; run += RUN_LOGITS) {
        vfloat sums[3] = {f_all(0.0f), f_all(0.0f), f_all(0.0f)};
        for (int first = run; first < min_int(run + RUN_LOGITS, width); first += 8) {
            vfloat logits = logits_at(row, width, first), distances = f_mul(f_sub(logits, f_all(centre)), f_all(unit));
            distances = f_if_at_least(logits, f_all(-FLT_MAX), distances, f_all(0.0f));
            sums[0] = f_add(sums[0], f_if_at_least(logits, f_all(-FLT_MAX), f_all(1.0f), f_all(0.0f)));
            sums[1] = f_add(sums[1], distances);
            sums[2] = f_fma(distances, distances, sums[2]);
        }
        for (int i = 0; i < 3; i++) moments[i] += f_sum(sums[i]);
    }
}

// The first pass finds the mean, in a unit so small that nothing overflows. The second measures from there.
static void deviation_row(const void *context, int index) {
    const struct deviation_op *op = context;
    const float *row = row_of(&op->logits, index);
    double m[3];
    row_moments(row, op->logits.width, 0, 0x1p-64f, m);
    op->out[index] = 0;
    if (!m[0]) return;
    const double unit = m[2] > 0x1p-40 ? 0x1p-64 : 1;
    row_moments(row, op->logits.width, m[1] / m[0] * 0x1p64, unit, m);
    op->out[index] = sqrt(fmax(0, m[2] / m[0] - m[1] / m[0] * (m[1] / m[0]))) / unit;
}

FOR_EACH_ROW(deviation)

// What a cut keeps: the logits above `floor`, and the first `ties` of those equal to it.
struct threshold {
    float floor;
    int ties;
};

static void keep(float *row, int width, struct threshold threshold) {
    const vfloat floor = f_all(threshold.floor);
    for (int first = 0; first < width; first += 8) {
        vfloat logits = logits_at(row, width, first);
        f_store_some(row + first, width - first, f_if_at_least(logits, floor, logits, f_all(-INFINITY)));
        if (threshold.ties < width && f_lanes_at_least(logits, floor) & f_lanes_at_least(floor, logits))
            for (int i = first; i < min_int(first + 8, width); i++)
                if (row[i] == threshold.floor && threshold.ties-- <= 0) row[i] = -INFINITY;
    }
}

// The shortest run of best logits, none below `floor`, whose weights reach `wanted`. A weight is e^(logit - max) if
// `by_mass`, and else 1. The last logit's rank is found a digit at a time, from the weight that each digit holds.
static struct threshold find_threshold(const float *row, int width, float floor, float max, bool by_mass,
                                       double wanted) {
    uint32_t low = rank_of(floor), high = rank_of(max);
    while (low < high) {
        const int shift = max_int(0, 32 - __builtin_clz(high - low) - DIGIT_BITS);
        const vfloat lowest = f_all(logit_of(low)), highest = f_all(logit_of(high));
        double digits[1 << DIGIT_BITS] = {0};
        for (int first = 0; first < width; first += 8) {
            vfloat logits = logits_at(row, width, first);
            unsigned lanes = f_lanes_at_least(logits, lowest) & f_lanes_at_least(highest, logits);
            if (!lanes) continue;
            float weights[8];
            f_store(weights, by_mass ? f_exp(f_sub(logits, f_all(max))) : f_all(1.0f));
            for (; lanes; lanes &= lanes - 1) {
                const int lane = __builtin_ctz(lanes);
                const uint32_t offset = rank_of(row[first + lane]) - low;
                if (offset <= high - low) digits[offset >> shift] += weights[lane];  // 0 passes for -0 above
            }
        }
        uint32_t digit = (high - low) >> shift;
        for (; digit > 0 && digits[digit] < wanted; digit--) wanted -= digits[digit];
        low += digit << shift;
        if ((high - low) >> shift) high = low + (1u << shift) - 1;
    }
    const double ties = ceil(wanted / (by_mass ? exp_of(logit_of(low) - max) : 1));
    return (struct threshold){logit_of(low), ties < 1 ? 1 : ties < width ? (int)ties : width};
}

static void cut_row(const void *context, int index) {
    const struct cut_op *op = context;
    const int width = op->logits.width, top_k = op->top_k[index];
    const float top_p = op->top_p[index], depth = op->depths[index];
    float *row = row_of(&op->logits, index);
    const float max = row_max(row, width);
    if (isinf(max)) return;
    if (top_k > 0 && top_k < width) keep(row, width, find_threshold(row, width, -FLT_MAX, max, false, top_k));

    struct threshold threshold = {larger_float(max - depth, -FLT_MAX), width};
    if (top_p < 1) {
        // Below this floor all the logits together weigh less than what top-p drops.
        const float floor = larger_float(threshold.floor, (float)(max + log((1.0 - top_p) / width)) - 1);
        const struct masses masses = row_masses(row, width, max, floor);
        if (masses.above >= top_p * masses.all)
            threshold = find_threshold(row, width, floor, max, true, top_p * masses.all);
    }
    if (top_p >= 1 && isinf(depth)) return;
    if (op->min_keep[index] > 1) {
        const struct threshold least = find_threshold(row, width, -FLT_MAX, max, false, op->min_keep[index]);
        if (least.floor < threshold.floor || (least.floor == threshold.floor && least.ties > threshold.ties))
            threshold = least;
    }
    keep(row, width, threshold);
}

FOR_EACH_ROW(cut)

// Writes the weights of a run's logits, and returns their sum. After a cut most vectors hold nothing.
static double weigh_run(const float *row, int width, int run, float max, float *weights) {
    vfloat sums = f_all(0.0f);
    for (int i = 0; i < RUN_LOGITS && run + i < width; i += 8) {
        vfloat logits = logits_at(row, width, run + i), some = f_all(0.0f);
        if (f_lanes_at_least(logits, f_all(-FLT_MAX))) some = f_exp(f_sub(logits, f_all(max)));
        f_store(weights + i, some);
        sums = f_add(sums, some);
    }
    return f_sum(sums);
}

static void draw_row(const void *context, int index) {
    const struct draw_op *op = context;
    const int width = op->logits.width, runs = divide_up(width, RUN_LOGITS);
    const float *row = row_of(&op->logits, index), max = row_max(row, width);
    op->tokens[index] = -1;
    if (isinf(max)) return;

    float weights[RUN_LOGITS];
    double sums[runs], total = 0;
    for (int run = 0; run < runs; run++) sums[run] = total += weigh_run(row, width, run * RUN_LOGITS, max, weights);
    const double target = op->uniforms[index] * total;
    int run = 0;
    while (run < runs - 1 && sums[run] <= target) run++;
    weigh_run(row, width, run * RUN_LOGITS, max, weights);
    // If rounding leaves the target just beyond the run, its last live token is drawn.
    double sum = run ? sums[run - 1] : 0;
    for (int i = 0; i < min_int(RUN_LOGITS, width - run * RUN_LOGITS) && sum <= target; i++) {
        if (weights[i] > 0) op->tokens[index] = run * RUN_LOGITS + i;
        sum += weights[i];
    }
}

FOR_EACH_ROW(draw)
