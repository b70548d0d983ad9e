// A mixture of experts. An assignment is one row with one of its experts. Assignments are sorted by expert, so that an
// expert's weights are read once for all its rows. A row then adds up its experts' outputs, the best expert first.
#pragma once

#include "matmul/project.h"

enum { MAX_EXPERTS = 512, MAX_USED_EXPERTS = 16 };  // as in kernels/tensors.py

// A run: neighbouring assignments, in the sorted order, that have the same expert.
struct expert_run {
    int expert, first, count;  // at most CHUNK_ROWS of them
};

struct experts_job {
    const struct experts_op *op;
    int experts, inner_width;
    const float *normed;     // [rows, width]
    float *scores;           // [rows, experts]
    int32_t *expert_ids;     // [rows, used] each row's experts, the best first
    int32_t *sorted_rows;    // [rows, used] where each assignment lies in the order sorted by expert
    float *routing_weights;  // [rows, used] the softmax of those experts' scores
    struct expert_run *runs;
    float *hidden;           // [assignments, width], sorted: the experts' inputs, and then their outputs
    float *inner;            // [assignments, inner_width], sorted
    struct inputs gate, up, down;
};

// Finds a row's best experts by insertion, and their routing weights.
static void choose_experts(const void *context, int row) {
    const struct experts_job *job = context;
    const int used = job->op->used;
    const float *scores = job->scores + (size_t)row * job->experts;
    int32_t *expert_ids = job->expert_ids + row * used;
    float best[MAX_USED_EXPERTS + 1];
    float *routing_weights = job->routing_weights + row * used;
    float total = 0;
    int32_t order[MAX_USED_EXPERTS + 1];
    for (int expert = 0; expert < job->experts; expert++) {
        const float score = larger_float(scores[expert], -INFINITY);
        int rank = min_int(expert, used);
        for (; rank && score > best[rank - 1]; rank--) {
            best[rank] = best[rank - 1];
            order[rank] = order[rank - 1];
        }
        best[rank] = score;
        order[rank] = expert;
    }
    for (int rank = 0; rank < used; rank++) {
        routing_weights[rank] = exp_of(best[rank] - best[0]);
        total += routing_weights[rank];
    }
    for (int rank = 0; rank < used; rank++) {
        routing_weights[rank] /= total;
        expert_ids[rank] = order[rank];
    }
}

// A counting sort of the assignments by expert. Fills `sorted_rows` and `runs`, and returns the number of runs.
static int sort_by_expert(const struct experts_job *job, int assignments) {
    int next[MAX_EXPERTS] = {0};
    int runs = 0;
    for (int i = 0; i < assignments; i++) next[job->expert_ids[i]]++;
    for (int expert = 0, first = 0; expert < job->experts; expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += CHUNK_ROWS)
            job->runs[runs++] = (struct expert_run){expert, first + done, min_int(CHUNK_ROWS, count - done)};
        next[expert] = first;
        first += count;
    }
    for (int i = 0; i < assignments; i++) job->sorted_rows[i] = next[job->expert_ids[i]]++;
    return runs;
}

// Quantises a row once, for its first assignment, and copies the result to its other assignments.
static void prepare_assignments(const void *context, int row) {
    const struct experts_job *job = context;
    const struct experts_op *op = job->op;
    const int32_t *sorted_rows = job->sorted_rows + row * op->used;
    const size_t width = op->x.width;
    const float *normed = job->normed + row * width;
    const enum format formats[] = {op->gate.format, op->up.format};
    for (int m = 0; m < (formats[0] == formats[1] ? 1 : 2); m++) {
        const struct inputs *x = m ? &job->up : &job->gate;
        if (is_float(layout_of(formats[m]))) memcpy(x->floats + sorted_rows[0] * width, normed, width * sizeof(float));
        else prepare_input(formats[m], x, sorted_rows[0], normed, 0, width);
        for (int rank = 1; rank < op->used; rank++) copy_input(formats[m], x, sorted_rows[rank], sorted_rows[0]);
    }
}

// One task of a loop over the experts' matrices: a run of assignments, and one strip of their expert's weights.
struct expert_strip {
    struct expert_run run;
    int strip;
    int column;  // the expert's output that the strip's first row gives. Negative if it starts in the previous expert
};

// How many strips hold one expert's `rows`, which are a multiple of LANES. An expert may share a strip with its
// neighbour.
INLINE int expert_strips(int rows) { return divide_up(rows, STRIP_ROWS); }

INLINE struct expert_strip expert_strip_of(const struct experts_job *job, int index, int rows) {
    const struct expert_run run = job->runs[index / expert_strips(rows)];
    const int strip = run.expert * rows / STRIP_ROWS + index % expert_strips(rows);
    return (struct expert_strip){run, strip, strip * STRIP_ROWS - run.expert * rows};
}

// Writes the halves of a strip's products that are the expert's own, to `out` [assignments, width].
INLINE void store_products(struct expert_strip task, vfloat products[][HALVES], float *out, int width) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const int column = task.column + half * LANES;
        for (int r = 0; column >= 0 && column < width && r < task.run.count; r++)
            f_store(out + (size_t)(task.run.first + r) * width + column, products[r][half]);
    }
}

// Computes silu(gate · x) * (up · x) for one run and strip.
static void project_gate_up(const void *context, int index) {
    const struct experts_job *job = context;
    const struct expert_strip task = expert_strip_of(job, index, job->inner_width);
    vfloat gates[CHUNK_ROWS][HALVES], ups[CHUNK_ROWS][HALVES];
    multiply_strip(&job->op->gate, task.strip, &job->gate, task.run.first, task.run.count, gates);
    multiply_strip(&job->op->up, task.strip, &job->up, task.run.first, task.run.count, ups);
    for (int r = 0; r < task.run.count; r++)
        UNROLL for (int half = 0; half < HALVES; half++) gates[r][half] = f_mul(f_silu(gates[r][half]), ups[r][half]);
    store_products(task, gates, job->inner, job->inner_width);
}

// Quantises one sorted row of `inner` for the down projection.
static void prepare_inner(const void *context, int sorted_row) {
    const struct experts_job *job = context;
    const float *values = job->inner + (size_t)sorted_row * job->inner_width;
    prepare_input(job->op->down.format, &job->down, sorted_row, values, 0, job->inner_width);
}

// Computes the down projection for one run and strip.
static void project_down(const void *context, int index) {
    const struct experts_job *job = context;
    const struct expert_strip task = expert_strip_of(job, index, job->op->x.width);
    vfloat totals[CHUNK_ROWS][HALVES];
    multiply_strip(&job->op->down, task.strip, &job->down, task.run.first, task.run.count, totals);
    store_products(task, totals, job->hidden, job->op->x.width);
}

// Adds to a row its experts' weighted outputs, the best first.
static void combine_experts(const void *context, int row) {
    const struct experts_job *job = context;
    const size_t width = job->op->x.width;
    float *x = job->op->x.data + row * width;
    for (int assignment = row * job->op->used; assignment < (row + 1) * job->op->used; assignment++) {
        const float *out = job->hidden + job->sorted_rows[assignment] * width;
        for (size_t i = 0; i < width; i += LANES)
            f_store(x + i, f_fma(f_load(out + i), f_all(job->routing_weights[assignment]), f_load(x + i)));
    }
}

static bool run_experts(struct device *device, const void *args) {
    const struct experts_op *op = args;
    const int rows = *op->x.rows;
    const int assignments = rows * op->used;
    const int width = op->x.width;
    const int experts = op->router.rows;
    const int inner_width = op->down.columns;
    if (!rows) return true;
    struct project_op route = {{NULL, op->x.rows, experts}, op->x, {op->router}, 1, op->norm, op->epsilon, .cap = 0};

    // The router's parts of the scratch space come first, and the first of those is the normed rows.
    enum {
        NORMED,
        SCORES = PROJECTION_PARTS,
        EXPERT_IDS, SORTED_ROWS, ROUTING_WEIGHTS, RUNS, HIDDEN, INNER, GATE, UP, DOWN, PARTS
    };
    const bool formats_differ = op->up.format != op->gate.format;
    size_t sizes[PARTS] = {
        [SCORES] = sizeof(float) * rows * experts,
        [EXPERT_IDS] = sizeof(int32_t) * assignments,
        [SORTED_ROWS] = sizeof(int32_t) * assignments,
        [ROUTING_WEIGHTS] = sizeof(float) * assignments,
        [RUNS] = sizeof(struct expert_run) * (experts + assignments / CHUNK_ROWS),
        [HIDDEN] = sizeof(float) * assignments * width,
        [INNER] = sizeof(float) * assignments * inner_width,
        [GATE] = panels_bytes(op->gate.format, assignments, width),
        [UP] = formats_differ ? panels_bytes(op->up.format, assignments, width) : 0,
        [DOWN] = panels_bytes(op->down.format, assignments, inner_width),
    };
    void *parts[PARTS];
    projection_sizes(&route, sizes);
    if (!device_scratch(device, PARTS, sizes, parts)) return false;
    route.out.data = parts[SCORES];
    const struct experts_job job = {
        op, experts, inner_width,
        .normed = parts[NORMED], .scores = parts[SCORES],
        .expert_ids = parts[EXPERT_IDS], .sorted_rows = parts[SORTED_ROWS],
        .routing_weights = parts[ROUTING_WEIGHTS], .runs = parts[RUNS],
        .hidden = parts[HIDDEN], .inner = parts[INNER],
        .gate = {parts[HIDDEN], parts[GATE], assignments, width},
        .up = {parts[HIDDEN], parts[formats_differ ? UP : GATE], assignments, width},
        .down = {parts[INNER], parts[DOWN], assignments, inner_width},
    };

    project_in(device, &route, parts);
    pool_for(device->pool, rows, choose_experts, &job);
    const int runs = sort_by_expert(&job, assignments);
    pool_for(device->pool, rows, prepare_assignments, &job);
    pool_for(device->pool, runs * expert_strips(inner_width), project_gate_up, &job);
    pool_for(device->pool, assignments, prepare_inner, &job);
    pool_for(device->pool, runs * expert_strips(width), project_down, &job);
    pool_for(device->pool, rows, combine_experts, &job);
    return true;
}
