// Matmul of F16 or BF16 weights in 16-bit integers, a panel at a time. int16_tile.h has the arithmetic.
//
// The weights stay as formats/strip.h has them, and a panel is rounded anew for each chunk of rows. That takes a few
// percent of the time for a full chunk, so this pays only for many rows. The rounded activations are [panel][row].
#pragma once

#include "matmul/inputs.h"
#include "matmul/int16_tile.h"

_Static_assert((int)PANEL_COLUMNS <= MAX_INT16_TERMS, "a panel is summed in integers");

INLINE size_t int16_panels_bytes(int rows, int columns) {
    return int16_row_bytes(PANEL_COLUMNS) * rows * divide_up(columns, PANEL_COLUMNS);
}

INLINE void *int16_panel_at(const struct inputs *x, int row, int column) {
    return x->panels + ((size_t)(column / PANEL_COLUMNS) * x->rows + row) * int16_row_bytes(PANEL_COLUMNS);
}

// Writes a row's panels for columns `first` to `end` of `values`.
static void prepare_int16(const struct inputs *x, int row, const float *values, int first, int end) {
    for (int column = first; column < end; column += PANEL_COLUMNS) {
        struct int16_row *panel = int16_panel_at(x, row, column);
        if (end - column >= PANEL_COLUMNS) round_row(values + column, PANEL_COLUMNS, panel);  // with constant bounds
        else round_row(values + column, end - column, panel);
    }
}

// As `multiply_strip`, for inputs from `prepare_int16`.
static void multiply_int16(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                           vfloat totals[][HALVES]) {
    const uint8_t *weights = strip_of(matrix, strip);
    for (int r = 0; r < rows; r++) clear_sums(totals[r], 1, HALVES);
    for (int column = 0; column < x->columns; column += PANEL_COLUMNS) {
        const int columns = min_int(PANEL_COLUMNS, x->columns - column);
        const uint8_t *panel = weights + strip_bytes(layout_of(F16), column);
        struct int16_strip rounded;
        if (matrix->format == F16) round_strip(F16, panel, columns, &rounded);
        else round_strip(BF16, panel, columns, &rounded);
        int16_product(rows, &rounded, int16_panel_at(x, first, column), int16_row_bytes(PANEL_COLUMNS), columns,
                      (float *)totals, true);
    }
}
