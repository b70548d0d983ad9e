// Rounds activations into panels.
#pragma once

#include "matmul/panel.h"
#include "simd/vector_math.h"
#ifdef PAIRED_COLUMNS
#include "matmul/paired_avx2.h"
#endif

// Returns the block's scale, and sets what to multiply its values by. Infinity and NaN carry on into the scale.
INLINE float block_scale(const float *x, int count, vfloat *inverse) {
    vfloat sizes = f_all(0.0f);
    for (int i = 0; i < count; i += 8) sizes = f_max_size(sizes, f_load(x + i));
    float largest = f_largest_size(sizes);
    *inverse = f_all(largest > 1e-30f ? 127 / largest : 0);
    return largest * (1.0f / 127);
}

INLINE void round_unit(const float *x, vfloat inverse, vint quants[4]) {
    UNROLL for (int i = 0; i < 4; i++) quants[i] = i_round(f_mul(f_load(x + 8 * i), inverse));
}

// The level that stands for 0 as the tiles multiply it.
INLINE int tile_zero(struct layout f) {
#ifdef VNNI_ENCODING
    if (has_byte_levels(f)) return 128;
#endif
    return f.zero;
}

INLINE int32_t zero_point_bias(vint sums, uint32_t zero) {
    uint32_t s[8];
    i_store((int32_t *)s, sums);
    return sum_bias(-zero * (s[0] + s[1] + s[4] + s[5]), -zero * (s[2] + s[3] + s[6] + s[7]));
}

INLINE void quantise_panel(struct layout f, const float *x, int units, struct panel *out) {
    vfloat inverse = f_all(0.0f);
    for (int u = 0; u < units; u++, x += UNIT_COLUMNS) {
        if (!sums_panels(f)) out->scales[u] = block_scale(x, UNIT_COLUMNS, &inverse);
        else if (u == 0) out->scale = block_scale(x, PANEL_COLUMNS, &inverse);
        vint quants[4];
        round_unit(x, inverse, quants);
        i_store_bytes(out->quants + u * UNIT_COLUMNS, quants);
        vint first = i_add(quants[0], quants[1]), last = i_add(quants[2], quants[3]);
        if (f.has_min && f.small_columns == 16) {
            out->sums[2 * u] = f_sum(f_from_int(first));
            out->sums[2 * u + 1] = f_sum(f_from_int(last));
        } else if (f.has_min) {
            const float sum = f_sum(f_from_int(i_add(first, last)));
            if (f.small_columns) out->sums[u] = sum;
            else out->unit_sums[u] = sum * out->scales[u];
        }
        if (SCALES_IN_SUM == 2 && sums_panels(f)) continue;
        if (f.zero && f.span == 16) {
            out->biases[2 * u] = zero_point_bias(first, f.zero);
            out->biases[2 * u + 1] = zero_point_bias(last, f.zero);
        } else if (tile_zero(f)) {
            out->biases[u] = zero_point_bias(i_add(first, last), tile_zero(f));
        }
    }
#ifdef PAIRED_COLUMNS
    if (sums_panels(f)) pair_panel(f, out);
#endif
}
