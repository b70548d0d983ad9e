// Matmul, in two loops. The first norms and quantises each row of activations. The second multiplies each strip
// of weights by a chunk of those rows, small enough to stay in the processor's cache.
#pragma once

#include "matmul/multiply.h"
#include "matmul/norm.h"

enum { MAX_MATRICES = 3 };

struct projection {
    const struct project_op *op;
    int rows, chunk_rows, strips;
    float *floats;                       // [rows, columns] after the norm
    struct inputs inputs[MAX_MATRICES];  // what each matrix multiplies. Neighbours of one format share theirs
};

INLINE bool is_gated(const struct project_op *op) { return op->mode >= PROJECT_GATED; }

INLINE bool shares_inputs(const struct project_op *op, int m) {
    return m && op->matrices[m].format == op->matrices[m - 1].format;
}

static void prepare_row(const void *context, int row) {
    const struct projection *job = context;
    const struct project_op *op = job->op;
    const int columns = op->x.width;
    float *x = job->floats + (size_t)row * columns;
    if (op->norm) rms_norm(x, op->x.data + (size_t)row * columns, op->norm, columns, op->epsilon);
    for (int m = 0; m < op->matrix_count; m++)
        if (!shares_inputs(op, m)) prepare_input(op->matrices[m].format, &job->inputs[m], row, x);
}

static void project_strip(const void *context, int index) {
    const struct projection *job = context;
    const struct project_op *op = job->op;
    const int first = index / job->strips * job->chunk_rows, rows = min_int(job->chunk_rows, job->rows - first);
    int strip = index % job->strips, m = 0, column = 0;
    for (; strip * STRIP_ROWS >= op->matrices[m].rows; m++) {
        strip -= divide_up(op->matrices[m].rows, STRIP_ROWS);
        column += op->matrices[m].rows;
    }
    column += strip * STRIP_ROWS;
    float *out = op->out.data + (size_t)first * op->out.width + column;
    const int width = op->matrices[m].rows - strip * STRIP_ROWS;

    // Each row's outputs are in another line, which is likely another thread's or in no cache at all.
    for (int r = 0; r < rows; r++) __builtin_prefetch(out + (size_t)r * op->out.width, 1);
    vfloat totals[CHUNK_ROWS][2], ups[CHUNK_ROWS][2];
    multiply_strip(&op->matrices[m], strip, &job->inputs[m], first, rows, totals);
    if (is_gated(op)) multiply_strip(&op->matrices[1], strip, &job->inputs[1], first, rows, ups);
    const struct project_op own = *op;  // a copy, which the compiler knows that these stores cannot change
    op = &own;
    for (int r = 0; r < rows; r++, out += op->out.width)
        UNROLL for (int half = 0; half < 2; half++) {
            if (8 * half >= width) break;
            vfloat value = totals[r][half];
            if (op->bias) value = f_add(value, f_load_some(op->bias + column + 8 * half, width - 8 * half, 0));
            if (op->cap) value = f_mul(f_all(op->cap), f_tanh(f_mul(value, f_all(1 / op->cap))));
            if (op->mode == PROJECT_GATED) value = f_mul(f_silu(value), ups[r][half]);
            if (op->mode == PROJECT_GATED_GELU) value = f_mul(f_gelu(value), ups[r][half]);
            if (op->mode == PROJECT_ADD) value = f_add(value, f_load_some(out + 8 * half, width - 8 * half, 0));
            f_store_some(out + 8 * half, width - 8 * half, value);
        }
}

INLINE size_t normed_bytes(const struct project_op *op) {
    return op->norm ? whole_lines(sizeof(float) * *op->x.rows * op->x.width) : 0;
}

static size_t projection_bytes(const struct project_op *op) {
    size_t bytes = normed_bytes(op);
    for (int m = 0; m < op->matrix_count; m++)
        if (!shares_inputs(op, m)) bytes += panels_bytes(op->matrices[m].format, *op->x.rows, op->x.width);
    return bytes;
}

static void project_in(struct device *device, const struct project_op *op, uint8_t *scratch) {
    struct projection job = {.op = op, .rows = *op->x.rows, .floats = op->norm ? (float *)scratch : op->x.data};
    scratch += normed_bytes(op);
    for (int m = 0; m < op->matrix_count; m++) {
        if (shares_inputs(op, m)) {
            job.inputs[m] = job.inputs[m - 1];
        } else {
            job.inputs[m] = (struct inputs){job.floats, scratch, job.rows, op->x.width};
            scratch += panels_bytes(op->matrices[m].format, job.rows, op->x.width);
        }
        if (m == 0 || !is_gated(op)) job.strips += divide_up(op->matrices[m].rows, STRIP_ROWS);
    }
    const int chunks = divide_up(job.rows, CHUNK_ROWS);
    job.chunk_rows = divide_up(job.rows, chunks * TILE_ROWS) * TILE_ROWS;
    pool_for(device->pool, job.rows, prepare_row, &job);
    pool_for(device->pool, divide_up(job.rows, job.chunk_rows) * job.strips, project_strip, &job);
}

static bool run_project(struct device *device, const void *args) {
    const struct project_op *op = args;
    if (!*op->x.rows) return true;
    uint8_t *scratch = device_scratch(device, projection_bytes(op));
    if (scratch) project_in(device, op, scratch);
    return scratch;
}
