// Weights, from their packed form into vectors of quants and of scales.
#pragma once

#include "formats/strip.h"
#include "simd/vectors.h"

// Where the quants of a panel's unit u begin.
INLINE const uint8_t *unit_of(struct layout layout, const uint8_t *weights, size_t u) {
    return weights + scale_bytes(layout) + u * (layout.subblock_columns ? unit_bytes(layout) : block_bytes(layout));
}

INLINE vbytes plane_vector(const uint8_t *plane, int bits, int vector, int to) {
    vbytes stored = b_load(plane + vector * bits / 8 * VECTOR_BYTES);
    return bits == 8 ? stored : b_field(stored, bits, vector * bits % 8, to);
}

INLINE vbytes six_bit_vector(const uint8_t *plane, int vector) {
    const uint8_t *stored = plane + six_bit_offset(vector);
    const int place = vector / HALVES % 4;
    if (place < 3) return b_field(b_load(stored + place * SIX_BIT_STEP), 6, 0, 0);
    vint fourth = i_shift(i_load(stored), -2);
    fourth = i_shift(i_xor(fourth, i_load(stored + SIX_BIT_STEP)), -2);
    fourth = i_shift(i_xor(fourth, i_load(stored + 2 * SIX_BIT_STEP)), -2);
    return b_field(b_of_words(fourth), 6, 0, 0);
}

// Unpacks one vector from the low and high planes of a run that has `count` numbers for each row.
INLINE vbytes unpack_numbers(const uint8_t *planes, int low_bits, int high_bits, int count, int vector) {
    if (low_bits == 6) return six_bit_vector(planes, vector);
    vbytes low = plane_vector(planes, low_bits, vector, 0);
    if (!high_bits) return low;
    return b_or(low, plane_vector(planes + low_bits * count * STRIP_ROWS / 8, high_bits, vector, low_bits));
}

// Whether signed levels have 128 added, for a dot product that takes only unsigned weights.
INLINE bool raises_levels(struct layout layout) { return UNSIGNED_WEIGHTS && has_byte_levels(layout); }

// The level that stands for 0, as `unpack_quants` gives them.
INLINE int unpacked_zero(struct layout layout) { return raises_levels(layout) ? 128 : layout.zero; }

INLINE vbytes raised(struct layout layout, vbytes levels) {
    return raises_levels(layout) ? b_add(levels, b_all(128)) : levels;
}

// One vector of a unit's quants, as the levels that they stand for.
INLINE vbytes unpack_quants(struct layout layout, const uint8_t *unit, int vector) {
    const vbytes quants = unpack_numbers(unit, layout.low_bits, layout.high_bits, UNIT_COLUMNS, vector);
    return layout.levels ? b_look_up(raised(layout, b_table(layout.levels)), quants) : raised(layout, quants);
}

// Subscales (s, then m) 4i to 4i + 3 of a block of 256 columns, for one half of the rows.
INLINE vbytes unpack_subscales(struct layout layout, const uint8_t *weights, int i, int half) {
    vbytes four = b_all(0);
    if (layout.subscale_low_bits)
        four = unpack_numbers(weights + subscale_offset(layout), layout.subscale_low_bits, layout.subscale_high_bits,
                              subscale_count(layout), 2 * i + half);
    return layout.subscale_zero ? b_add(four, b_all(-layout.subscale_zero)) : four;
}

// A block's d, or its min, for one half of the rows.
INLINE vfloat block_factor(const uint8_t *factors, int half) {
    return f_load_half((const uint16_t *)factors + LANES * half);
}

// Writes each unit's d times s, for a block of 256 columns without `sums_panels`. For blocks of 32 it does nothing.
INLINE void unpack_unit_factors(struct layout layout, const uint8_t *weights, vfloat factors[][HALVES]) {
    UNROLL for (int half = 0; half < HALVES; half++)
        UNROLL for (int u = 0; u < scale_count(layout); u++) {
            const vint scale = b_pick(unpack_subscales(layout, weights, u / 4, half), u % 4);
            factors[u][half] = f_mul(f_from_int(scale), block_factor(weights, half));
        }
}

// What a unit's sum is multiplied by, without `sums_panels`.
INLINE vfloat unit_factor(struct layout layout, const uint8_t *weights, const vfloat factors[][HALVES], int u,
                          int half) {
    if (layout.subblock_columns) return factors[u][half];
    const uint8_t *block = weights + u * block_bytes(layout);
    return layout.has_exponent ? f_load_exponents(block + LANES * half) : block_factor(block, half);
}
