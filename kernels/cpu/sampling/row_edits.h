// What changes logits before they are cut: guidance, masks, sparse edits and temperature.
#pragma once

#include "sampling/wide_rows.h"

enum { EDITS_A_TASK = 2048, EDITS_AHEAD = 16 };

static void guide_row(const void *context, int index) {
    const struct guide_op *op = context;
    const int width = op->logits.width;
    float *restrict row = row_of(&op->logits, index);
    const float *restrict other = op->logits.data + (size_t)op->negative_rows[index] * width;
    const float total = log_sum_exp(row, width), other_total = log_sum_exp(other, width), scale = op->scales[index];
    for (int i = 0; i < width; i++) {
        const float negative = other[i] - other_total;
        row[i] = negative + scale * (row[i] - total - negative);
    }
}

static void mask_row(const void *context, int index) {
    const struct mask_op *op = context;
    const int width = op->logits.width;
    const int32_t *allowed = op->allowed + (size_t)index * divide_up(width, 32);
    float *row = row_of(&op->logits, index);
    for (int first = 0; first < width; first += 32) {
        const uint32_t bits = allowed[first / 32];
        if (!bits && first + 32 <= width) {
            UNROLL for (int i = 0; i < 32; i += 8) f_store(row + first + i, f_all(-INFINITY));
            continue;
        }
        for (uint32_t banned = ~bits; banned && first + __builtin_ctz(banned) < width; banned &= banned - 1)
            row[first + __builtin_ctz(banned)] = -INFINITY;
    }
}

static void edit_some(const void *context, int index) {
    const struct edit_op *op = context;
    const int end = min_int(op->logits.count, (index + 1) * EDITS_A_TASK);
    for (int i = index * EDITS_A_TASK; i < end; i++) {
        const int later = min_int(i + EDITS_AHEAD, end - 1);
        prefetch(row_of(&op->logits, later) + op->tokens[later], 0, 1);
        float *logit = row_of(&op->logits, i) + op->tokens[i];
        *logit = edited_logit(*logit, op->divisors[i], op->biases[i]);
    }
}

static void divide_row(const void *context, int index) {
    const struct divide_op *op = context;
    const int width = op->logits.width;
    float *row = row_of(&op->logits, index);
    for (int first = 0; first < width; first += 8) {
        const vfloat logits = logits_at(row, width, first);
        const vfloat stopped =
            f_min(f_all(MAX_LOGIT), f_max(f_all(-MAX_LOGIT), f_div(logits, f_all(op->divisors[index]))));
        const vfloat sizes = f_max_size(f_all(0.0f), logits);
        f_store_some(row + first, width - first, f_if_at_least(f_all(FLT_MAX), sizes, stopped, logits));
    }
}

static bool run_edit(struct device *device, const void *args) {
    const struct edit_op *op = args;
    pool_for(device->pool, divide_up(op->logits.count, EDITS_A_TASK), edit_some, op);
    return true;
}

FOR_EACH_ROW(guide)
FOR_EACH_ROW(mask)
FOR_EACH_ROW(divide)
