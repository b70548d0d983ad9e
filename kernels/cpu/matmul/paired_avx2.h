// Prepares activations for AVX2's tiles, which keep two 16-bit sums in a lane (PAIR_SUMS).
//
// A span's true total fits its 16-bit sums unless nearly all the activations' quants in it are large. This file checks
// for that, from the activations alone, and sets the panel's `may_overflow`. Such a panel is multiplied with shorter
// spans or 32-bit sums, which are slower and give the same bits.
#pragma once

#include "matmul/panel.h"
#include "simd/vectors.h"

// What a unit's two sums start from, given the lanes' sums of its quants, in formats whose columns are not paired.
INLINE int32_t pair_bias(vint sums, uint32_t zero) {
    uint32_t s[LANES];
    i_store((int32_t *)s, sums);
    const uint32_t first = -zero * (s[0] + s[1] + s[4] + s[5]);
    const uint32_t last = -zero * (s[2] + s[3] + s[6] + s[7]);
    return (int32_t)((first & 0xffff) | last << 16);
}

// Each half of the result has the sums of its own four lanes, in all four.
INLINE vint add_four_lanes(vint sums) {
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    return _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
}

INLINE vint add_halves(vint sums) { return _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1)); }

// Reorders the quants, and sets `may_overflow` and the biases.
INLINE void pair_panel(struct layout layout, struct panel *panel) {
    pair_columns(layout.subblock_columns, panel->quants, false);
    const int span = with_fast_sums(layout).span;
    const vbytes ones = _mm256_set1_epi8(1);
    vint sums[PANEL_UNITS];
    vint largest = i_all(0);
    UNROLL for (int i = 0; i < PANEL_COLUMNS / span; i++) {
        vint sum = i_all(0);
        vint magnitude = i_all(0);
        UNROLL for (int first = i * span; first < (i + 1) * span; first += VECTOR_BYTES) {
            const vbytes quants = b_load((const uint8_t *)panel->quants + first);
            sum = pair_dot(sum, ones, quants);
            magnitude = pair_dot(magnitude, ones, _mm256_abs_epi8(quants));
        }
        sums[i] = add_four_lanes(sum);
        magnitude = add_halves(add_four_lanes(magnitude));
        // With no negative levels, the worst case is the sum of the positive quants alone, or of the negative ones.
        if (!layout.zero) magnitude = _mm256_avg_epu16(magnitude, _mm256_abs_epi16(add_halves(sums[i])));
        largest = _mm256_max_epi16(largest, magnitude);
    }
    const vint limit = _mm256_set1_epi16(INT16_MAX / largest_level(layout));
    panel->may_overflow = can_overflow(layout) && _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, limit));
    if (layout.zero)  // Then a long span is one vector, and a short one is half of it.
        UNROLL for (int i = 0; i < PANEL_COLUMNS / span; i++) {
            const vint half_biases = _mm256_mullo_epi16(sums[i], _mm256_set1_epi16(-layout.zero));
            if (panel->may_overflow) {
                panel->biases[2 * i] = _mm256_extract_epi32(half_biases, 0);
                panel->biases[2 * i + 1] = _mm256_extract_epi32(half_biases, 4);
            } else {
                panel->biases[i] = _mm256_extract_epi32(add_halves(half_biases), 0);
            }
        }
}

// Prepares a panel for decoded weights, whose spans are half a vector. It sets `may_overflow`, and if that is false,
// turns the biases into pairs of 16 bits.
INLINE void pair_biases(struct layout layout, struct panel *panel) {
    const vbytes ones = _mm256_set1_epi8(1);
    vint sums[PANEL_UNITS];
    vint largest = i_all(0);
    UNROLL for (int u = 0; u < PANEL_UNITS; u++) {
        const vbytes quants = b_load((const uint8_t *)panel->quants + u * UNIT_COLUMNS);
        sums[u] = _mm256_mullo_epi16(add_four_lanes(pair_products(ones, quants)), _mm256_set1_epi16(-layout.zero));
        largest = _mm256_max_epi16(largest, add_four_lanes(pair_products(ones, _mm256_abs_epi8(quants))));
    }
    const vint limit = _mm256_set1_epi16(INT16_MAX / largest_level(layout));
    panel->may_overflow = _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, limit));
    if (panel->may_overflow) return;
    UNROLL for (int u = 0; u < PANEL_UNITS; u++) {
        panel->biases[2 * u] = _mm256_extract_epi32(sums[u], 0);
        panel->biases[2 * u + 1] = _mm256_extract_epi32(sums[u], 4);
    }
}
