// A mixture of experts. An assignment is one row with one of its experts. Assignments are sorted by expert, so that an
// expert's weights are read once for all its rows. A row then adds up its experts' outputs, the best expert first.
#pragma once

#include "matmul/multiply.h"
#include "rows/activations.h"
#include "runtime/device.h"

// A run: neighbouring assignments, in the sorted order, that have the same expert.
struct expert_run {
    int expert, first, count;  // at most CHUNK_ROWS of them
};

struct experts_job {
    const struct experts_op *op;
    int experts, used, inner_width;
    int32_t *sorted_rows;    // [rows, used] where each assignment lies in the order sorted by expert
    struct expert_run *runs;
    float *hidden;           // [assignments, width], sorted: the experts' inputs, and then their outputs
    float *inner;            // [assignments, inner_width], sorted
    struct inputs gate, up, down;
};

// The expert of assignment `index`, where a row's assignments are neighbours, the best first.
INLINE int expert_of(const struct experts_job *job, int index) {
    return (int)job->op->routing.data[index / job->used * job->op->routing.width + index % job->used];
}

// A counting sort of the assignments by expert. Fills `sorted_rows` and `runs`, and returns the number of runs.
static int sort_by_expert(const struct experts_job *job, int assignments) {
    int next[MAX_EXPERTS] = {0};
    int runs = 0;
    for (int i = 0; i < assignments; i++) next[expert_of(job, i)]++;
    for (int expert = 0, first = 0; expert < job->experts; expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += CHUNK_ROWS)
            job->runs[runs++] = (struct expert_run){expert, first + done, min_int(CHUNK_ROWS, count - done)};
        next[expert] = first;
        first += count;
    }
    for (int i = 0; i < assignments; i++) job->sorted_rows[i] = next[expert_of(job, i)]++;
    return runs;
}

// Quantises a row once, for its first assignment, and copies the result to its other assignments.
static void prepare_assignments(const void *context, int row) {
    const struct experts_job *job = context;
    const struct experts_op *op = job->op;
    const int32_t *sorted_rows = job->sorted_rows + row * job->used;
    const enum format formats[] = {op->gate.format, op->up.format};
    for (int m = 0; m < (formats[0] == formats[1] ? 1 : 2); m++) {
        const struct inputs *x = m ? &job->up : &job->gate;
        store_input(formats[m], x, sorted_rows[0], op->x.data + (size_t)row * op->x.width);
        for (int rank = 1; rank < job->used; rank++) copy_input(formats[m], x, sorted_rows[rank], sorted_rows[0]);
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

// Strip `index` of those that hold the `rows` of a run's expert.
INLINE struct expert_strip expert_strip_of(struct expert_run run, int index, int rows) {
    const int strip = run.expert * rows / STRIP_ROWS + index;
    return (struct expert_strip){run, strip, strip * STRIP_ROWS - run.expert * rows};
}

// Task `index` of a loop over every run and strip.
INLINE struct expert_strip expert_task(const struct experts_job *job, int index, int rows) {
    return expert_strip_of(job->runs[index / expert_strips(rows)], index % expert_strips(rows), rows);
}

// Multiplies a task's strip, and adds the biases of the expert's own `width` rows, if there are any.
static void multiply_expert_strip(const struct matrix *stack, const float *biases, int width, struct expert_strip task,
                                  const struct inputs *x, vfloat products[][HALVES]) {
    multiply_strip(stack, task.strip, x, task.run.first, task.run.count, products);
    for (int half = 0; biases && half < HALVES; half++) {
        const int column = task.column + half * LANES;
        if (column < 0 || column >= width) continue;
        const vfloat bias = f_load(biases + task.run.expert * width + column);
        for (int r = 0; r < task.run.count; r++) products[r][half] = f_add(products[r][half], bias);
    }
}

// Writes the halves of a strip's products that are among the expert's own `width`. `out` is the run's first row.
INLINE void store_products(struct expert_strip task, vfloat products[][HALVES], float *out, int width, size_t stride) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const int column = task.column + half * LANES;
        for (int r = 0; column >= 0 && column < width && r < task.run.count; r++)
            f_store(out + r * stride + column, products[r][half]);
    }
}

// Joins gate · x and up · x, for one run and strip.
static void project_gate_up(const void *context, int index) {
    const struct experts_job *job = context;
    const struct experts_op *op = job->op;
    const int width = job->inner_width;
    const struct expert_strip task = expert_task(job, index, width);
    vfloat gates[CHUNK_ROWS][HALVES], ups[CHUNK_ROWS][HALVES];
    multiply_expert_strip(&op->gate, op->gate_bias, width, task, &job->gate, gates);
    multiply_expert_strip(&op->up, op->up_bias, width, task, &job->up, ups);
    const enum activation gating = op->gating;
    for (int r = 0; r < task.run.count; r++)
        UNROLL for (int half = 0; half < HALVES; half++)
            gates[r][half] = f_join_gated(gating, gates[r][half], ups[r][half]);
    store_products(task, gates, job->inner + (size_t)task.run.first * width, width, width);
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
    const int width = job->op->x.width;
    const struct expert_strip task = expert_task(job, index, width);
    vfloat totals[CHUNK_ROWS][HALVES];
    multiply_expert_strip(&job->op->down, job->op->down_bias, width, task, &job->down, totals);
    store_products(task, totals, job->hidden + (size_t)task.run.first * width, width, width);
}

// Adds to a row its experts' weighted outputs, the best first.
static void combine_experts(const void *context, int row) {
    const struct experts_job *job = context;
    const struct experts_op *op = job->op;
    const size_t width = op->out.width;
    const float *weights = op->routing.data + row * op->routing.width + job->used;
    float *out = op->out.data + row * width;
    if (!op->add) memset(out, 0, width * sizeof *out);
    for (int rank = 0; rank < job->used; rank++) {
        const float *values = job->hidden + job->sorted_rows[row * job->used + rank] * width;
        const vfloat weight = f_all(weights[rank]);
        for (size_t i = 0; i < width; i += LANES) f_store(out + i, f_fma(f_load(values + i), weight, f_load(out + i)));
    }
}

static bool run_experts(struct device *device, const void *args) {
    const struct experts_op *op = args;
    const int rows = *op->x.rows;
    const int used = op->routing.width / 2;
    const int assignments = rows * used;
    const int width = op->x.width;
    const int inner_width = op->down.columns;
    const int experts = op->gate.rows / inner_width;
    if (!rows) return true;

    enum { SORTED_ROWS, RUNS, HIDDEN, INNER, GATE, UP, DOWN, PARTS };
    const bool formats_differ = op->up.format != op->gate.format;
    const size_t sizes[PARTS] = {
        [SORTED_ROWS] = sizeof(int32_t) * assignments,
        [RUNS] = sizeof(struct expert_run) * (experts + assignments / CHUNK_ROWS),
        [HIDDEN] = sizeof(float) * assignments * width,
        [INNER] = sizeof(float) * assignments * inner_width,
        [GATE] = panels_bytes(op->gate.format, assignments, width),
        [UP] = formats_differ ? panels_bytes(op->up.format, assignments, width) : 0,
        [DOWN] = panels_bytes(op->down.format, assignments, inner_width),
    };
    void *parts[PARTS];
    if (!device_scratch(device, PARTS, sizes, parts)) return false;
    const struct experts_job job = {
        op, experts, used, inner_width,
        .sorted_rows = parts[SORTED_ROWS], .runs = parts[RUNS], .hidden = parts[HIDDEN], .inner = parts[INNER],
        .gate = {parts[HIDDEN], parts[GATE], assignments, width},
        .up = {parts[HIDDEN], parts[formats_differ ? UP : GATE], assignments, width},
        .down = {parts[INNER], parts[DOWN], assignments, inner_width},
    };

    const int runs = sort_by_expert(&job, assignments);
    pool_for(device->pool, rows, prepare_assignments, &job);
    pool_for(device->pool, runs * expert_strips(inner_width), project_gate_up, &job);
    pool_for(device->pool, assignments, prepare_inner, &job);
    pool_for(device->pool, runs * expert_strips(width), project_down, &job);
    pool_for(device->pool, rows, combine_experts, &job);
    return true;
}
