// Activations as the quantised tiles want them: int8, with a scale for each panel if `sums_panels`, or else each unit.
// A block lies within one row, so a row's quants never depend on the batch.
#pragma once

#include "formats/strip.h"

// The sum of the quants that share an m. It is a whole number that fits 16 bits.
#if WORD_DOTS
typedef int16_t quant_sum;
#else
typedef float quant_sum;
#endif

// 256 columns of one row. A batch is [panel][row], so a tile reads one run of memory.
struct panel {
    int8_t quants[PANEL_COLUMNS];
    union {
        float scales[PANEL_UNITS];  // of each unit
        struct {
            float scale;      // or of the whole
            bool may_overflow;  // its quants could overflow 16-bit sums, so it takes the layout's slower ones
        };
    };
    union {
        int32_t biases[2 * PANEL_UNITS];  // of each span: what the weights' zero point adds to its sum, negated
        quant_sum sums[2 * PANEL_UNITS];
        struct {
            int32_t unit_biases[PANEL_UNITS];  // only makes room for `biases`
            float unit_sums[PANEL_UNITS];      // scaled, for blocks of 32 with a min
        };
    };
};

// How many groups of columns, each with an s of its own, one long span covers.
INLINE int scales_in_span(struct layout layout) { return pairs_columns(layout) ? 2 : 1; }

// The layout as tiles take it for a panel that cannot overflow: with the longest spans that the scales allow, and with
// 16-bit sums wherever the instruction set has those.
INLINE struct layout with_fast_sums(struct layout layout) {
    if (PAIR_SUMS && layout.is_decoded) {
        layout.span = 16;
        layout.needs_32bit_sums = false;
    } else if (sums_panels(layout)) {
        layout.span = scales_in_span(layout) * layout.subblock_columns;
    }
    return layout;
}

// The largest magnitude of a weight's level, once the zero point is taken off.
INLINE int largest_level(struct layout layout) {
    if (!layout.is_decoded) return max_int(layout.zero, (1 << (layout.low_bits + layout.high_bits)) - 1 - layout.zero);
    int largest = 1;
    for (int i = 0; layout.levels && i < 8; i++) largest = max_int(largest, layout.levels[i]);
    return largest;
}

// Whether any activations could overflow those sums.
INLINE bool can_overflow(struct layout layout) {
    return PAIR_SUMS && sums_panels(layout) &&
           with_fast_sums(layout).span / 2 * largest_level(layout) * 127 > INT16_MAX;
}
