// Multiplies each head of each row by the head's own matrix. It is a mixture of experts' matmul, in which head h of a
// row is an assignment to expert h.
#pragma once

#include "matmul/experts.h"
#include "rows/columns.h"

struct heads_job {
    const struct project_heads_op *op;
    int rows, chunks;
    struct inputs inputs;  // [head][row]
};

static void prepare_heads(const void *context, int row) {
    const struct heads_job *job = context;
    const struct columns *x = &job->op->x;
    for (int head = 0; head < x->runs; head++)
        store_input(job->op->stack.format, &job->inputs, head * job->rows + row, run_of(x, row, head));
}

// A task of the pool: one strip of one head's matrix, times one chunk of rows.
static void project_head_strip(const void *context, int index) {
    const struct heads_job *job = context;
    const struct columns *out = &job->op->out;
    const int strips = expert_strips(out->width);
    const int head = index / strips / job->chunks;
    const int first = index / strips % job->chunks * CHUNK_ROWS;
    const struct expert_run run = {head, head * job->rows + first, min_int(CHUNK_ROWS, job->rows - first)};
    const struct expert_strip task = expert_strip_of(run, index % strips, out->width);
    vfloat totals[CHUNK_ROWS][HALVES];
    multiply_strip(&job->op->stack, task.strip, &job->inputs, run.first, run.count, totals);
    store_products(task, totals, run_of(out, first, head), out->width, out->row_stride);
}

static bool run_project_heads(struct device *device, const void *args) {
    const struct project_heads_op *op = args;
    const int rows = *op->out.rows;
    const int assignments = rows * op->x.runs;
    enum { FLOATS, PANELS, PARTS };
    const size_t sizes[PARTS] = {
        [FLOATS] = is_float(layout_of(op->stack.format)) ? sizeof(float) * assignments * op->x.width : 0,
        [PANELS] = panels_bytes(op->stack.format, assignments, op->x.width),
    };
    void *parts[PARTS];
    if (!device_scratch(device, PARTS, sizes, parts)) return false;
    const struct heads_job job = {
        op, rows, divide_up(rows, CHUNK_ROWS), {parts[FLOATS], parts[PANELS], assignments, op->x.width}};
    pool_for(device->pool, rows, prepare_heads, &job);
    pool_for(device->pool, op->x.runs * job.chunks * expert_strips(op->out.width), project_head_strip, &job);
    return true;
}
