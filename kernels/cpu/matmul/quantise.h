// Rounds activations into panels.
#pragma once

#include "formats/unpack.h"
#include "matmul/panel.h"
#include "simd/vector_math.h"
#if PAIR_SUMS
#include "matmul/paired_avx2.h"
#endif

enum { UNIT_VECTORS = UNIT_COLUMNS / LANES };  // of floats

// Returns the scale of `count` activations, and sets `inverse` to the factor that turns them into quants. Infinity and
// NaN carry on into the scale.
INLINE float block_scale(const float *x, int count, vfloat *inverse) {
    vfloat sizes = f_all(0.0f);
    for (int i = 0; i < count; i += LANES) sizes = f_max_size(sizes, f_load(x + i));
    float largest = f_largest_size(sizes);
    *inverse = f_all(largest > 1e-30f ? 127 / largest : 0);
    return largest * (1.0f / 127);
}

INLINE void round_unit(const float *x, vfloat inverse, vint quants[UNIT_VECTORS]) {
    UNROLL for (int i = 0; i < UNIT_VECTORS; i++) quants[i] = i_round(f_mul(f_load(x + LANES * i), inverse));
}

// Adds up the vectors that hold `columns` quants, lane by lane.
INLINE vint lane_sums(const vint quants[], int columns) {
    vint sums = quants[0];
    UNROLL for (int i = 1; i < columns / LANES; i++) sums = i_add(sums, quants[i]);
    return sums;
}

// The total of the lanes' sums, which a float holds exactly. NaN rounds to any integer, so each lane is first clamped
// to the range that real quants can reach.
INLINE float quants_total(vint sums) { return f_sum(f_max(f_min(f_from_int(sums), f_all(512)), f_all(-512))); }

// What a span's sum starts from, to take off what the weights' zero point adds to it.
INLINE int32_t zero_point_bias(struct layout layout, vint sums) {
#if PAIR_SUMS
    if (has_pair_sums(layout)) return pair_bias(sums, layout.zero);
#endif
    return -unpacked_zero(layout) * (int32_t)quants_total(sums);
}

// Quantises `units` units of one row, with the sums and biases that weights of this layout need.
INLINE void quantise_panel(struct layout layout, const float *x, int units, struct panel *out) {
    const int group_columns = sums_panels(layout) ? layout.subblock_columns : UNIT_COLUMNS;
    vfloat inverse = f_all(0.0f);
    if (sums_panels(layout)) out->scale = block_scale(x, PANEL_COLUMNS, &inverse) / (1 << layout.d_shift);
    for (int u = 0; u < units; u++, x += UNIT_COLUMNS) {
        if (!sums_panels(layout)) out->scales[u] = block_scale(x, UNIT_COLUMNS, &inverse);
        vint quants[UNIT_VECTORS];
        round_unit(x, inverse, quants);
        i_store_bytes(out->quants + u * UNIT_COLUMNS, quants);
        UNROLL for (int column = 0; column < UNIT_COLUMNS; column += group_columns) {
            const int group = (u * UNIT_COLUMNS + column) / group_columns;
            const vint sums = lane_sums(quants + column / LANES, group_columns);
            if (layout.has_min && sums_panels(layout)) {
                out->float_sums[group] = quants_total(sums);
                out->sums[group] = (int16_t)out->float_sums[group];
            } else if (layout.has_min) {
                out->unit_sums[u] = quants_total(sums) * out->scales[u];
            }
            if (unpacked_zero(layout) && !pairs_columns(layout)) out->biases[group] = zero_point_bias(layout, sums);
        }
    }
    if (layout.index_bits) pair_columns(8, out->quants, false);  // as formats/decoded.h leaves the weights
#if PAIR_SUMS
    if (pairs_columns(layout)) pair_panel(layout, out);
    if (layout.is_decoded) pair_biases(layout, out);
#endif
}
