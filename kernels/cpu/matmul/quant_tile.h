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

// What a tile has of a panel so far, with `sums_panels`.
struct partial {
    vint scaled[QUANT_TILE_ROWS][HALVES];
    vmins mins[QUANT_TILE_ROWS][HALVES];
};

INLINE void unpack_scales(struct layout f, const uint8_t *weights, struct unpacked *unpacked) {
    if (!sums_panels(f)) {
        unpack_unit_factors(f, weights, unpacked->factors);
        return;
    }
    UNROLL for (int half = 0; half < HALVES; half++) {
        UNROLL for (int i = 0; i < scale_count(f); i += scales_in_span(f))
            unpacked->scales[i / scales_in_span(f)][half] = span_scale(f, unpack_small(f, weights, i / 4, half), i % 4);
        UNROLL for (int i = 0; i < f.has_min * scale_count(f); i += MINS_AT_ONCE)
            unpacked->mins[i / MINS_AT_ONCE][half] =
                pick_mins(unpack_small(f, weights, (scale_count(f) + i) / 4, half), i % 4);
    }
}

// Adds the products of four columns to a span's sums, or starts them.
INLINE void sum_group(struct layout f, int rows, enum source source, const uint8_t *weights, struct unpacked *unpacked,
                      const struct panel *x, int u, int group, int span, bool is_first, vint sums[][HALVES]) {
    vbytes quants[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) {
        vbytes *kept = &unpacked->quants[u][HALVES * group + half];
        quants[half] = source == REUSE ? *kept : unpack_quants(f, unit_of(f, weights, u), HALVES * group + half);
        if (source == UNPACK_AND_KEEP) *kept = quants[half];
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
INLINE void add_unit(struct layout f, int rows, const uint8_t *weights, const struct unpacked *unpacked,
                     const struct panel *x, int u, vint sums[][HALVES], vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = unit_factor(f, weights, unpacked->factors, u, half);
        vfloat min = f.has_min ? block_factor(weights + u * block_bytes(f) + FACTOR_BYTES, half) : d;
        if (f.has_min && f.zero) min = f_fma(d, f_all(f.zero), min);
        UNROLL for (int r = 0; r < rows; r++) {
            const vfloat total = f_fma(sum_as_float(sums[r][half]), f_mul(d, f_all(x[r].scales[u])), totals[r][half]);
            totals[r][half] = f.has_min ? f_fma(min, f_all(x[r].unit_sums[u]), total) : total;
        }
    }
}

// Adds a span's sums to `partial`, with `sums_panels`.
INLINE void add_span(struct layout f, int rows, const struct unpacked *unpacked, unsigned span, vint sums[][HALVES],
                     struct partial *partial) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vint scale = unpacked->scales[span / (scales_in_span(f) * f.small_columns / f.span)][half];
        UNROLL for (int r = 0; r < rows; r++)
            partial->scaled[r][half] = add_scaled(f, partial->scaled[r][half], sums[r][half], scale);
    }
    if (rows > 2) SPILL(*partial);
}

// Adds one row's terms for the m from `first` to `end`, for one half of the weights' rows.
INLINE vmins add_mins(vmins mins, const struct unpacked *unpacked, const struct panel *x, int half, int first,
                      int end) {
    UNROLL for (int i = first; i < end; i += MINS_AT_ONCE)
        mins = add_min_terms(mins, unpacked->mins[i / MINS_AT_ONCE][half], x->sums + i);
    return mins;
}

// Whether each of a tile's units works out one of its mins, which are then as many. Their float multiplications
// so run beside the integer ones.
INLINE bool has_mins_in_loop(struct layout f, int rows) {
    return !WORD_DOTS && sums_panels(f) && f.has_min && rows * HALVES == PANEL_UNITS;
}

INLINE void add_panel(struct layout f, int rows, const uint8_t *weights, const struct unpacked *unpacked,
                      const struct partial *partial, const struct panel *x, vfloat totals[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const vfloat d = block_factor(weights, half);
        const vfloat min = f.has_min ? f_sub(f_all(0.0f), block_factor(weights + FACTOR_BYTES, half)) : d;
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat block = f_mul(f_from_int(partial->scaled[r][half]), d);
            if (f.has_min) {
                const vmins mins = has_mins_in_loop(f, rows)
                                       ? partial->mins[r][half]
                                       : add_mins(no_mins(), unpacked, x + r, half, 0, scale_count(f));
                block = f_fma(mins_as_float(mins), min, block);
            }
            totals[r][half] = f_fma(block, f_all(x[r].scale), totals[r][half]);
        }
    }
}

INLINE void prefetch_for_unit(const uint8_t *weights, struct prefetch_plan fetch, unsigned u) {
    const size_t offset = fetch.offset + u * fetch.pace;
    if (UNPACKS_ONCE) prefetch(weights, offset, fetch.bytes);
    else
        NO_UNROLL for (int line = 0; line < fetch.bytes; line += CACHE_LINE) prefetch_line(weights, offset + line);
}

// totals[r] += the panel's weights · x[r]
INLINE void quant_tile(struct layout f, int rows, enum source source, const uint8_t *weights, struct unpacked *unpacked,
                       const struct panel *x, int units, vfloat totals[][HALVES], struct prefetch_plan fetch) {
    const int step_units = divide_up(f.span, UNIT_COLUMNS), step_columns = step_units * UNIT_COLUMNS;
    const bool holds_totals = TOTALS_IN_REGISTERS && !sums_panels(f);
    if (rows == QUANT_TILE_ROWS) FREE_REGISTERS();
    struct partial partial;
    vfloat held[QUANT_TILE_ROWS][HALVES];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) {
            partial.scaled[r][half] = i_all(0);
            if (holds_totals) held[r][half] = totals[r][half];
        }

    NO_UNROLL for (unsigned step = 0; step < (unsigned)(units / step_units); step++) {
        vint sums[QUANT_TILE_ROWS][HALVES];
        vmins mins = no_mins();
        UNROLL for (int column = 0; column < step_columns; column += 4) {
            const unsigned u = step * step_units + column / UNIT_COLUMNS, group = column / 4 % UNIT_GROUPS;
            const unsigned span = step * (step_columns / f.span) + column / f.span;
            if (group == 0) prefetch_for_unit(weights, fetch, u);
            sum_group(f, rows, source, weights, unpacked, x, u, group, span, column % f.span == 0, sums);
            if (has_mins_in_loop(f, rows)) {
                const int count = scale_count(f) / UNIT_GROUPS;
                mins = add_mins(group ? mins : no_mins(), unpacked, x + u / HALVES, u % HALVES, group * count,
                                (group + 1) * count);
                PIN(mins);
                if (group == UNIT_GROUPS - 1) partial.mins[u / HALVES][u % HALVES] = mins;
            }
            if ((column + 4) % f.span) continue;
            if (sums_panels(f)) add_span(f, rows, unpacked, span, sums, &partial);
            else add_unit(f, rows, weights, unpacked, x, u, sums, holds_totals ? held : totals);
        }
    }

    if (sums_panels(f)) add_panel(f, rows, weights, unpacked, &partial, x, totals);
    UNROLL for (int r = 0; r < rows * holds_totals; r++)
        UNROLL for (int half = 0; half < HALVES; half++) totals[r][half] = held[r][half];
}

// The prefetching of a panel's only tile, which reads the weights as one stream.
INLINE struct prefetch_plan stream_prefetch(struct layout f, int rows) {
    return (struct prefetch_plan){stream_ahead(rows), bytes_per_unit(f), bytes_per_unit(f)};
}

// How many of these rows can share the next tile, or 0 if the first may overflow.
INLINE int next_tile(struct layout f, const struct panel *x, int rows) {
    if (can_overflow(f))
        UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++)
            if (r == rows || __builtin_expect(x[r].may_overflow, 0)) return r;
    return UNPACKS_ONCE ? min_int(rows, QUANT_TILE_ROWS) : next_tile_rows(rows, QUANT_TILE_ROWS);
}

#if UNPACKS_ONCE

// totals[r] += the panel's weights · x[r], for any number of rows.
INLINE void multiply_panel(struct layout safe, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    const struct layout f = with_fast_sums(safe);
    struct unpacked unpacked;
    unpack_scales(f, weights, &unpacked);
#define TILE(f, rows, source, ...) \
    quant_tile(f, rows, source, weights, &unpacked, x + r, units, totals + r, __VA_ARGS__)
    // The first two or four tiles share the fetching of the next panel, which is more than one has time for.
    const int pace = bytes_per_unit(f) / (rows >= 4 * QUANT_TILE_ROWS ? 4 : 2), share = pace * PANEL_UNITS;
    const int next = strip_bytes(f, units * UNIT_COLUMNS), last = next + strip_bytes(f, PANEL_COLUMNS) - share;
    int ahead = 0;  // until the panel is unpacked
    for (int r = 0, count; r < rows; r += max_int(count, 1)) {
        count = next_tile(f, x + r, rows - r);
        if (count == QUANT_TILE_ROWS && ahead) {
            ahead = min_int(ahead + share, last);
            TILE(f, QUANT_TILE_ROWS, REUSE, (struct prefetch_plan){ahead, pace, bytes_per_unit(f) / 2});
        } else if (count == QUANT_TILE_ROWS && rows - r >= 2 * QUANT_TILE_ROWS) {
            ahead = next;
            TILE(f, QUANT_TILE_ROWS, UNPACK_AND_KEEP, (struct prefetch_plan){ahead, pace, bytes_per_unit(f)});
        } else if (can_overflow(f) && !count) {
            TILE(safe, 1, UNPACK, stream_prefetch(f, 1));
        } else {
            WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS, TILE(f, ROWS, UNPACK, stream_prefetch(f, ROWS)))
        }
    }
#undef TILE
}

#else

// totals[r] += the panel's weights · x[r], for any number of rows. Several tiles share the fetching of a later panel.
INLINE void multiply_panel(struct layout safe, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    const struct layout f = with_fast_sums(safe);
    struct unpacked unpacked;
    unpack_scales(f, weights, &unpacked);
    const int tiles = divide_up(rows, QUANT_TILE_ROWS), share = divide_up(bytes_per_unit(f), tiles);
    const size_t ahead = tiles == 1 ? (size_t)stream_ahead(rows) : strip_bytes(f, PANEL_COLUMNS) + STREAM_AHEAD_BYTES;
    struct prefetch_plan fetch = {ahead, share, share};
    for (int r = 0, count; r < rows; r += count, fetch.offset += share * units) {
        count = next_tile(f, x + r, rows - r);
        WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS,
                           quant_tile(f, ROWS, UNPACK, weights, &unpacked, x + r, units, totals + r, fetch))
    }
}

#endif
