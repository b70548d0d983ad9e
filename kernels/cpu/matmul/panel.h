// Activations as the quantised tiles want them: int8, with a scale for each panel if `sums_panels`, or else each unit.
// A block lies within one row, so a row's quants never depend on the batch.
#pragma once

#include "formats/layout.h"

// 256 columns of one row. A batch is [panel][row], so a tile reads one run of memory.
struct panel {
    int8_t quants[PANEL_COLUMNS];
    union {
        float scales[PANEL_UNITS];  // of each unit
        struct {
            float scale;      // or of the whole
            bool is_crowded;  // with large quants, so that it needs the layout's own, shorter spans
        };
    };
    union {
        int32_t biases[2 * PANEL_UNITS];  // of each span: what the weights' zero point adds to its sum, negated
        float sums[2 * PANEL_UNITS];      // of the quants that share an m
        struct {
            int32_t unit_biases[PANEL_UNITS];  // the same as `biases`
            float unit_sums[PANEL_UNITS];      // scaled, for blocks of 32 with a min
        };
    };
};

#ifdef PAIRED_COLUMNS
enum { SCALES_IN_SUM = 2 };
#else
enum { SCALES_IN_SUM = 1 };
#endif

// The longest spans that the scales allow.
INLINE struct layout with_long_spans(struct layout f) {
    if (sums_panels(f)) f.span = SCALES_IN_SUM * f.small_columns;
    return f;
}

INLINE int largest_level(struct layout f) { return f.zero ? f.zero : (1 << (f.low_bits + f.high_bits)) - 1; }

// Whether any activations could overflow a long span's sums.
INLINE bool can_be_crowded(struct layout f) {
    return SCALES_IN_SUM == 2 && sums_panels(f) && f.small_columns * largest_level(f) * 127 > INT16_MAX;
}
