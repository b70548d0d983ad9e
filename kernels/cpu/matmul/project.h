// Matmul, in two loops. The first norms and quantises each row of activations. The second multiplies each strip
// of weights by a chunk of those rows, small enough to stay in the processor's cache.
#pragma once

#include "matmul/multiply.h"
#include "matmul/int16.h"
#include "rows/activations.h"
#include "rows/norm.h"

enum { MAX_MATRICES = 3, PROJECTION_PARTS = 1 + MAX_MATRICES };

struct projection {
    const struct project_op *op;
    int rows, pieces, chunk_rows, strips;
    struct inputs inputs[MAX_MATRICES];  // what each matrix multiplies. Neighbours of the same format share inputs
};

INLINE bool is_gated(const struct project_op *op) { return op->mode == PROJECT_GATED; }

INLINE bool shares_inputs(const struct project_op *op, int m) {
    return m && op->matrices[m].format == op->matrices[m - 1].format;
}

// A task of the first loop: norms and quantises a piece of one row, which is some whole panels.
static void prepare_piece(const void *context, int index) {
    const struct projection *job = context;
    const struct project_op *op = job->op;
    const int row = index / job->pieces;
    const int piece = index % job->pieces;
    const int columns = op->x.width;
    const int panels = divide_up(columns, PANEL_COLUMNS);
    const int first = share_start(panels, job->pieces, piece) * PANEL_COLUMNS;
    const int end = min_int(columns, share_start(panels, job->pieces, piece + 1) * PANEL_COLUMNS);
    float *x = job->inputs[0].floats + (size_t)row * columns;
    if (op->norm) rms_norm(x, op->x.data + (size_t)row * columns, op->norm, columns, op->epsilon, first, end);
    for (int m = 0; m < op->matrix_count; m++) {
        if (shares_inputs(op, m)) continue;
        if (op->uses_int16) prepare_int16(&job->inputs[m], row, x, first, end);
        else prepare_input(op->matrices[m].format, &job->inputs[m], row, x, first, end);
    }
}

// A task of the second loop: multiplies one strip by one chunk of rows, and applies the bias, cap and mode.
static void project_strip(const void *context, int index) {
    const struct projection *job = context;
    const struct project_op *op = job->op;
    const int first = index / job->strips * job->chunk_rows;
    const int rows = min_int(job->chunk_rows, job->rows - first);
    int strip = index % job->strips;
    int m = 0;
    int column = 0;
    for (; strip * STRIP_ROWS >= op->matrices[m].rows; m++) {
        strip -= divide_up(op->matrices[m].rows, STRIP_ROWS);
        column += op->matrices[m].rows;
    }
    column += strip * STRIP_ROWS;
    float *out = op->out.data + (size_t)first * op->out.width + column;
    const int width = op->matrices[m].rows - strip * STRIP_ROWS;

    // Each row's outputs are in a different cache line, which is likely in another core's cache or in none.
    for (int r = 0; r < rows; r++) prefetch(out, sizeof(float) * r * op->out.width, sizeof(float) * STRIP_ROWS);
    const size_t bias_start = (size_t)first * op->bias_stride + column;
    for (int r = 0; op->bias_stride && r < rows; r++) {
        const size_t offset = sizeof(float) * (bias_start + (size_t)r * op->bias_stride);
        prefetch(op->bias, offset, sizeof(float) * STRIP_ROWS);
        if (is_gated(op)) prefetch(op->bias, offset + sizeof(float) * op->out.width, sizeof(float) * STRIP_ROWS);
    }
    vfloat totals[CHUNK_ROWS][HALVES], ups[CHUNK_ROWS][HALVES];
    strip_multiplier *const multiply = op->uses_int16 ? multiply_int16 : multiply_strip;
    multiply(&op->matrices[m], strip, &job->inputs[m], first, rows, totals);
    if (is_gated(op)) multiply(&op->matrices[1], strip, &job->inputs[1], first, rows, ups);
    const struct project_op own = *op;  // a copy, which the compiler knows that these stores cannot change
    op = &own;
    for (int r = 0; r < rows; r++, out += op->out.width)
        UNROLL for (int half = 0; half < HALVES; half++) {
            const int lane = LANES * half;
            const int left = width - lane;
            if (left <= 0) break;
            vfloat value = totals[r][half];
            const size_t bias_index = bias_start + (size_t)r * op->bias_stride + lane;
            if (op->bias) value = f_add(value, f_load_some(op->bias + bias_index, left, 0));
            if (op->cap) value = f_mul(f_all(op->cap), f_tanh(f_mul(value, f_all(1 / op->cap))));
            if (is_gated(op)) {
                vfloat up = ups[r][half];
                if (op->bias) up = f_add(up, f_load_some(op->bias + op->out.width + bias_index, left, 0));
                value = f_join_gated(op->gating, value, up);
            }
            if (op->mode == PROJECT_ADD) value = f_add(value, f_load_some(out + lane, left, 0));
            f_store_some(out + lane, left, value);
        }
}

static bool run_project(struct device *device, const void *args) {
    const struct project_op *op = args;
    struct projection job = {.op = op, .rows = *op->x.rows};
    if (!job.rows) return true;

    // The scratch space has the normed rows, and then each matrix's panels.
    size_t sizes[PROJECTION_PARTS] = {op->norm ? sizeof(float) * job.rows * op->x.width : 0};
    for (int m = 0; m < op->matrix_count; m++) {
        if (shares_inputs(op, m)) continue;
        if (op->uses_int16) sizes[1 + m] = int16_panels_bytes(job.rows, op->x.width);
        else sizes[1 + m] = panels_bytes(op->matrices[m].format, job.rows, op->x.width);
    }
    void *parts[PROJECTION_PARTS];
    if (!device_scratch(device, PROJECTION_PARTS, sizes, parts)) return false;

    for (int m = 0; m < op->matrix_count; m++) {
        const struct inputs own = {op->norm ? parts[0] : op->x.data, parts[1 + m], job.rows, op->x.width};
        job.inputs[m] = shares_inputs(op, m) ? job.inputs[m - 1] : own;
        if (m == 0 || !is_gated(op)) job.strips += divide_up(op->matrices[m].rows, STRIP_ROWS);
    }
    const int chunks = divide_up(job.rows, op->uses_int16 ? CHUNK_ROWS : best_chunk_rows(op->matrices[0].format));
    job.chunk_rows = min_int(CHUNK_ROWS, divide_up(job.rows, chunks * QUANT_TILE_ROWS) * QUANT_TILE_ROWS);
    job.pieces = pieces_per_row(device, job.rows, divide_up(op->x.width, PANEL_COLUMNS));
    pool_for(device->pool, job.rows * job.pieces, prepare_piece, &job);
    pool_for(device->pool, divide_up(job.rows, job.chunk_rows) * job.strips, project_strip, &job);
    return true;
}
