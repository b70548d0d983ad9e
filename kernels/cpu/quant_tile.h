// The inner loop of quantised matmul: 16 rows of weights times up to 4 rows of activations, over one panel.
//
// Integer sums are exact, and each block then joins its float total in the same way, whatever the tile's size.
// A few rows unpack the weights in registers as they stream past. Many rows share one unpacking, in `opened`.
#pragma once

#include "quantise.h"

enum { TILE_ROWS = 4, STREAM_AHEAD_BYTES = 2048 };

struct opened {
    vbytes quants[PANEL_UNITS][16];
    vscale scales[2 * PANEL_UNITS][2];  // of each span
    vfloat mins[PANEL_UNITS][2];
};

INLINE const uint8_t *unit_of(struct layout f, const uint8_t *weights, int u) {
    return weights + scale_bytes(f) + u * (f.scales == SCALES_PLAIN ? block_bytes(f) : unit_bytes(f));
}

INLINE vbytes plane_vector(const uint8_t *plane, int bits, int vector, int to) {
    vbytes stored = b_load(plane + vector * bits / 8 * VECTOR_BYTES);
    return bits == 8 ? stored : b_field(stored, bits, vector * bits % 8, to);
}

INLINE vbytes unpack_quants(struct layout f, const uint8_t *unit, int vector) {
    vbytes low = plane_vector(unit, f.low_bits, vector, 0);
    return f.high_bits ? b_or(low, plane_vector(unit + plane_bytes(f.low_bits), f.high_bits, vector, f.low_bits)) : low;
}

// Small integers 4i to 4i + 3 of a block of 256 columns, for one half of the rows.
INLINE vbytes unpack_small(struct layout f, const uint8_t *weights, int i, int half) {
    if (f.scales == SCALES_BYTE) return b_load(weights + (1 + 2 * i + half) * VECTOR_BYTES);
    const uint8_t *first = weights + (2 + half) * VECTOR_BYTES;
    if (i < 3) return b_field(b_load(first + 2 * i * VECTOR_BYTES), 6, 0, 0);
    return b_or(b_or(b_field(b_load(first), 2, 6, 0), b_field(b_load(first + 2 * VECTOR_BYTES), 2, 6, 2)),
                b_field(b_load(first + 4 * VECTOR_BYTES), 2, 6, 4));
}

INLINE vscale unpack_scale(struct layout f, const uint8_t *weights, int span, int half) {
    int index = f.scales == SCALES_BYTE ? span : span * f.span / UNIT_COLUMNS;
    return b_pick_scale(unpack_small(f, weights, index / 4, half), index % 4);
}

INLINE void open_scales(struct layout f, const uint8_t *weights, struct opened *out) {
    if (f.scales == SCALES_PLAIN) return;
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int span = 0; span < PANEL_COLUMNS / f.span; span++)
            out->scales[span][half] = unpack_scale(f, weights, span, half);
        if (f.scales == SCALES_SIX_BIT)
            UNROLL for (int u = 0; u < PANEL_UNITS; u++)
                out->mins[u][half] = f_from_int(b_pick(unpack_small(f, weights, 2 + u / 4, half), u % 4));
    }
}

INLINE void open_quants(struct layout f, const uint8_t *weights, int units, struct opened *out) {
    for (int u = 0; u < units; u++)
        UNROLL for (int vector = 0; vector < 16; vector++)
            out->quants[u][vector] = unpack_quants(f, unit_of(f, weights, u), vector);
}

INLINE vfloat block_factor(const uint8_t *halves, int half) { return f_load_half((const uint16_t *)halves + 8 * half); }

// The sums over one span, which starts at group `first` of unit u.
INLINE void sum_span(struct layout f, int rows, bool is_open, const uint8_t *weights, const struct opened *opened,
                     const struct panel *x, int u, int first, vsum sums[][2]) {
    UNROLL for (int group = first; group < first + f.span / 4; group++) {
        vbytes quants[2];
        UNROLL for (int half = 0; half < 2; half++)
            quants[half] = is_open ? opened->quants[u][2 * group + half]
                                   : unpack_quants(f, unit_of(f, weights, u), 2 * group + half);
        UNROLL for (int r = 0; r < rows; r++) {
            vbytes inputs = b_repeat(x[r].quants + u * UNIT_COLUMNS + 4 * group);
            const int32_t *bias = &x[r].biases[u * (UNIT_COLUMNS / f.span) + 4 * first / f.span];
            UNROLL for (int half = 0; half < 2; half++)
                sums[r][half] = group > first ? sum_add(sums[r][half], quants[half], inputs)
                                : f.zero      ? sum_add(sum_start(bias), quants[half], inputs)
                                              : sum_first(quants[half], inputs);
        }
    }
}

// totals[r] += the panel's weights · x[r]. `ahead` is fetched meanwhile: a panel's worth, or half of one if open.
INLINE void quant_tile(struct layout f, int rows, bool is_open, const uint8_t *weights, const struct opened *opened,
                       const struct panel *x, int units, vfloat totals[][2], size_t ahead) {
    const int fetch_bytes = block_bytes(f) * UNIT_COLUMNS / block_columns(f) / (is_open ? 2 : 1);
    vint scaled[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) scaled[r][0] = scaled[r][1] = i_zero();

    _Pragma("GCC unroll 1") for (int u = 0; u < units; u++) {
        prefetch(weights, ahead + u * fetch_bytes, fetch_bytes);
        UNROLL for (int first = 0; first < 8; first += f.span / 4) {
            vsum sums[TILE_ROWS][2];
            sum_span(f, rows, is_open, weights, opened, x, u, first, sums);
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int r = 0; r < rows; r++) {
                    if (f.scales == SCALES_PLAIN) {
                        vfloat factor = f_mul(block_factor(weights + u * block_bytes(f), half), f_all(x[r].scales[u]));
                        totals[r][half] = f_fma(f_from_int(sum_total(sums[r][half])), factor, totals[r][half]);
                    } else {
                        vscale scale = opened->scales[u * (UNIT_COLUMNS / f.span) + 4 * first / f.span][half];
                        scaled[r][half] = i_add(scaled[r][half], sum_scaled(sums[r][half], scale));
                    }
                }
        }
    }
    if (f.scales == SCALES_PLAIN) return;

    vfloat mins[TILE_ROWS][2];  // whole numbers below 2^24, so exact
    UNROLL for (int r = 0; r < rows; r++) mins[r][0] = mins[r][1] = f_all(0.0f);
    if (f.scales == SCALES_SIX_BIT)
        _Pragma("GCC unroll 2") for (int u = 0; u < PANEL_UNITS; u++)  // Any further, and GCC spills the sums.
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int half = 0; half < 2; half++)
                    mins[r][half] = f_fma(opened->mins[u][half], f_all(x[r].sums[u]), mins[r][half]);
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat block = f_mul(f_from_int(scaled[r][half]), block_factor(weights, half));
            if (f.scales == SCALES_SIX_BIT)
                block = f_fma(mins[r][half], f_sub(f_all(0.0f), block_factor(weights + VECTOR_BYTES, half)), block);
            totals[r][half] = f_fma(block, f_all(x[r].scales[0]), totals[r][half]);
        }
}

// totals[r] += the panel's weights · x[r], for any number of rows.
INLINE void multiply_panel(struct layout f, const uint8_t *weights, int units, const struct panel *x, int rows,
                           vfloat totals[][2]) {
    const size_t panel_bytes = strip_bytes(f, PANEL_COLUMNS);
    struct opened opened;
    open_scales(f, weights, &opened);
    int r = 0;
    if (rows >= 2 * TILE_ROWS) {
        open_quants(f, weights, units, &opened);
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
            quant_tile(f, TILE_ROWS, true, weights, &opened, x + r, units, totals + r,
                       strip_bytes(f, units * UNIT_COLUMNS) + (r ? panel_bytes / 2 : 0));
    }
    for (; r < rows; r += TILE_ROWS) switch (min_int(rows - r, TILE_ROWS)) {
#define STREAM(n) \
    case n: quant_tile(f, n, false, weights, &opened, x + r, units, totals + r, STREAM_AHEAD_BYTES); break;
        STREAM(1) STREAM(2) STREAM(3) STREAM(4)
    }
}
