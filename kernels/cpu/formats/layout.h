// How weights lie in memory. They take exactly as many bytes as in the file, but in another order.
//
// A matrix is a series of strips of 16 rows, the last filled out with zeros.
//
// A strip of floats is [column][16 rows].
//
// A quantised strip is a series of blocks of 32 or 256 columns. A block is its scales, and then a unit for each
// 32 columns. A unit is 16 vectors of 32 quants: vector 2g + h has columns 4g to 4g + 3 of rows 8h to 8h + 7, with
// each row in a 32-bit lane of its own. So a row's sum stays in its lane, and its order cannot depend on the batch.
//
// Quants narrower than a byte share one: the unit is a plane of their low bits and then a plane of their high
// bits. In a plane of n-bit fields, vector v is field v % (8 / n) of the bytes of stored vector v / (8 / n).
//
// For AVX2 alone, the columns of a format that `sums_panels` are first reordered by `pair_columns`.
#pragma once

#include "runtime/device.h"

enum { STRIP_ROWS = 16, UNIT_COLUMNS = 32, PANEL_COLUMNS = 256, PANEL_UNITS = 8, VECTOR_BYTES = 32 };

#define EACH_FLOAT_FORMAT(X) X(F32) X(F16) X(BF16)
#define EACH_QUANTISED_FORMAT(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(MXFP4)

// In a block of 32 columns, weight = d (level - zero). With a min it is d level + min: `zero` only centres the sums.
// In a block of 256, weight = d (s - small_zero) (level - zero) - min m, where s and m are small integers.
//
// The scales are d [16 rows], then min [16 rows], both float16, and then every s followed by every m. Those lie
// as quants do, with numbers 4i to 4i + 3 in vector 2i + h. But three vectors of 6-bit fields, [3][2 halves],
// keep the fourth in their top bits.
struct layout {
    int columns;              // of a block
    int low_bits, high_bits;  // of each quant
    int zero;                 // the level that stands for 0. Levels that need eight bits are signed instead
    int span;  // columns that share a scale and always fit 16-bit sums. Tiles mostly take more: `with_long_spans`
    const int8_t *levels;  // [16] what each quant stands for, if not itself
    bool has_min;
    bool has_exponent;  // d is a byte e, for 2^(e - 128)
    int small_columns;  // that share an s and an m
    int small_low_bits, small_high_bits, small_zero;
};

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // 12 + 2 E2M1

INLINE struct layout layout_of(enum format format) {
#define LAYOUT(...) return (struct layout){.columns = __VA_ARGS__}
    switch (format) {
    case Q8_0: LAYOUT(32, 8, .span = 32);
    case Q4_0: LAYOUT(32, 4, .zero = 8, .span = 32);
    case Q4_1: LAYOUT(32, 4, .span = 32, .has_min = true);
    case Q5_0: LAYOUT(32, 4, 1, .zero = 16, .span = 32);
    case Q5_1: LAYOUT(32, 4, 1, .zero = 16, .span = 32, .has_min = true);
    case IQ4_NL: LAYOUT(32, 4, .span = 32, .levels = IQ4_LEVELS);
    case MXFP4: LAYOUT(32, 4, .zero = 12, .span = 32, .levels = FP4_LEVELS, .has_exponent = true);
    case Q2_K: LAYOUT(256, 2, .span = 16, .has_min = true, .small_columns = 16, 4);
    case Q3_K: LAYOUT(256, 2, 1, .zero = 4, .span = 16, .small_columns = 16, 6, .small_zero = 32);
    case Q4_K: LAYOUT(256, 4, .span = 32, .has_min = true, .small_columns = 32, 6);
    case Q5_K: LAYOUT(256, 4, 1, .span = 16, .has_min = true, .small_columns = 32, 6);
    case Q6_K: LAYOUT(256, 4, 2, .zero = 32, .span = 16, .small_columns = 16, 8);
    case IQ4_XS: LAYOUT(256, 4, .span = 32, .levels = IQ4_LEVELS, .small_columns = 32, 4, 2, .small_zero = 32);
    case F32: LAYOUT(1, 32);
    default: LAYOUT(1, 16);
    }
#undef LAYOUT
}

INLINE int block_columns(struct layout f) { return f.columns; }
INLINE bool is_float(struct layout f) { return f.columns == 1; }
INLINE bool has_byte_levels(struct layout f) { return f.low_bits == 8 || (f.levels && !f.zero); }

// Whether a whole panel is summed in integers, under one scale. Otherwise each unit joins the total as a float.
INLINE bool sums_panels(struct layout f) { return f.small_columns && !has_byte_levels(f); }

// Interleaves each two groups of columns that have an s each, two columns at a time: a0 a1 b0 b1 a2 a3 b2 b3 ...
// AVX2 keeps two 16-bit sums in a lane. This gives each a group of its own, and one instruction then scales both.
INLINE void pair_columns(struct layout f, void *panel, bool undo) {
    const int words = f.small_columns / 2;
    uint16_t in[PANEL_COLUMNS / 2], out[PANEL_COLUMNS / 2];
    memcpy(in, panel, sizeof in);
    UNROLL for (int first = 0; first < PANEL_COLUMNS / 2; first += 2 * words)
        for (int i = 0; i < words; i++)
            for (int group = 0; group < 2; group++) {
                const int plain = first + group * words + i, paired = first + 2 * i + group;
                out[undo ? plain : paired] = in[undo ? paired : plain];
            }
    memcpy(panel, out, sizeof out);
}

INLINE int scale_count(struct layout f) { return f.small_columns ? PANEL_COLUMNS / f.small_columns : 0; }
INLINE int small_count(struct layout f) { return scale_count(f) * (1 + f.has_min); }
INLINE int small_plane_bytes(struct layout f, int bits) { return bits * STRIP_ROWS * small_count(f) / 8; }
INLINE int small_offset(struct layout f) { return VECTOR_BYTES * (1 + f.has_min); }

INLINE int scale_bytes(struct layout f) {
    if (is_float(f)) return 0;
    return f.has_exponent ? STRIP_ROWS : small_offset(f) + small_plane_bytes(f, f.small_low_bits + f.small_high_bits);
}

INLINE int plane_bytes(int bits) { return bits * STRIP_ROWS * UNIT_COLUMNS / 8; }
INLINE int unit_bytes(struct layout f) { return plane_bytes(f.low_bits + f.high_bits); }

INLINE int block_bytes(struct layout f) {
    return scale_bytes(f) + f.columns * STRIP_ROWS * (f.low_bits + f.high_bits) / 8;
}

INLINE size_t strip_bytes(struct layout f, int columns) {
    return (size_t)(columns / block_columns(f)) * block_bytes(f);
}

INLINE uint8_t *strip_of(const struct matrix *matrix, int strip) {
    return matrix->data + strip * strip_bytes(layout_of(matrix->format), matrix->columns);
}
