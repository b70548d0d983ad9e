// A strip of weights times some rows of activations, in every format.
#pragma once

#include "formats/decoded.h"
#include "matmul/float_tile.h"
#include "matmul/inputs.h"
#include "matmul/quant_panel.h"

enum { CHUNK_ROWS = 256 };  // the most rows of activations that are multiplied at once

// How many rows should share one pass over a matrix. Half of CHUNK_ROWS stay in a small L2 cache. But for the formats
// of decoded.h, decoding the weights twice costs more than staying in the cache saves.
INLINE int best_chunk_rows(enum format format) { return layout_of(format).is_decoded ? CHUNK_ROWS : CHUNK_ROWS / 2; }

INLINE void multiply_float_tile(int rows, struct float_operand weights, const float *x, size_t stride, int columns,
                                vfloat totals[][HALVES]) {
    vfloat sums[FLOAT_TILE_ROWS * HALVES];
    UNROLL for (int i = 0; i < rows * HALVES; i++) sums[i] = totals[i / HALVES][i % HALVES];
    float_tile(rows, sums, x, stride, weights, columns);
    UNROLL for (int i = 0; i < rows * HALVES; i++) totals[i / HALVES][i % HALVES] = sums[i];
}

// Multiplies a strip of float weights. A panel of weights stays in the L1 cache for all its tiles, and those tiles
// share the prefetching of the next panel.
INLINE void multiply_floats(enum format format, const uint8_t *weights, const struct inputs *x, int first, int rows,
                            vfloat totals[][HALVES]) {
    const int tiles = divide_up(rows, FLOAT_TILE_ROWS);
    const int column_bytes = STRIP_ROWS * value_bytes(format);
    const int step = tiles == 1 ? x->columns : divide_up(x->columns, divide_up(x->columns, PANEL_COLUMNS));
    for (int r = 0; r < rows; r++) clear_sums(totals[r], 1, HALVES);
    for (int column = 0; column < x->columns; column += step) {
        const int columns = min_int(step, x->columns - column);
        struct float_operand panel = {
            format, STRIP_ROWS, HALVES, {weights + (size_t)column * column_bytes},
            .ahead = tiles == 1 ? stream_ahead(rows) : columns * column_bytes,
            .pace = divide_up(column_bytes, tiles),
        };
        for (int r = 0, count; r < rows; r += count, panel.ahead += columns * panel.pace) {
            const float *values = x->floats + (size_t)(first + r) * x->columns + column;
            count = next_tile_rows(rows - r, FLOAT_TILE_ROWS);
            WITH_CONSTANT_ROWS(count, FLOAT_TILE_ROWS,
                               multiply_float_tile(ROWS, panel, values, x->columns, columns, totals + r))
        }
    }
}

// Adds the products of a strip's panels with some rows. `layout` is `format`'s, perhaps with `has_int16_mins`.
INLINE void add_panels(enum format format, struct layout layout, bool is_shared, const uint8_t *weights,
                       const struct inputs *inputs, int first, int rows, vfloat totals[][HALVES]) {
    const struct inputs x = *inputs;
    for (int column = 0; column < x.columns; column += PANEL_COLUMNS, weights += strip_bytes(layout, PANEL_COLUMNS)) {
        const int units = layout.subblock_columns ? PANEL_UNITS : panel_units(x.columns, column);
        const void *panels = panel_at(format, &x, first, column);
#if PAIR_SUMS
        if (has_byte_levels(layout)) {
            multiply_int16_panel(layout, weights, units, panels, rows, totals);
            continue;
        }
#endif
        if (is_shared) multiply_shared_panel(layout, weights, units, panels, rows, totals);
        else multiply_panel(layout, weights, units, panels, rows, totals);
    }
}

// One pass over a strip, for some of the rows. With `is_shared` they are rows for `multiply_shared_panel`.
INLINE void pass_over_strip(enum format format, bool is_shared, const uint8_t *weights, const struct inputs *x,
                            int first, int rows, vfloat totals[][HALVES]) {
    const struct layout layout = layout_of(format);
    if (layout.has_min && sums_panels(layout) && prefers_int16_mins(rows))
        add_panels(format, with_int16_mins(layout), is_shared, weights, x, first, rows, totals);
    else add_panels(format, layout, is_shared, weights, x, first, rows, totals);
}

// Multiplies a strip of weights whose quants are plain fields of bits.
//
// The rows that share unpacked weights have a pass of their own, and the rest another. So a pass runs only two kinds
// of tile, whose code lies together. On Zen 3 a third, or scattered code, overflows the cache of decoded instructions.
INLINE void multiply_quants(enum format format, const uint8_t *weights, const struct inputs *x, int first, int rows,
                            vfloat totals[][HALVES]) {
    for (int r = 0; r < rows; r++) clear_sums(totals[r], 1, HALVES);
    const bool can_share = UNPACKS_ONCE && !(PAIR_SUMS && has_byte_levels(layout_of(format)));
    const int shared = can_share && rows >= 2 * QUANT_TILE_ROWS ? rows - rows % QUANT_TILE_ROWS : 0;
    if (shared) pass_over_strip(format, true, weights, x, first, shared, totals);
    if (shared < rows) pass_over_strip(format, false, weights, x, first + shared, rows - shared, totals + shared);
}

// Multiplies one decoded block. Once decoded, formats differ only in how many columns share a scale. So the tiles are
// compiled only for `like`: among the formats with that many columns to a scale, the one with the largest levels.
INLINE void multiply_unpacked(enum format like, const uint8_t *weights, struct unpacked *unpacked,
                              const struct panel *x, int rows, vfloat totals[][HALVES]) {
    multiply_tiles(layout_of(like), REUSE, weights, unpacked, PANEL_UNITS, x, rows, totals);
}

// Multiplies one strip. Each format has its own function, so that each has the registers to itself.
typedef void strip_multiplier(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                              vfloat totals[][HALVES]);

// Multiplies a strip of weights in any of the formats of decoded.h.
static void multiply_decoded(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                             vfloat totals[][HALVES]) {
    const struct layout layout = layout_of(matrix->format);
    const int bytes = block_bytes(layout);
    const uint8_t *weights = strip_of(matrix, strip);
    for (int r = 0; r < rows; r++) clear_sums(totals[r], 1, HALVES);
    for (int column = 0; column < x->columns; column += PANEL_COLUMNS, weights += bytes) {
        struct unpacked unpacked;
        decode_any_block(matrix, weights, bytes, unpacked.quants, unpacked.scales);
        const struct panel *panels = panel_at(IQ2_XS, x, first, column);
        if (layout.subblock_columns == 16) multiply_unpacked(IQ2_XS, weights, &unpacked, panels, rows, totals);
        else multiply_unpacked(IQ3_XXS, weights, &unpacked, panels, rows, totals);
    }
}

#define DEFINE_MULTIPLIER(format, multiply)                                                                   \
    static void multiply_##format(const struct matrix *matrix, int strip, const struct inputs *x, int first,  \
                                  int rows, vfloat totals[][HALVES]) {                                        \
        const uint8_t *weights = matrix->data + strip * strip_bytes(layout_of(format), matrix->columns);      \
        multiply(format, weights, x, first, rows, totals);                                                    \
    }
#define DEFINE_FLOAT_MULTIPLIER(format) DEFINE_MULTIPLIER(format, multiply_floats)
#define DEFINE_QUANT_MULTIPLIER(format) DEFINE_MULTIPLIER(format, multiply_quants)
EACH_FLOAT_FORMAT(DEFINE_FLOAT_MULTIPLIER)
EACH_UNPACKED_FORMAT(DEFINE_QUANT_MULTIPLIER)

// totals[r] = the products of a strip's rows with row first + r.
static void multiply_strip(const struct matrix *matrix, int strip, const struct inputs *x, int first, int rows,
                           vfloat totals[][HALVES]) {
#define OWN(format) [format] = multiply_##format,
#define SHARED(format) [format] = multiply_decoded,
    static strip_multiplier *const multipliers[] = {
        EACH_FLOAT_FORMAT(OWN) EACH_UNPACKED_FORMAT(OWN) EACH_DECODED_FORMAT(SHARED)};
    multipliers[matrix->format](matrix, strip, x, first, rows, totals);
}
