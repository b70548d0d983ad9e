// The inner loop of quantised matmul: a strip of weights times a few rows of activations, over one panel.
//
// Integer sums are exact, and each block then joins its float total in the same way, whatever the tile's size.
// The multiplier is the limit, and the rest of the processor has time to spare. So as much other work as can be is done
// inside the loop that feeds it, where it costs nothing.
#pragma once

#include "matmul/quantise.h"
#include "matmul/sums.h"
#include "matmul/tiling.h"

// A panel of weights, as far as it is unpacked once for all its tiles.
struct opened {
    vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES];
    vint scales[2 * PANEL_UNITS][HALVES];  // of each long span
    union {
        vmins mins[2 * PANEL_UNITS][HALVES];
        vfloat factors[PANEL_UNITS][HALVES];  // without `sums_panels`
    };
};

// Where a tile finds its quants. STREAMING unpacks them in registers, and OPENING also keeps them for OPENED tiles.
enum source { STREAMING, OPENING, OPENED };

// The weights that a tile prefetches: `bytes` for each unit, the first at `offset` and the others `pace` apart.
struct fetch {
    size_t offset;
    int pace, bytes;
};

// What a tile has of a panel so far, with `sums_panels`.
struct partial {
    vint scaled[QUANT_TILE_ROWS][HALVES];
    vmins mins[QUANT_TILE_ROWS][HALVES];
};

INLINE void open_scales(struct layout f, const uint8_t *weights, struct opened *opened) {
    if (!sums_panels(f)) {
        open_unit_factors(f, weights, opened->factors);
        return;
    }
    UNROLL for (int half = 0; half < HALVES; half++) {
        UNROLL for (int i = 0; i < scale_count(f); i += scales_in_span(f))
            opened->scales[i / scales_in_span(f)][half] = span_scale(f, unpack_small(f, weights, i / 4, half), i % 4);
        UNROLL for (int i = 0; i < f.has_min * scale_count(f); i += MINS_AT_ONCE)
            opened->mins[i / MINS_AT_ONCE][half] =
                pick_mins(unpack_small(f, weights, (scale_count(f) + i) / 4, half), i % 4);
    }
}

// Adds the products of four columns to a span's sums, or starts them.
INLINE void sum_group(struct layout f, int rows, enum source source, const uint8_t *weights, struct opened *opened,
                      const struct panel *x, int u, int group, int span, bool is_first, vint sums[][HALVES]) {
    vbytes quants[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) {
        vbytes *kept = &opened->quants[u][HALVES * group + half];
        quants[half] = source == OPENED ? *kept : unpack_quants(f, unit_of(f, weights, u), HALVES * group + half);
        if (source == OPENING) *kept = quants[half];
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const vbytes inputs = b_repeat(x[r].quants + u * UNIT_COLUMNS + 4 * group);
        UNROLL for (int half = 0; half < HALVES; half++)
            sums[r][half] = !is_first          ? sum_add(f, sums[r][half], quants[half], inputs)
                            : unpacked_zero(f) ? sum_add(f, i_repeat(&x[r].biases[span]), quants[half], inputs)
                                               : sum_first(f, quants[half], inputs);
    }
}

// Adds a unit's sums to the totals, without `sums_panels`.
INLINE void add_unit(struct layout f, int rows, const uint8_t *weights, const struct opened *opened,
                     const struct panel *x, int u, vint sums[][HALVES], vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = unit_factor(f, weights, opened->factors, u, half);
        vfloat min = f.has_min ? block_factor(weights + u * block_bytes(f) + FACTOR_BYTES, half) : d;
        if (f.has_min && f.zero) min = f_fma(d, f_all(f.zero), min);
        UNROLL for (int r = 0; r < rows; r++) {
            const vfloat total = f_fma(sum_as_float(sums[r][half]), f_mul(d, f_all(x[r].scales[u])), totals[r][half]);
            totals[r][half] = f.has_min ? f_fma(min, f_all(x[r].unit_sums[u]), total) : total;
        }
    }
}

// Adds a span's sums to `partial`, with `sums_panels`.
INLINE void add_span(struct layout f, int rows, const struct opened *opened, unsigned span, vint sums[][HALVES],
                     struct partial *partial) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vint scale = opened->scales[span / (scales_in_span(f) * f.small_columns / f.span)][half];
        UNROLL for (int r = 0; r < rows; r++)
            partial->scaled[r][half] = add_scaled(f, partial->scaled[r][half], sums[r][half], scale);
    }
    if (rows > 2) SPILL(*partial);
}

// Adds one row's terms for the m from `first` to `end`, for one half of the weights' rows.
INLINE vmins add_mins(vmins mins, const struct opened *opened, const struct panel *x, int half, int first, int end) {
    UNROLL for (int i = first; i < end; i += MINS_AT_ONCE)
        mins = add_min_terms(mins, opened->mins[i / MINS_AT_ONCE][half], x->sums + i);
    return mins;
}

// Whether each of a tile's units works out one of its mins, which are then as many. Their float multiplications
// so run beside the integer ones.
INLINE bool has_mins_in_loop(struct layout f, int rows) {
    return !WORD_DOTS && sums_panels(f) && f.has_min && rows * HALVES == PANEL_UNITS;
}

INLINE void add_panel(struct layout f, int rows, const uint8_t *weights, const struct opened *opened,
                      const struct partial *partial, const struct panel *x, vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = block_factor(weights, half);
        const vfloat min = f.has_min ? f_sub(f_all(0.0f), block_factor(weights + FACTOR_BYTES, half)) : d;
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat block = f_mul(f_from_int(partial->scaled[r][half]), d);
            if (f.has_min) {
                const vmins mins = has_mins_in_loop(f, rows)
                                       ? partial->mins[r][half]
                                       : add_mins(no_mins(), opened, x + r, half, 0, scale_count(f));
                block = f_fma(mins_as_float(mins), min, block);
            }
            totals[r][half] = f_fma(block, f_all(x[r].scale), totals[r][half]);
        }
    }
}

INLINE void fetch_for_unit(const uint8_t *weights, struct fetch fetch, unsigned u) {
    const size_t offset = fetch.offset + u * fetch.pace;
    if (UNPACKS_ONCE) prefetch(weights, offset, fetch.bytes);
    else
        NO_UNROLL for (int line = 0; line < fetch.bytes; line += CACHE_LINE) prefetch_line(weights, offset + line);
}

// totals[r] += the panel's weights · x[r]
INLINE void quant_tile(struct layout f, int rows, enum source source, const uint8_t *weights, struct opened *opened,
                       const struct panel *x, int units, vfloat totals[][HALVES], struct fetch fetch) {
    const int turn_units = divide_up(f.span, UNIT_COLUMNS), turn_columns = turn_units * UNIT_COLUMNS;
    const bool holds_totals = TOTALS_IN_REGISTERS && !sums_panels(f);
    if (rows == QUANT_TILE_ROWS) FREE_REGISTERS();
    struct partial partial;
    vfloat held[QUANT_TILE_ROWS][HALVES];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) {
            partial.scaled[r][half] = i_all(0);
            if (holds_totals) held[r][half] = totals[r][half];
        }

    NO_UNROLL for (unsigned turn = 0; turn < (unsigned)(units / turn_units); turn++) {
        vint sums[QUANT_TILE_ROWS][HALVES];
        vmins mins = no_mins();
        UNROLL for (int column = 0; column < turn_columns; column += 4) {
            const unsigned u = turn * turn_units + column / UNIT_COLUMNS, group = column / 4 % UNIT_GROUPS;
            const unsigned span = turn * (turn_columns / f.span) + column / f.span;
            if (group == 0) fetch_for_unit(weights, fetch, u);
            sum_group(f, rows, source, weights, opened, x, u, group, span, column % f.span == 0, sums);
            if (has_mins_in_loop(f, rows)) {
                const int count = scale_count(f) / UNIT_GROUPS;
                mins = add_mins(group ? mins : no_mins(), opened, x + u / HALVES, u % HALVES, group * count,
                                (group + 1) * count);
                PIN(mins);
                if (group == UNIT_GROUPS - 1) partial.mins[u / HALVES][u % HALVES] = mins;
            }
            if ((column + 4) % f.span) continue;
            if (sums_panels(f)) add_span(f, rows, opened, span, sums, &partial);
            else add_unit(f, rows, weights, opened, x, u, sums, holds_totals ? held : totals);
        }
    }

    if (sums_panels(f)) add_panel(f, rows, weights, opened, &partial, x, totals);
    UNROLL for (int r = 0; r < rows * holds_totals; r++)
        UNROLL for (int half = 0; half < HALVES; half++) totals[r][half] = held[r][half];
}

// The prefetching of a panel's only tile, which reads the weights as one stream.
INLINE struct fetch stream_fetch(struct layout f, int rows) {
    return (struct fetch){stream_ahead(rows), bytes_per_unit(f), bytes_per_unit(f)};
}

// How many of these rows can share the next tile, or 0 if the first is crowded.
INLINE int next_tile(struct layout f, const struct panel *x, int rows) {
    if (can_be_crowded(f))
        UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++)
            if (r == rows || __builtin_expect(x[r].is_crowded, 0)) return r;
    return UNPACKS_ONCE ? min_int(rows, QUANT_TILE_ROWS) : next_tile_rows(rows, QUANT_TILE_ROWS);
}

#if UNPACKS_ONCE

// totals[r] += the panel's weights · x[r], for any number of rows.
INLINE void multiply_panel(struct layout safe, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    const struct layout f = with_fast_sums(safe);
    struct opened opened;
    open_scales(f, weights, &opened);
#define TILE(f, rows, source, ...) quant_tile(f, rows, source, weights, &opened, x + r, units, totals + r, __VA_ARGS__)
    // The first two or four tiles share the fetching of the next panel, which is more than one has time for.
    const int pace = bytes_per_unit(f) / (rows >= 4 * QUANT_TILE_ROWS ? 4 : 2), share = pace * PANEL_UNITS;
    const int next = strip_bytes(f, units * UNIT_COLUMNS), last = next + strip_bytes(f, PANEL_COLUMNS) - share;
    int ahead = 0;  // until the panel is open
    for (int r = 0, count; r < rows; r += max_int(count, 1)) {
        count = next_tile(f, x + r, rows - r);
        if (count == QUANT_TILE_ROWS && ahead) {
            ahead = min_int(ahead + share, last);
            TILE(f, QUANT_TILE_ROWS, OPENED, (struct fetch){ahead, pace, bytes_per_unit(f) / 2});
        } else if (count == QUANT_TILE_ROWS && rows - r >= 2 * QUANT_TILE_ROWS) {
            ahead = next;
            TILE(f, QUANT_TILE_ROWS, OPENING, (struct fetch){ahead, pace, bytes_per_unit(f)});
        } else if (can_be_crowded(f) && !count) {
            TILE(safe, 1, STREAMING, stream_fetch(f, 1));
        } else {
            WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS, TILE(f, ROWS, STREAMING, stream_fetch(f, ROWS)))
        }
    }
#undef TILE
}

#else

// totals[r] += the panel's weights · x[r], for any number of rows. Several tiles share the fetching of a later panel.
INLINE void multiply_panel(struct layout safe, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    const struct layout f = with_fast_sums(safe);
    struct opened opened;
    open_scales(f, weights, &opened);
    const int tiles = divide_up(rows, QUANT_TILE_ROWS), share = divide_up(bytes_per_unit(f), tiles);
    const size_t ahead = tiles == 1 ? (size_t)stream_ahead(rows) : strip_bytes(f, PANEL_COLUMNS) + STREAM_AHEAD_BYTES;
    struct fetch fetch = {ahead, share, share};
    for (int r = 0, count; r < rows; r += count, fetch.offset += share * units) {
        count = next_tile(f, x + r, rows - r);
        WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS,
                           quant_tile(f, ROWS, STREAMING, weights, &opened, x + r, units, totals + r, fetch))
    }
}

#endif
