// What a block of weights holds in each format. strip.h says how blocks lie in memory.
//
// A quant is the integer that is stored for one weight, and its level is the number that it stands for. d is a block's
// scale. A strip is a group of a matrix's rows that are stored interleaved.
#pragma once

#include "runtime/base.h"

// A unit is 32 columns, as in the smallest quantised block. A panel is 256 columns, as in the largest.
enum { UNIT_COLUMNS = 32, PANEL_COLUMNS = 256, PANEL_UNITS = 8 };

enum { MAX_STRIP_ROWS = 32 };  // of any instruction set. A matrix's rows are padded to a multiple of this

// An "unpacked" format's quants are plain fields of bits. A "decoded" format's index a codebook, or are in base 3.
#define EACH_FLOAT_FORMAT(X) X(F32) X(F16) X(BF16)
#define EACH_UNPACKED_FORMAT(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(IQ4_NL) X(MXFP4) \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS) X(TQ2_0)
#define EACH_DECODED_FORMAT(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(TQ1_0)
#define EACH_QUANTISED_FORMAT(X) EACH_UNPACKED_FORMAT(X) EACH_DECODED_FORMAT(X)

// How many bytes of a row's block hold its signs, for each way of storing them that decoded.h describes.
enum { UNIT_SIGNS = 1, GROUP_SIGNS = 4, PARITY_SIGNS = 28, COLUMN_SIGNS = 32 };
enum { DECODED_ZERO = 64, TERNARY_BYTES = 52 };

// The shape of one format's blocks. Kernels take it as a constant, so that each format is compiled apart.
//
// In a block of 32 columns, weight = d (level - zero). With a min it is d level + min: `zero` only centres the sums.
// In a block of 256, weight = d (s - subscale_zero) (level - zero) - min m, where s and m are small
// integers that belong to a sub-block: its subscales.
struct layout {
    int columns;              // of a block
    int low_bits, high_bits;  // of each quant
    int zero;                 // the level that stands for 0. Levels that need eight bits are signed instead
    // A span is the columns that are summed in integers before a scale is applied. This many are safe for any
    // activations. `with_fast_sums` gives longer spans, which are safe for most.
    int span;
    const int8_t *levels;  // [16] what each quant stands for, if not itself
    bool has_min;
    bool has_exponent;  // d is a byte e, for 2^(e - 128)
    int subblock_columns;  // of a sub-block, which shares an s and an m; or 0
    int subscale_low_bits, subscale_high_bits, subscale_zero;  // of each s and m
    bool has_int16_mins;  // A tile multiplies its m as 16-bit integers, and not as floats. See matmul/sums.h.

    // For the formats of decoded.h, in which weight = d / 2^d_shift (2 s + 1) level.
    bool is_decoded;
    bool needs_32bit_sums;  // since some activations would overflow 16-bit sums
    int d_shift;
    int index_bits, entry_columns, sign_bytes;  // with a codebook
};

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // 12 + 2 E2M1

// The levels that a codebook's fields stand for. Entries from 8 on are for the other sign.
// IQ1's are 8 times -1, 0 or 1, plus or minus 1.
static const int8_t IQ1_LEVELS[16] = {-7, 1, 9, [8] = -9, -1, 7};
static const int8_t IQ2_LEVELS[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t IQ3_XXS_LEVELS[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t IQ3_S_LEVELS[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

// The table of formats. LAYOUT starts with columns, low_bits and high_bits. An unnamed number after
// `.subblock_columns` is subscale_low_bits, and a second one is subscale_high_bits.
INLINE struct layout layout_of(enum format format) {
#define LAYOUT(...) return (struct layout){.columns = __VA_ARGS__}
#define DECODED(scale_columns, scale_bits, ...)                                                                  \
    LAYOUT(256, .zero = DECODED_ZERO, .span = scale_columns, .subblock_columns = scale_columns, scale_bits,         \
           .is_decoded = true, .needs_32bit_sums = true, __VA_ARGS__)
#define CODEBOOK(table, bits, columns, signs) \
    .levels = table, .index_bits = bits, .entry_columns = columns, .sign_bytes = signs
    switch (format) {
    case Q8_0: LAYOUT(32, 8, .span = 32);
    case Q4_0: LAYOUT(32, 4, .zero = 8, .span = 32);
    case Q4_1: LAYOUT(32, 4, .span = 32, .has_min = true);
    case Q5_0: LAYOUT(32, 4, 1, .zero = 16, .span = 32);
    case Q5_1: LAYOUT(32, 4, 1, .zero = 16, .span = 32, .has_min = true);
    case IQ4_NL: LAYOUT(32, 4, .span = 32, .levels = IQ4_LEVELS);
    case MXFP4: LAYOUT(32, 4, .zero = 12, .span = 32, .levels = FP4_LEVELS, .has_exponent = true);
    case Q2_K: LAYOUT(256, 2, .span = 16, .has_min = true, .subblock_columns = 16, 4);
    case Q3_K: LAYOUT(256, 2, 1, .zero = 4, .span = 16, .subblock_columns = 16, 6, .subscale_zero = 32);
    case Q4_K: LAYOUT(256, 4, .span = 32, .has_min = true, .subblock_columns = 32, 6);
    case Q5_K: LAYOUT(256, 4, 1, .span = 16, .has_min = true, .subblock_columns = 32, 6);
    case Q6_K: LAYOUT(256, 6, .zero = 32, .span = 16, .subblock_columns = 16, 8);
    case IQ4_XS: LAYOUT(256, 4, .span = 32, .levels = IQ4_LEVELS, .subblock_columns = 32, 4, 2, .subscale_zero = 32);
    case TQ2_0: LAYOUT(256, 2, .zero = 1, .span = 16, .subblock_columns = 16, 0, .subscale_zero = -1);  // Every s is 1.
    case TQ1_0: DECODED(32, 0, .d_shift = 0);
    case IQ1_S: DECODED(32, 3, .d_shift = 3, CODEBOOK(IQ1_LEVELS, 11, 8, UNIT_SIGNS));
    case IQ1_M: DECODED(16, 3, .d_shift = 3, CODEBOOK(IQ1_LEVELS, 11, 8, GROUP_SIGNS));
    case IQ2_XXS: DECODED(32, 4, .d_shift = 3, CODEBOOK(IQ2_LEVELS, 8, 8, PARITY_SIGNS));
    case IQ2_XS: DECODED(16, 4, .d_shift = 3, CODEBOOK(IQ2_LEVELS, 9, 8, PARITY_SIGNS));
    case IQ2_S: DECODED(16, 4, .d_shift = 3, CODEBOOK(IQ2_LEVELS, 10, 8, COLUMN_SIGNS));
    case IQ3_XXS: DECODED(32, 4, .d_shift = 2, CODEBOOK(IQ3_XXS_LEVELS, 8, 4, PARITY_SIGNS));
    case IQ3_S: DECODED(32, 4, .d_shift = 0, CODEBOOK(IQ3_S_LEVELS, 9, 4, COLUMN_SIGNS));
    case F32: LAYOUT(1, 32);
    case F16:
    case BF16: LAYOUT(1, 16);
    case FORMAT_COUNT: break;
    }
    __builtin_unreachable();
#undef CODEBOOK
#undef DECODED
#undef LAYOUT
}

INLINE bool is_float(struct layout layout) { return layout.columns == 1; }

// Whether levels take all eight bits, and so are signed.
INLINE bool has_byte_levels(struct layout layout) { return layout.low_bits == 8 || (layout.levels && !layout.zero); }

// Whether a whole panel is summed in integers, under one scale. Otherwise each unit joins the total as a float.
INLINE bool sums_panels(struct layout layout) { return layout.subblock_columns && !has_byte_levels(layout); }

// How many s a block has, and how many s and m together.
INLINE int scale_count(struct layout layout) {
    return layout.subblock_columns ? PANEL_COLUMNS / layout.subblock_columns : 0;
}
INLINE int subscale_count(struct layout layout) { return scale_count(layout) * (1 + layout.has_min); }

// The bytes that one row has in a block: of its d and min, of all its scales, and in all.
INLINE int row_factor_bytes(struct layout layout) {
    return is_float(layout) ? 0 : layout.has_exponent ? 1 : 2 * (1 + layout.has_min);
}
INLINE int row_scale_bytes(struct layout layout) {
    return row_factor_bytes(layout) +
           subscale_count(layout) * (layout.subscale_low_bits + layout.subscale_high_bits) / 8;
}
INLINE int row_block_bytes(struct layout layout) {
    if (layout.index_bits)
        return row_scale_bytes(layout) + layout.columns / layout.entry_columns * layout.index_bits / 8 +
               layout.sign_bytes;
    return row_scale_bytes(layout) +
           (layout.is_decoded ? TERNARY_BYTES : layout.columns * (layout.low_bits + layout.high_bits) / 8);
}

// The bytes of one row of `columns` weights, in a file and in memory alike.
INLINE size_t row_bytes(struct layout layout, int columns) {
    return (size_t)(columns / layout.columns) * row_block_bytes(layout);
}
