// Products of floats in 16-bit integers, of which x86-64 multiplies up to twice as many at once.
//
// Each side of a dot product, of up to 256 terms, is scaled to a Euclidean norm of MAX_INT16_NORM and rounded. By
// the Cauchy-Schwarz inequality, no sum of the products can then overflow 32 bits. So the sums are exact, in any order.
// Rounding changes a side by about 1 part in 10,000 of its norm, which is half of what rounding to F16 would.
//
// A lane holds a pair of int16s. Of n terms, pair i has term i in its low half, and term i + ceil(n / 2) in its high.
#pragma once

#include "formats/strip.h"
#include "matmul/float_tile.h"
#include "matmul/tiling.h"
#include "rows/norm.h"

// 46,340 is the root of 2^31, and rounding adds at most 8 to a norm. The rest is for the error in measuring it.
enum { MAX_INT16_NORM = 46320, MAX_INT16_TERMS = 256 };

// The terms of one row. Rows lie `int16_row_bytes` apart.
struct int16_row {
    float scale;
    int32_t pairs[];
};

// The terms of as many rows as a strip has, with a lane for each row.
struct int16_strip {
    vfloat scales[HALVES];
    vint pairs[MAX_INT16_TERMS / 2][HALVES];
};

INLINE size_t int16_row_bytes(int terms) {
    return sizeof(struct int16_row) + divide_up(terms, 2 * LANES) * VECTOR_BYTES;
}

// Each lane's quantisation scale, given the sum of the terms' squares and their largest magnitude. Terms too
// small to square round to 0. Infinity and NaN carry on into the scale.
INLINE vfloat int16_scales(vfloat squares, vfloat largest) {
    const vfloat least = f_max(f_mul(largest, f_all(1.0f / INT16_MAX)), f_all(1e-18f));
    return f_max(least, f_mul(f_sqrt(squares), f_all(1.0f / MAX_INT16_NORM)));
}

INLINE vint round_pairs(vfloat low, vfloat high, vfloat inverse) {
    return i_or(i_and(i_round(f_mul(low, inverse)), i_all(0xffff)), i_shift(i_round(f_mul(high, inverse)), 16));
}

INLINE void round_row(const float *x, int terms, struct int16_row *out) {
    vfloat sizes = f_all(0.0f);
    for (int i = 0; i < terms; i += LANES) sizes = f_max_size(sizes, f_load_some(x + i, terms - i, 0));
    const vfloat scale = int16_scales(f_all(mean_about(x, terms, 0, true) * terms), f_all(f_largest_size(sizes)));
    const vfloat inverse = f_div(f_all(1.0f), scale);
    const int pairs = divide_up(terms, 2);
    for (int i = 0; i < pairs; i += LANES) {
        const vfloat low = f_load_some(x + i, pairs - i, 0), high = f_load_some(x + pairs + i, terms - pairs - i, 0);
        i_store(out->pairs + i, round_pairs(low, high, inverse));
    }
    out->scale = f_first(scale);
}

// One half of a strip's term, or 0 past the last of them.
INLINE vfloat strip_term(enum format format, const uint8_t *values, int terms, int term, int half) {
    if (term >= terms) return f_all(0.0f);
    return load_values(format, values + (term * STRIP_ROWS + half * LANES) * value_bytes(format));
}

// Rounds `values` [terms][STRIP_ROWS], in a float format.
INLINE void round_strip(enum format format, const void *values, int terms, struct int16_strip *out) {
    const int pairs = divide_up(terms, 2);
    vfloat low_squares[HALVES], high_squares[HALVES], sizes[HALVES], inverses[HALVES];
    UNROLL for (int half = 0; half < HALVES; half++) low_squares[half] = high_squares[half] = sizes[half] = f_all(0.0f);
    for (int i = 0; i < pairs; i++)
        UNROLL for (int half = 0; half < HALVES; half++) {
            const vfloat low = strip_term(format, values, pairs, i, half);
            const vfloat high = strip_term(format, values, terms, pairs + i, half);
            low_squares[half] = f_fma(low, low, low_squares[half]);
            high_squares[half] = f_fma(high, high, high_squares[half]);
            sizes[half] = f_max_size(f_max_size(sizes[half], low), high);
        }
    UNROLL for (int half = 0; half < HALVES; half++) {
        out->scales[half] = int16_scales(f_add(low_squares[half], high_squares[half]), sizes[half]);
        inverses[half] = f_div(f_all(1.0f), out->scales[half]);
    }
    for (int i = 0; i < pairs; i++)
        UNROLL for (int half = 0; half < HALVES; half++)
            out->pairs[i][half] = round_pairs(strip_term(format, values, pairs, i, half),
                                              strip_term(format, values, terms, pairs + i, half), inverses[half]);
}

INLINE const struct int16_row *int16_row_at(const uint8_t *x, size_t row_bytes, int row) {
    return (const struct int16_row *)(x + row * row_bytes);
}

// `int16_product` for as many rows as have their sums in registers.
INLINE void int16_tile(int rows, const struct int16_strip *strip, const uint8_t *x, size_t row_bytes, size_t pairs,
                       float *out, bool adds) {
    vint sums[FLOAT_TILE_ROWS][HALVES];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) sums[r][half] = i_all(0);
    NO_UNROLL for (size_t i = 0; i < pairs; i++) {  // Unrolled, GCC spills some of the sums.
        prefetch_line(x, rows * (row_bytes + i * sizeof(int32_t)));  // the next tile's rows
        vint lanes[HALVES];
        UNROLL for (int half = 0; half < HALVES; half++) lanes[half] = strip->pairs[i][half];
        UNROLL for (int r = 0; r < rows; r++) {
            const vint pair = i_repeat(int16_row_at(x, row_bytes, r)->pairs + i);
            UNROLL for (int half = 0; half < HALVES; half++)
                sums[r][half] = i_dot_int16(sums[r][half], lanes[half], pair);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < HALVES; half++) {
            float *totals = out + r * STRIP_ROWS + half * LANES;
            const vfloat factor = f_mul(strip->scales[half], f_all(int16_row_at(x, row_bytes, r)->scale));
            const vfloat sum = f_from_int(sums[r][half]);
            f_store(totals, adds ? f_fma(sum, factor, f_load(totals)) : f_mul(sum, factor));
        }
}

// Writes or adds the strip's products with each of the rounded rows at `x`, to `out` [rows][STRIP_ROWS].
INLINE void int16_product(int rows, const struct int16_strip *strip, const uint8_t *x, size_t row_bytes, int terms,
                          float *out, bool adds) {
    for (int r = 0, count; r < rows; r += count) {
        count = next_tile_rows(rows - r, FLOAT_TILE_ROWS);
        WITH_CONSTANT_ROWS(count, FLOAT_TILE_ROWS,
                           int16_tile(ROWS, strip, x + r * row_bytes, row_bytes, divide_up(terms, 2),
                                      out + r * STRIP_ROWS, adds))
    }
}
