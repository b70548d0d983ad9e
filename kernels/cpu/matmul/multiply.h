// A strip of weights times some rows of activations, in every format.
#pragma once

#include "matmul/float_tile.h"
#include "matmul/quant_tile.h"

enum { CHUNK_ROWS = 128 };  // the most that are multiplied at once: few enough to stay in the processor's cache

// Rows of activations, as weights of one format take them.
struct inputs {
    const float *floats;  // [rows, columns], for float weights
    uint8_t *panels;      // [columns / PANEL_COLUMNS, rows], for quantised ones
    int rows, columns;
};

INLINE size_t panel_size(enum format format) {
#ifdef WIDE_BYTE_LEVELS
    if (has_byte_levels(layout_of(format))) return sizeof(struct wide_panel);
#endif
    return is_float(layout_of(format)) ? 0 : sizeof(struct panel);
}

INLINE int panel_units(int columns, int first) { return min_int(PANEL_COLUMNS, columns - first) / UNIT_COLUMNS; }

INLINE void quantise_row(enum format format, const float *x, int columns, uint8_t *out, size_t stride) {
    for (int first = 0; first < columns; first += PANEL_COLUMNS, out += stride) {
#ifdef WIDE_BYTE_LEVELS
        if (has_byte_levels(layout_of(format)))
            quantise_wide_panel(x + first, panel_units(columns, first), (struct wide_panel *)out);
        else
#endif
            quantise_panel(layout_of(format), x + first, panel_units(columns, first), (struct panel *)out);
    }
}

INLINE size_t panels_bytes(enum format format, int rows, int columns) {
    return whole_lines(panel_size(format) * rows * divide_up(columns, PANEL_COLUMNS));
}

// Writes one row's panels, if the format takes any.
static void prepare_input(enum format format, const struct inputs *x, int row, const float *values) {
    switch (format) {
#define QUANTISE(format)                                                                                              \
    case format:                                                                                                      \
        quantise_row(format, values, x->columns, x->panels + row * panel_size(format), x->rows * panel_size(format)); \
        break;
        EACH_QUANTISED_FORMAT(QUANTISE)
    default: break;
    }
}

INLINE void multiply_float_tile(enum format format, int rows, const uint8_t *weights, const float *x, int columns,
                                vfloat totals[][2]) {
    const float *inputs[FLOAT_TILE_ROWS];
    vfloat sums[FLOAT_TILE_ROWS][2];
    clear_sums(rows, sums);
    UNROLL for (int r = 0; r < rows; r++) inputs[r] = x + (size_t)r * columns;
    float_tile(rows, sums, inputs, 0, format, weights, columns,
               (const void *)((uintptr_t)weights + stream_ahead(rows)));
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
        const int units = f.small_columns ? PANEL_UNITS : panel_units(columns, first);
#ifdef WIDE_BYTE_LEVELS
        if (has_byte_levels(f)) multiply_wide_panel(f, panel, units, (const struct wide_panel *)inputs, rows, totals);
        else
#endif
            multiply_panel(f, panel, units, (const struct panel *)inputs, rows, totals);
    }
}

// One function a format, kept apart so that each has the registers to itself.
typedef void strip_multiplier(const uint8_t *weights, const struct inputs *x, int first, int rows, vfloat totals[][2]);

#define DEFINE_MULTIPLIER(format)                                                                                  \
    static void multiply_##format(const uint8_t *weights, const struct inputs *x, int first, int rows,             \
                                  vfloat totals[][2]) {                                                            \
        if (is_float(layout_of(format)))                                                                           \
            multiply_floats(format, weights, x->floats + (size_t)first * x->columns, x->columns, rows, totals);    \
        else                                                                                                       \
            multiply_quants(format, weights, x->panels + first * panel_size(format), x->rows * panel_size(format), \
                            x->columns, rows, totals);                                                             \
    }
#ifdef VNNI_ENCODING  // It has nothing for floats, and leaves them to isa_avx2.c.
#define EACH_OWN_FORMAT(X) EACH_QUANTISED_FORMAT(X)
#else
#define EACH_OWN_FORMAT(X) EACH_FLOAT_FORMAT(X) EACH_QUANTISED_FORMAT(X)
#endif
EACH_OWN_FORMAT(DEFINE_MULTIPLIER)

void avx2_multiply_strip(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                         vfloat totals[][2]);

// totals[r] = the 16 products of a strip with row first + r.
static void multiply_strip(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                           vfloat totals[][2]) {
#define MULTIPLIER(format) [format] = multiply_##format,
    static strip_multiplier *const multipliers[] = {EACH_OWN_FORMAT(MULTIPLIER)};
#ifdef VNNI_ENCODING
    if (!multipliers[matrix->format]) avx2_multiply_strip(matrix, strip, x, first, rows, totals);
    else
#endif
        multipliers[matrix->format](strip_of(matrix, strip), x, first, rows, totals);
}
