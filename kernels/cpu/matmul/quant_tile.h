// The inner loop of quantised matmul. A tile is a strip of weights times a few rows of activations, over one panel.
// formats/layout.h defines panel, unit, span, s and m.
//
// Integer sums are exact, and each block then joins its float total in the same way, whatever the tile's size.
// The processor's integer multiplier is the bottleneck, and its other units have time to spare. So as much other work
// as possible is done inside the multiplying loop, where it costs nothing.
#pragma once

#include "matmul/quantise.h"
#include "matmul/sums.h"
#include "matmul/tiling.h"

// The parts of a panel of weights that are unpacked once, and then shared by all its tiles.
struct unpacked {
    vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES];
    vint scales[2 * PANEL_UNITS][HALVES];  // of each long span
    union {
        vmins mins[2 * PANEL_UNITS][HALVES];
        vfloat factors[PANEL_UNITS][HALVES];  // without `sums_panels`
    };
};

// Where a tile finds its quants. It unpacks them in registers, and may keep them for later tiles to reuse.
enum source { UNPACK, UNPACK_AND_KEEP, REUSE };

// The weights that a tile prefetches: `bytes` for each unit, the first at `offset` and the others `pace` apart.
struct prefetch_plan {
    size_t offset;
    int pace, bytes;
};

// A tile's running sums over a panel, with `sums_panels`.
struct partial {
    vint scaled[QUANT_TILE_ROWS][HALVES];
    vmins mins[QUANT_TILE_ROWS][HALVES];
};

// Unpacks a panel's scales and mins, once for all its tiles.
INLINE void unpack_scales(struct layout layout, const uint8_t *weights, struct unpacked *unpacked) {
    if (!sums_panels(layout)) {
        unpack_unit_factors(layout, weights, unpacked->factors);
        return;
    }
    UNROLL for (int half = 0; half < HALVES; half++) {
        UNROLL for (int i = 0; i < scale_count(layout); i += scales_in_span(layout))
            unpacked->scales[i / scales_in_span(layout)][half] =
                span_scale(layout, unpack_subscales(layout, weights, i / 4, half), i % 4);
        const int min_count = layout.has_min * scale_count(layout);  // 0 for a format without mins
        UNROLL for (int i = 0; i < min_count; i += mins_at_once(layout))
            unpacked->mins[i / mins_at_once(layout)][half] =
                pick_mins(layout, unpack_subscales(layout, weights, (scale_count(layout) + i) / 4, half), i % 4);
    }
}

// Adds the products of four columns to a span's sums, or starts them.
INLINE void sum_group(struct layout layout, int rows, enum source source, const uint8_t *weights,
                      struct unpacked *unpacked, const struct panel *x, size_t u, int group, size_t span,
                      bool is_first, vint sums[][HALVES]) {
    vbytes quants[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) {
        vbytes *kept = &unpacked->quants[u][HALVES * group + half];
        quants[half] =
            source == REUSE ? *kept : unpack_quants(layout, unit_of(layout, weights, u), HALVES * group + half);
        if (source == UNPACK_AND_KEEP) *kept = quants[half];
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const vbytes inputs = b_repeat(x[r].quants + u * UNIT_COLUMNS + 4 * group);
        UNROLL for (int half = 0; half < HALVES; half++)
            sums[r][half] =
                !is_first               ? sum_add(layout, sums[r][half], quants[half], inputs)
                : unpacked_zero(layout) ? sum_add(layout, i_repeat(&x[r].biases[span]), quants[half], inputs)
                                        : sum_first(layout, quants[half], inputs);
    }
}

// Adds a unit's sums to the totals, without `sums_panels`.
INLINE void add_unit(struct layout layout, int rows, const uint8_t *weights, const struct unpacked *unpacked,
                     const struct panel *x, int u, vint sums[][HALVES], vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = unit_factor(layout, weights, unpacked->factors, u, half);
        vfloat min = layout.has_min ? block_factor(weights + u * block_bytes(layout) + FACTOR_BYTES, half) : d;
        if (layout.has_min && layout.zero) min = f_fma(d, f_all(layout.zero), min);
        UNROLL for (int r = 0; r < rows; r++) {
            const vfloat total = f_fma(sum_as_float(sums[r][half]), f_mul(d, f_all(x[r].scales[u])), totals[r][half]);
            totals[r][half] = layout.has_min ? f_fma(min, f_all(x[r].unit_sums[u]), total) : total;
        }
    }
}

// Adds a span's sums to `partial`, with `sums_panels`.
INLINE void add_span(struct layout layout, int rows, const struct unpacked *unpacked, size_t span,
                     vint sums[][HALVES], struct partial *partial) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vint scale =
            unpacked->scales[span / (scales_in_span(layout) * layout.subblock_columns / layout.span)][half];
        UNROLL for (int r = 0; r < rows; r++)
            partial->scaled[r][half] = add_scaled(layout, partial->scaled[r][half], sums[r][half], scale);
    }
    if (rows > 2) SPILL(*partial);
}

// Adds one row's terms for the m from `first` to `end`, for one half of the weights' rows.
INLINE vmins add_mins(struct layout layout, vmins mins, const struct unpacked *unpacked, const struct panel *x,
                      size_t half, int first, int end) {
    UNROLL for (int i = first; i < end; i += mins_at_once(layout))
        mins = add_min_terms(layout, mins, unpacked->mins[i / mins_at_once(layout)][half], x, i);
    return mins;
}

// Whether a tile sums its min terms inside the main loop, where their float multiplications run beside the integer
// ones. Each unit then does one half of one row, so the tile must have as many of those as a panel has units.
INLINE bool has_mins_in_loop(struct layout layout, int rows) {
    return !layout.has_int16_mins && sums_panels(layout) && layout.has_min && rows * HALVES == PANEL_UNITS;
}

// Adds a whole panel's integer sums to the totals, with `sums_panels`.
INLINE void add_panel(struct layout layout, int rows, const uint8_t *weights, const struct unpacked *unpacked,
                      const struct partial *partial, const struct panel *x, vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = block_factor(weights, half);
        const vfloat min = layout.has_min ? f_sub(f_all(0.0f), block_factor(weights + FACTOR_BYTES, half)) : d;
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat block = f_mul(f_from_int(partial->scaled[r][half]), d);
            if (layout.has_min) {
                const vmins mins =
                    has_mins_in_loop(layout, rows)
                        ? partial->mins[r][half]
                        : add_mins(layout, no_mins(layout), unpacked, x + r, half, 0, scale_count(layout));
                block = f_fma(mins_as_float(layout, mins), min, block);
            }
            totals[r][half] = f_fma(block, f_all(x[r].scale), totals[r][half]);
        }
    }
}

INLINE void prefetch_for_unit(const uint8_t *weights, struct prefetch_plan fetch, size_t u) {
    const size_t offset = fetch.offset + u * fetch.pace;
    if (UNPACKS_ONCE) prefetch(weights, offset, fetch.bytes);
    else
        NO_UNROLL for (int line = 0; line < fetch.bytes; line += CACHE_LINE) prefetch_line(weights, offset + line);
}

// totals[r] += the panel's weights · x[r]
INLINE void quant_tile(struct layout layout, int rows, enum source source, const uint8_t *weights,
                       struct unpacked *unpacked, const struct panel *x, int units, vfloat totals[][HALVES],
                       struct prefetch_plan fetch) {
    const int step_units = divide_up(layout.span, UNIT_COLUMNS);
    const int step_columns = step_units * UNIT_COLUMNS;
    const bool holds_totals = TOTALS_IN_REGISTERS && !sums_panels(layout);
    if (rows == QUANT_TILE_ROWS) FREE_REGISTERS();
    struct partial partial;
    vfloat held[QUANT_TILE_ROWS][HALVES];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) {
            partial.scaled[r][half] = i_all(0);
            if (holds_totals) held[r][half] = totals[r][half];
        }

    // With narrower indices, the compiler works out each address apart.
    NO_UNROLL for (size_t step = 0; step < (size_t)(units / step_units); step++) {
        vint sums[QUANT_TILE_ROWS][HALVES];
        vmins mins = no_mins(layout);
        UNROLL for (int column = 0; column < step_columns; column += 4) {
            const size_t u = step * step_units + column / UNIT_COLUMNS;
            const int group = column / 4 % UNIT_GROUPS;
            const size_t span = step * (step_columns / layout.span) + column / layout.span;
            if (group == 0) prefetch_for_unit(weights, fetch, u);
            sum_group(layout, rows, source, weights, unpacked, x, u, group, span, column % layout.span == 0, sums);
            if (has_mins_in_loop(layout, rows)) {
                const int count = scale_count(layout) / UNIT_GROUPS;
                const size_t row = step / (HALVES / step_units);
                const size_t half = step % (HALVES / step_units) + column / UNIT_COLUMNS;
                if (group == 0) mins = no_mins(layout);
                mins = add_mins(layout, mins, unpacked, x + row, half, group * count, (group + 1) * count);
                PIN(mins.floats);
                if (group == UNIT_GROUPS - 1) partial.mins[row][half] = mins;
            }
            if ((column + 4) % layout.span) continue;
            if (sums_panels(layout)) add_span(layout, rows, unpacked, span, sums, &partial);
            else add_unit(layout, rows, weights, unpacked, x, u, sums, holds_totals ? held : totals);
        }
    }

    if (sums_panels(layout)) add_panel(layout, rows, weights, unpacked, &partial, x, totals);
    const int held_rows = rows * holds_totals;  // all of them, or none
    UNROLL for (int r = 0; r < held_rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) totals[r][half] = held[r][half];
}
