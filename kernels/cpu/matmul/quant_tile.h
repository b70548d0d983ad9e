// The inner loop of quantised matmul: 16 rows of weights times up to 4 rows of activations, over one panel.
//
// Integer sums are exact, and each block then joins its float total in the same way, whatever the tile's size.
// The multiplier is the limit, and the rest of the processor has time to spare. So as much other work as can be is done
// inside the loop that feeds it, where it costs nothing.
#pragma once

#include "formats/unpack.h"

#ifndef PIN  // Only simd_avx2.h has hints for the compiler.
#define PIN(value) (void)0
#define SPILL(variable) (void)0
#define FREE_REGISTERS() (void)0
#endif

enum { TILE_ROWS = 4 };

// How far ahead a tile fetches weights that it reads once. One row is a sixth slower at 2,048 bytes, and four at 512.
INLINE int stream_ahead(int rows) { return 768 + 256 * rows; }

// A few rows unpack the weights in registers as they stream past. Of many, the first tile keeps them for the others.
enum source { STREAMING, OPENING, OPENED };

// What a tile has of a panel so far, with `sums_panels`.
struct partial {
    vint scaled[TILE_ROWS][2];
    vfloat mins[TILE_ROWS][2];  // whole numbers below 2^24, so exact
};

// Adds the products of four columns to a span's sums, or starts them.
INLINE void sum_group(struct layout f, int rows, enum source source, const uint8_t *weights, struct opened *opened,
                      const struct panel *x, int u, int group, int span, bool is_first, vsum sums[][2]) {
    vbytes quants[2];
    UNROLL for (int half = 0; half < 2; half++) {
        vbytes *kept = &opened->quants[u][2 * group + half];
        quants[half] = source == OPENED ? *kept : unpack_quants(f, unit_of(f, weights, u), 2 * group + half);
        if (source == OPENING) *kept = quants[half];
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const vbytes inputs = b_repeat(x[r].quants + u * UNIT_COLUMNS + 4 * group);
        UNROLL for (int half = 0; half < 2; half++)
            sums[r][half] = !is_first      ? sum_add(sums[r][half], quants[half], inputs)
                            : tile_zero(f) ? sum_add(sum_start(&x[r].biases[span]), quants[half], inputs)
                                           : sum_first(quants[half], inputs);
    }
}

// Adds a unit's sums to the totals, for one half of the weights' rows.
INLINE void add_unit(struct layout f, int rows, const uint8_t *weights, const struct opened *opened,
                     const struct panel *x, int u, int half, vsum sums[][2], vfloat totals[][2]) {
    const vfloat d = unit_factor(f, weights, opened->floats, u, half);
    vfloat min = f.has_min ? block_factor(weights + u * block_bytes(f) + VECTOR_BYTES, half) : d;
    if (f.has_min && f.zero) min = f_fma(d, f_all(f.zero), min);
    UNROLL for (int r = 0; r < rows; r++) {
        vfloat total = f_fma(f_from_int(sum_total(sums[r][half])), f_mul(d, f_all(x[r].scales[u])), totals[r][half]);
        totals[r][half] = f.has_min ? f_fma(min, f_all(x[r].unit_sums[u]), total) : total;
    }
}

// Adds unit u's part of the mins, for one half of the weights' rows.
INLINE vfloat add_mins(struct layout f, const struct opened *opened, const struct panel *x, int u, int half,
                       vfloat mins) {
    const int count = UNIT_COLUMNS / f.small_columns;
    UNROLL for (int i = u * count; i < (u + 1) * count; i++)
        mins = f_fma(opened->floats[i][half], f_all(x->sums[i]), mins);
    return mins;
}

INLINE void add_panel(struct layout f, int rows, const uint8_t *weights, const struct partial *partial,
                      const struct panel *x, vfloat totals[][2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const vfloat d = block_factor(weights, half);
        const vfloat min = f.has_min ? f_sub(f_all(0.0f), block_factor(weights + VECTOR_BYTES, half)) : d;
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat block = f_mul(f_from_int(partial->scaled[r][half]), d);
            if (f.has_min) block = f_fma(partial->mins[r][half], min, block);
            totals[r][half] = f_fma(block, f_all(x[r].scale), totals[r][half]);
        }
    }
}

// Adds a span's sums to `partial`, or to the totals.
INLINE void add_span(struct layout f, int rows, const uint8_t *weights, const struct opened *opened,
                     const struct panel *x, unsigned span, vsum sums[][2], struct partial *partial,
                     vfloat totals[][2]) {
    UNROLL for (int half = 0; half < 2; half++)
        if (!sums_panels(f)) add_unit(f, rows, weights, opened, x, span, half, sums, totals);
        else
            UNROLL for (int r = 0; r < rows; r++) {
                const vscale scale = opened->scales[span / (with_long_spans(f).span / f.span)][half];
                partial->scaled[r][half] = i_add(partial->scaled[r][half], scaled_span(f, sums[r][half], scale));
            }
    if (sums_panels(f) && rows > 2) SPILL(*partial);
}

// totals[r] += the panel's weights · x[r]. Meanwhile it fetches weights from `ahead`, `pace` bytes on for each unit.
INLINE void quant_tile(struct layout f, int rows, enum source source, const uint8_t *weights, struct opened *opened,
                       const struct panel *x, int units, vfloat totals[][2], size_t ahead, int pace) {
    const int turn_units = divide_up(f.span, UNIT_COLUMNS);
    const unsigned turns = units / turn_units;
    const bool has_mins = sums_panels(f) && f.has_min;
    if (rows == TILE_ROWS) FREE_REGISTERS();
    struct partial partial;
    UNROLL for (int r = 0; r < rows; r++) partial.scaled[r][0] = partial.scaled[r][1] = i_zero();

    _Pragma("GCC unroll 1") for (unsigned turn = 0; turn < turns; turn++) {
        vsum sums[TILE_ROWS][2];
        vfloat mins = f_all(0.0f);
        UNROLL for (int column = 0; column < turn_units * UNIT_COLUMNS; column += 4) {
            const unsigned u = turn * turn_units + column / UNIT_COLUMNS, group = column / 4 % 8;
            const unsigned span = turn * (turn_units * UNIT_COLUMNS / f.span) + column / f.span;
            if (group == 0) prefetch(weights, ahead + u * pace, bytes_per_unit(f) / (source == OPENED ? 2 : 1));
            sum_group(f, rows, source, weights, opened, x, u, group, span, column % f.span == 0, sums);
            if (has_mins && rows == TILE_ROWS) {  // A whole tile has as many mins as units, so each unit makes one.
                mins = add_mins(f, opened, x + u / 2, group, u % 2, group ? mins : f_all(0.0f));
                PIN(mins);
                if (group == 7) partial.mins[u / 2][u % 2] = mins;
            }
            if ((column + 4) % f.span == 0) add_span(f, rows, weights, opened, x, span, sums, &partial, totals);
        }
    }
    if (has_mins && rows < TILE_ROWS)
        UNROLL for (int u = 0; u < PANEL_UNITS; u++)
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int half = 0; half < 2; half++) {
                    vfloat *mins = &partial.mins[r][half];
                    *mins = add_mins(f, opened, x + r, u, half, u ? *mins : f_all(0.0f));
                }
    if (sums_panels(f)) add_panel(f, rows, weights, &partial, x, totals);
}

// How many of these rows can share a tile of long spans.
INLINE int next_tile(struct layout f, const struct panel *x, int rows) {
    if (can_be_crowded(f))
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            if (r == rows || __builtin_expect(x[r].is_crowded, 0)) return r;
    return min_int(rows, TILE_ROWS);
}

// totals[r] += the panel's weights · x[r], for any number of rows.
INLINE void multiply_panel(struct layout short_spans, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][2]) {
    const struct layout f = with_long_spans(short_spans);
    struct opened opened;
    open_scales(f, weights, opened.scales, opened.floats);
#define TILE(f, rows, source, ...) quant_tile(f, rows, source, weights, &opened, x + r, units, totals + r, __VA_ARGS__)
#define STREAM(f, rows) TILE(f, rows, STREAMING, stream_ahead(rows), bytes_per_unit(f))
#ifdef NO_VECTOR_REGISTERS  // Then a larger tile gains nothing, and each size takes long to compile.
    for (int r = 0; r < rows; r++) TILE(f, 1, r ? OPENED : OPENING, stream_ahead(1), bytes_per_unit(f));
#else
    // The first two or four tiles share the fetching of the next panel, which is more than one has time for.
    const int pace = bytes_per_unit(f) / (rows >= 4 * TILE_ROWS ? 4 : 2), share = pace * PANEL_UNITS;
    const int next = strip_bytes(f, units * UNIT_COLUMNS), last = next + strip_bytes(f, PANEL_COLUMNS) - share;
    int ahead = 0;  // until the panel is open
    for (int r = 0, count; r < rows; r += max_int(count, 1)) switch (count = next_tile(f, x + r, rows - r)) {
        case 0:
            if (can_be_crowded(f)) STREAM(short_spans, 1);
            break;
        case 1: STREAM(f, 1); break;
        case 2: STREAM(f, 2); break;
        case 3: STREAM(f, 3); break;
        default:
            if (ahead) TILE(f, TILE_ROWS, OPENED, ahead = min_int(ahead + share, last), pace);
            else if (rows - r >= 2 * TILE_ROWS) TILE(f, TILE_ROWS, OPENING, ahead = next, pace);
            else STREAM(f, TILE_ROWS);
    }
#endif
#undef STREAM
#undef TILE
}
