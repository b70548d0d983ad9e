// Activations as the quantised tiles want them: int8, with a scale for each panel if `sums_panels`, or else each unit.
// No scale is shared between rows, so a row's quants never depend on the batch.
#pragma once

#include "formats/strip.h"

// 256 columns of one row. A batch is [panel][row], so a tile reads one run of memory.
struct panel {
    int8_t quants[PANEL_COLUMNS];
    union {
        float scales[PANEL_UNITS];  // of each unit
        struct {
            float scale;  // or, with `sums_panels`, of the whole panel
            int16_t sums[2 * PANEL_UNITS];  // of each sub-block's quants, which its m multiplies
            bool may_overflow;  // the quants could overflow the fast 16-bit sums, so the slower, safe sums are used
        };
    };
    union {
        int32_t biases[2 * PANEL_UNITS];  // of each span: what the weights' zero point adds to its sum, negated
        float float_sums[2 * PANEL_UNITS];  // the same as `sums`
        struct {
            int32_t unit_biases[PANEL_UNITS];  // only makes room for `biases`
            float unit_sums[PANEL_UNITS];      // scaled, for blocks of 32 with a min
        };
    };
};

// How many sub-blocks, each with an s of its own, one long span covers. A long span is that of `with_fast_sums`.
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

// Whether any activations could overflow the sums of `with_fast_sums`.
INLINE bool can_overflow(struct layout layout) {
    return PAIR_SUMS && sums_panels(layout) &&
           with_fast_sums(layout).span / 2 * largest_level(layout) * 127 > INT16_MAX;
}
