// Activations for weights whose columns are paired (formats.h).
//
// A long span's 16-bit sums hold any true total unless its quants are nearly all large. That depends on the activations
// alone, and is found here. Such a row takes short spans for that panel, which are slower and give the same bits.
#pragma once

#include "matmul/panel.h"

// Each half of the result has the sums of its own four lanes, in all four.
INLINE vsum add_four_lanes(vsum sums) {
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    return _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
}

INLINE vsum add_halves(vsum sums) { return _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1)); }

// Reorders the quants, and sets `is_crowded` and the biases.
INLINE void pair_panel(struct layout f, struct panel *panel) {
    pair_columns(f, panel->quants, false);
    const int span = with_long_spans(f).span;
    const vbytes ones = _mm256_set1_epi8(1);
    vsum sums[PANEL_UNITS], most = i_zero();
    UNROLL for (int i = 0; i < PANEL_COLUMNS / span; i++) {
        vsum sum = i_zero(), size = i_zero();
        UNROLL for (int first = i * span; first < (i + 1) * span; first += VECTOR_BYTES) {
            const vbytes quants = b_load((const uint8_t *)panel->quants + first);
            sum = sum_add(sum, ones, quants), size = sum_add(size, ones, _mm256_abs_epi8(quants));
        }
        sums[i] = add_four_lanes(sum), size = add_halves(add_four_lanes(size));
        // Levels that are never negative meet either all the positive quants at worst, or all the negative ones.
        if (!f.zero) size = _mm256_avg_epu16(size, _mm256_abs_epi16(add_halves(sums[i])));
        most = _mm256_max_epi16(most, size);
    }
    const vsum limit = _mm256_set1_epi16(INT16_MAX / largest_level(f));
    panel->is_crowded = can_be_crowded(f) && _mm256_movemask_epi8(_mm256_cmpgt_epi16(most, limit));
    if (f.zero)  // Then a long span is one vector, and a short one is half of it.
        UNROLL for (int i = 0; i < PANEL_COLUMNS / span; i++) {
            const vsum halves = _mm256_mullo_epi16(sums[i], _mm256_set1_epi16(-f.zero));
            if (panel->is_crowded) {
                panel->biases[2 * i] = _mm256_extract_epi32(halves, 0);
                panel->biases[2 * i + 1] = _mm256_extract_epi32(halves, 4);
            } else {
                panel->biases[i] = _mm256_extract_epi32(add_halves(halves), 0);
            }
        }
}
