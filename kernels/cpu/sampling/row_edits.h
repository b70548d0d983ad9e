// The operations that change logits without ranking them: guidance, masks, sparse edits and temperature.
#pragma once

#include "sampling/full_vocabulary.h"
#include "sampling/history.h"

enum { EDITS_PER_TASK = 2048, EDITS_PREFETCHED = 16 };

static void guide_row(const void *context, int index) {
    const struct guide_op *op = context;
    const int width = op->logits.width;
    const float scale = op->scales[index];
    float *restrict row = logit_row(&op->logits, index);
    const float *restrict negative_row = op->logits.data + (size_t)op->negative_rows[index] * width;
    const float log_total = log_sum_exp(row, width);
    const float negative_log_total = log_sum_exp(negative_row, width);
    for (int i = 0; i < width; i++) {
        const float negative = negative_row[i] - negative_log_total;
        row[i] = negative + scale * (row[i] - log_total - negative);
    }
}

DEFINE_ROW_OPERATION(guide)

static void mask_row(const void *context, int index) {
    const struct mask_op *op = context;
    const int width = op->logits.width;
    const int32_t *allowed = op->allowed + (size_t)index * divide_up(width, 32);
    float *row = logit_row(&op->logits, index);
    for (int first = 0; first < width; first += 32) {
        const uint32_t bits = allowed[first / 32];
        if (!bits && first + 32 <= width) {
            UNROLL for (int i = 0; i < 32; i += 8) f_store(row + first + i, f_all(-INFINITY));
            continue;
        }
        for (uint32_t banned = ~bits; banned; banned &= banned - 1) {
            const int token = first + __builtin_ctz(banned);
            if (token >= width) break;
            row[token] = -INFINITY;
        }
    }
}

DEFINE_ROW_OPERATION(mask)

static void edit_task(const void *context, int task) {
    const struct edit_op *op = context;
    const int end = min_int(op->logits.count, (task + 1) * EDITS_PER_TASK);
    for (int i = task * EDITS_PER_TASK; i < end; i++) {
        const int later = min_int(i + EDITS_PREFETCHED, end - 1);
        prefetch(logit_row(&op->logits, later) + op->tokens[later], 0, 1);
        float *logit = logit_row(&op->logits, i) + op->tokens[i];
        *logit = edited_logit(*logit, op->divisors[i], op->biases[i]);
    }
}

static bool run_edit(struct device *device, const void *args) {
    const struct edit_op *op = args;
    pool_for(device->pool, divide_up(op->logits.count, EDITS_PER_TASK), edit_task, op);
    return true;
}

// Divides a row by its divisor. A finite logit stays finite, and any other stays as it is.
static void divide_row(const void *context, int index) {
    const struct divide_op *op = context;
    const int width = op->logits.width;
    float *row = logit_row(&op->logits, index);
    for (int first = 0; first < width; first += 8) {
        const vfloat logits = load_logits(row, width, first);
        const vfloat divided = f_div(logits, f_all(op->divisors[index]));
        const vfloat clamped = f_min(f_all(MAX_LOGIT), f_max(f_all(-MAX_LOGIT), divided));
        const vfloat magnitudes = f_max_size(f_all(0.0f), logits);
        f_store_some(row + first, width - first, f_if_at_least(f_all(FLT_MAX), magnitudes, clamped, logits));
    }
}

DEFINE_ROW_OPERATION(divide)
