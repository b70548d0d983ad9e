// Rows of activations, in the form that weights of one format multiply.
#pragma once

#include "matmul/quantise.h"
#if PAIR_SUMS
#include "matmul/q8_tile_avx2.h"
#endif

struct inputs {
    float *floats;    // [rows, columns], for float weights
    uint8_t *panels;  // [columns / PANEL_COLUMNS, rows], for quantised ones
    int rows, columns;
};

INLINE size_t panel_size(enum format format) {
#if PAIR_SUMS
    if (has_byte_levels(layout_of(format))) return sizeof(struct int16_panel);
#endif
    return is_float(layout_of(format)) ? 0 : sizeof(struct panel);
}

static size_t panels_bytes(enum format format, int rows, int columns) {
    return panel_size(format) * rows * divide_up(columns, PANEL_COLUMNS);
}

// The panel of a row that begins at `column`.
INLINE void *panel_at(enum format format, const struct inputs *x, int row, int column) {
    return x->panels + ((size_t)(column / PANEL_COLUMNS) * x->rows + row) * panel_size(format);
}

INLINE int panel_units(int columns, int first) { return min_int(PANEL_COLUMNS, columns - first) / UNIT_COLUMNS; }

INLINE void quantise_columns(enum format format, const struct inputs *x, int row, const float *values, int first,
                             int end) {
    for (int column = first; column < end; column += PANEL_COLUMNS) {
        void *panel = panel_at(format, x, row, column);
#if PAIR_SUMS
        if (has_byte_levels(layout_of(format))) quantise_int16_panel(values + column, panel_units(end, column), panel);
        else
#endif
            quantise_panel(layout_of(format), values + column, panel_units(end, column), panel);
    }
}

// Writes a row's panels for columns `first` to `end` of `values`, if the format takes any.
static void prepare_input(enum format format, const struct inputs *x, int row, const float *values, int first,
                          int end) {
    switch (format) {
#define QUANTISE(format) case format: quantise_columns(format, x, row, values, first, end); break;
        EACH_QUANTISED_FORMAT(QUANTISE)
    default: break;
    }
}

// Makes `values` a whole row of the inputs: as they are for float weights, or else quantised.
static void store_input(enum format format, const struct inputs *x, int row, const float *values) {
    if (is_float(layout_of(format))) memcpy(x->floats + (size_t)row * x->columns, values, x->columns * sizeof(float));
    else prepare_input(format, x, row, values, 0, x->columns);
}

// Copies the prepared row `from` to row `to`.
static void copy_input(enum format format, const struct inputs *x, int to, int from) {
    const size_t columns = x->columns;
    const size_t size = panel_size(format);
    if (!size) memcpy(x->floats + to * columns, x->floats + from * columns, columns * sizeof(float));
    for (int column = 0; size && column < x->columns; column += PANEL_COLUMNS)
        memcpy(panel_at(format, x, to, column), panel_at(format, x, from, column), size);
}
