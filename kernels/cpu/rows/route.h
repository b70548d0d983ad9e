// Chooses each row's experts from its router's logits. `RoutingRule` in kernels/tensors.py gives the rule.
#pragma once

#include "rows/activations.h"
#include "runtime/device.h"

// Finds the `wanted` largest of `count` values by insertion, and lists their indices in `order`, the best first.
// The lower index wins a tie. `order` needs room for one more.
static void find_best(const float *values, int count, int wanted, int32_t *order) {
    float best[MAX_EXPERTS + 1];
    for (int index = 0; index < count; index++) {
        const float value = larger_float(values[index], -INFINITY);
        int rank = min_int(index, wanted);
        for (; rank && value > best[rank - 1]; rank--) {
            best[rank] = best[rank - 1];
            order[rank] = order[rank - 1];
        }
        best[rank] = value;
        order[rank] = index;
    }
}

static void find_probabilities(const struct route_op *op, const float *logits, float *probabilities) {
    const int experts = op->logits.width;
    if (op->is_sigmoid) {
        for (int i = 0; i < experts; i += LANES)
            f_store(probabilities + i, f_sigmoid(f_load_some(logits + i, experts - i, 0)));
        return;
    }
    float largest = -INFINITY, total = 0;
    for (int i = 0; i < experts; i++) largest = larger_float(logits[i], largest);
    for (int i = 0; i < experts; i += LANES)
        f_store(probabilities + i, f_exp(f_sub(f_load_some(logits + i, experts - i, 0), f_all(largest))));
    for (int i = 0; i < experts; i++) total += probabilities[i];
    for (int i = 0; i < experts; i++) probabilities[i] /= total;
}

// Sets to -inf the ranks of the experts in all but the best groups.
static void drop_groups(const struct route_op *op, float *ranks) {
    const int size = op->logits.width / op->groups;
    const int counted = min_int(size, op->is_sigmoid ? 2 : 1);
    float worths[MAX_EXPERTS];
    int32_t order[MAX_EXPERTS + 1];
    for (int group = 0; group < op->groups; group++) {
        find_best(ranks + group * size, size, counted, order);
        worths[group] = 0;
        for (int i = 0; i < counted; i++) worths[group] += ranks[group * size + order[i]];
    }
    find_best(worths, op->groups, op->groups, order);
    for (int rank = op->used_groups; rank < op->groups; rank++)
        for (int i = 0; i < size; i++) ranks[order[rank] * size + i] = -INFINITY;
}

static void route_row(const void *context, int row) {
    const struct route_op *op = context;
    const int experts = op->logits.width;
    const int used = op->routing.width / 2;
    const float *logits = op->logits.data + (size_t)row * experts;
    float *chosen = op->routing.data + (size_t)row * op->routing.width;
    float *weights = chosen + used;

    // Probabilities rise with the logits. So unless something is added to them, the logits themselves serve as ranks.
    const bool ranks_by_logits = !op->choice_bias && op->groups == 1;
    const bool is_softmax_of_chosen = ranks_by_logits && !op->is_sigmoid && op->renormalises;
    float probabilities[MAX_EXPERTS], ranks[MAX_EXPERTS];
    if (!is_softmax_of_chosen) find_probabilities(op, logits, probabilities);
    if (!ranks_by_logits) {
        for (int i = 0; i < experts; i++) ranks[i] = probabilities[i] + (op->choice_bias ? op->choice_bias[i] : 0);
        if (op->groups > 1) drop_groups(op, ranks);
    }
    int32_t order[MAX_USED_EXPERTS + 1] = {0};
    find_best(ranks_by_logits ? logits : ranks, experts, used, order);

    float total = 0;
    for (int rank = 0; rank < used; rank++) {
        const int expert = order[rank];
        weights[rank] = is_softmax_of_chosen ? exp_of(logits[expert] - logits[order[0]]) : probabilities[expert];
        total += weights[rank];
    }
    for (int rank = 0; rank < used; rank++) {
        if (op->renormalises) weights[rank] /= total;
        weights[rank] *= op->scale * (op->expert_scales ? op->expert_scales[order[rank]] : 1);
        chosen[rank] = order[rank];
    }
}

static bool run_route(struct device *device, const void *args) {
    pool_for(device->pool, *((const struct route_op *)args)->logits.rows, route_row, args);
    return true;
}
