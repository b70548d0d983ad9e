// Matmul, in two loops. The first norms and quantises each row of activations. The second multiplies each strip
// of weights by a chunk of those rows, small enough to stay in the processor's cache.
#pragma once

#include "float_tile.h"
#include "norm.h"
#include "quant_tile.h"

enum { CHUNK_ROWS = 128, MAX_MATRICES = 3 };

struct projection {
    const struct project_op *op;
    int rows, chunk_rows, strips;
    float *floats;                 // [rows, columns] after the norm
    uint8_t *inputs[MAX_MATRICES];  // what each matrix multiplies. Neighbours of one format share theirs
};

INLINE size_t panel_size(enum format format) {
#ifdef WIDE_Q8_0
    if (format == Q8_0) return sizeof(struct wide_panel);
#endif
    return layout_of(format).scales == SCALES_NONE ? 0 : sizeof(struct panel);
}

INLINE int panel_units(int columns, int first) { return min_int(PANEL_COLUMNS, columns - first) / UNIT_COLUMNS; }

INLINE void quantise_row(enum format format, const float *x, int columns, uint8_t *out, size_t stride) {
    for (int first = 0; first < columns; first += PANEL_COLUMNS, out += stride) {
#ifdef WIDE_Q8_0
        if (format == Q8_0) quantise_wide_panel(x + first, panel_units(columns, first), (struct wide_panel *)out);
        else
#endif
            quantise_panel(layout_of(format), x + first, panel_units(columns, first), (struct panel *)out);
    }
}

static void prepare_row(const void *context, int row) {
    const struct projection *job = context;
    const struct project_op *op = job->op;
    const int columns = op->x.width;
    float *x = job->floats + (size_t)row * columns;
    if (op->norm) rms_norm(x, op->x.data + (size_t)row * columns, op->norm, columns, op->epsilon);
    for (int m = 0; m < op->matrix_count; m++) {
        if (m && job->inputs[m] == job->inputs[m - 1]) continue;
        switch (op->matrices[m].format) {
#define QUANTISE(format)                                                                                             \
    case format:                                                                                                     \
        quantise_row(format, x, columns, job->inputs[m] + row * panel_size(format), job->rows * panel_size(format)); \
        break;
            EACH_QUANTISED_FORMAT(QUANTISE)
        default: break;
        }
    }
}

INLINE void multiply_float_tile(enum format format, int rows, const uint8_t *weights, const float *x, int columns,
                                vfloat totals[][2]) {
    const float *inputs[FLOAT_TILE_ROWS];
    vfloat sums[FLOAT_TILE_ROWS][2];
    clear_sums(rows, sums);
    UNROLL for (int r = 0; r < rows; r++) inputs[r] = x + (size_t)r * columns;
    float_tile(rows, sums, inputs, 0, format, weights, columns,
               (const void *)((uintptr_t)weights + STREAM_AHEAD_BYTES));
    UNROLL for (int r = 0; r < rows; r++) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

INLINE void multiply_floats(enum format format, const uint8_t *weights, const float *x, int columns, int rows,
                            vfloat totals[][2]) {
    for (int r = 0, count; r < rows; r += count) switch (count = next_tile_rows(rows - r)) {
#define FLOAT_TILE(n) \
    case n: multiply_float_tile(format, n, weights, x + (size_t)r * columns, columns, totals + r); break;
        EACH_FLOAT_TILE(FLOAT_TILE)
    }
}

INLINE void multiply_quants(enum format format, const uint8_t *weights, const uint8_t *x, size_t stride, int columns,
                            int rows, vfloat totals[][2]) {
    const struct layout f = layout_of(format);
    for (int r = 0; r < rows; r++) totals[r][0] = totals[r][1] = f_all(0.0f);
    for (int first = 0; first < columns; first += PANEL_COLUMNS) {
        const uint8_t *panel = weights + strip_bytes(f, first), *inputs = x + first / PANEL_COLUMNS * stride;
        const int units = f.scales == SCALES_PLAIN ? panel_units(columns, first) : PANEL_UNITS;
#ifdef WIDE_Q8_0
        if (format == Q8_0) multiply_wide_panel(panel, units, (const struct wide_panel *)inputs, rows, totals);
        else
#endif
            multiply_panel(f, panel, units, (const struct panel *)inputs, rows, totals);
    }
}

// One function a format, kept apart so that each has the registers to itself.
typedef void strip_multiplier(const struct projection *job, int m, const uint8_t *weights, int first, int rows,
                              vfloat totals[][2]);

#define DEFINE_MULTIPLIER(format)                                                                           \
    static void multiply_##format(const struct projection *job, int m, const uint8_t *weights, int first,   \
                                  int rows, vfloat totals[][2]) {                                           \
        const int columns = job->op->x.width;                                                               \
        if (layout_of(format).scales == SCALES_NONE)                                                        \
            multiply_floats(format, weights, job->floats + (size_t)first * columns, columns, rows, totals); \
        else                                                                                                \
            multiply_quants(format, weights, job->inputs[m] + first * panel_size(format),                   \
                            job->rows * panel_size(format), columns, rows, totals);                         \
    }
EACH_FLOAT_FORMAT(DEFINE_MULTIPLIER)
EACH_QUANTISED_FORMAT(DEFINE_MULTIPLIER)

// totals[r] = the 16 products of a strip of matrix m with row first + r.
static void multiply_strip(const struct projection *job, int m, int strip, int first, int rows, vfloat totals[][2]) {
#define MULTIPLIER(format) [format] = multiply_##format,
    static strip_multiplier *const multipliers[] = {EACH_FLOAT_FORMAT(MULTIPLIER) EACH_QUANTISED_FORMAT(MULTIPLIER)};
    const struct matrix *matrix = &job->op->matrices[m];
    multipliers[matrix->format](job, m, strip_of(matrix, strip), first, rows, totals);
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
    float *out = op->out.data + (size_t)first * op->out.width + column + strip * STRIP_ROWS;
    const int width = op->matrices[m].rows - strip * STRIP_ROWS;

    vfloat totals[CHUNK_ROWS][2], ups[CHUNK_ROWS][2];
    multiply_strip(job, m, strip, first, rows, totals);
    if (op->mode == PROJECT_GATED) multiply_strip(job, 1, strip, first, rows, ups);
    for (int r = 0; r < rows; r++, out += op->out.width)
        for (int half = 0; half < 2 && 8 * half < width; half++) {
            vfloat value = totals[r][half];
            if (op->mode == PROJECT_GATED) value = f_mul(f_silu(value), ups[r][half]);
            if (op->mode == PROJECT_ADD) value = f_add(value, f_load_some(out + 8 * half, width - 8 * half, 0));
            f_store_some(out + 8 * half, width - 8 * half, value);
        }
}

static bool run_project(struct device *device, const void *args) {
    const struct project_op *op = args;
    struct projection job = {.op = op, .rows = *op->x.rows};
    if (!job.rows) return true;

    size_t offsets[MAX_MATRICES], bytes = op->norm ? whole_lines(sizeof(float) * job.rows * op->x.width) : 0;
    for (int m = 0; m < op->matrix_count; m++) {
        const enum format format = op->matrices[m].format;
        if (m && format == op->matrices[m - 1].format) {
            offsets[m] = offsets[m - 1];
        } else {
            offsets[m] = bytes;  // One line more keeps a float matrix's empty share apart from its neighbour's.
            bytes += whole_lines(panel_size(format) * job.rows * divide_up(op->x.width, PANEL_COLUMNS)) + CACHE_LINE;
        }
        if (m == 0 || op->mode != PROJECT_GATED) job.strips += divide_up(op->matrices[m].rows, STRIP_ROWS);
    }
    uint8_t *scratch = device_scratch(device, bytes);
    if (!scratch) return false;
    job.floats = op->norm ? (float *)scratch : op->x.data;
    for (int m = 0; m < op->matrix_count; m++) job.inputs[m] = scratch + offsets[m];

    const int chunks = divide_up(job.rows, CHUNK_ROWS);
    job.chunk_rows = divide_up(job.rows, chunks * TILE_ROWS) * TILE_ROWS;
    pool_for(device->pool, job.rows, prepare_row, &job);
    pool_for(device->pool, divide_up(job.rows, job.chunk_rows) * job.strips, project_strip, &job);
    return true;
}
