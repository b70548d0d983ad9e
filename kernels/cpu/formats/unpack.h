// A panel of weights, from its packed form into vectors of quants and of scales.
#pragma once

#include "matmul/quantise.h"

struct opened {
    vbytes quants[PANEL_UNITS][16];
    vscale scales[2 * PANEL_UNITS][2];  // of each long span
    vfloat floats[2 * PANEL_UNITS][2];  // each m, or without `sums_panels` each d s
};

INLINE const uint8_t *unit_of(struct layout f, const uint8_t *weights, int u) {
    return weights + scale_bytes(f) + u * (f.small_columns ? unit_bytes(f) : block_bytes(f));
}

// A unit's share of its block, scales included.
INLINE int bytes_per_unit(struct layout f) { return block_bytes(f) * UNIT_COLUMNS / f.columns; }

INLINE vbytes plane_vector(const uint8_t *plane, int bits, int vector, int to) {
    vbytes stored = b_load(plane + vector * bits / 8 * VECTOR_BYTES);
    return bits == 8 ? stored : b_field(stored, bits, vector * bits % 8, to);
}

// One vector of `count` numbers a row.
INLINE vbytes unpack_numbers(const uint8_t *planes, int low_bits, int high_bits, int count, int vector) {
    vbytes low = plane_vector(planes, low_bits, vector, 0);
    if (!high_bits) return low;
    return b_or(low, plane_vector(planes + low_bits * count * STRIP_ROWS / 8, high_bits, vector, low_bits));
}

INLINE vbytes unpack_quants(struct layout f, const uint8_t *unit, int vector) {
    vbytes quants = unpack_numbers(unit, f.low_bits, f.high_bits, UNIT_COLUMNS, vector);
#ifdef VNNI_ENCODING
    if (has_byte_levels(f)) return f.levels ? b_look_up_raised(f.levels, quants) : b_raise(quants);
#endif
    return f.levels ? b_look_up(f.levels, quants) : quants;
}

// Small integers 4i to 4i + 3 of a block of 256 columns, for one half of the rows.
INLINE vbytes unpack_small(struct layout f, const uint8_t *weights, int i, int half) {
    const uint8_t *small = weights + small_offset(f), *first = small + half * VECTOR_BYTES;
    vbytes four;
    if (f.small_low_bits != 6)
        four = unpack_numbers(small, f.small_low_bits, f.small_high_bits, small_count(f), 2 * i + half);
    else if (i < 3) four = b_field(b_load(first + 2 * i * VECTOR_BYTES), 6, 0, 0);
    else
        four = b_or(b_or(b_field(b_load(first), 2, 6, 0), b_field(b_load(first + 2 * VECTOR_BYTES), 2, 6, 2)),
                    b_field(b_load(first + 4 * VECTOR_BYTES), 2, 6, 4));
    return f.small_zero ? b_minus(four, f.small_zero) : four;
}

INLINE vfloat block_factor(const uint8_t *halves, int half) { return f_load_half((const uint16_t *)halves + 8 * half); }

// Whether a span's whole sum fits 16 bits.
INLINE bool has_short_sums(struct layout f) { return (f.span << (f.low_bits + f.high_bits)) * 127 <= INT16_MAX; }

INLINE vscale span_scale(struct layout f, vbytes four, int byte) {
    if (f.has_min) return b_pick_unsigned_scale(four, byte);
#ifdef VNNI_ENCODING
    if (has_short_sums(f)) return short_scale(b_pick_scale(four, byte));
#endif
    return b_pick_scale(four, byte);
}

INLINE vint scaled_span(struct layout f, vsum sum, vscale scale) {
#ifdef VNNI_ENCODING
    if (has_short_sums(f)) return short_sum_scaled(sum, scale);
#endif
    (void)f;
    return sum_scaled(sum, scale);
}

INLINE void open_scales(struct layout f, const uint8_t *weights, vscale scales[][2], vfloat floats[][2]) {
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int i = 0; i < small_count(f) / 4; i++) {
            const vbytes four = unpack_small(f, weights, i, half);
            UNROLL for (int byte = 0; byte < 4; byte++) {
                const int index = 4 * i + byte;
                if (!sums_panels(f)) {
                    floats[index][half] = f_mul(f_from_int(b_pick(four, byte)), block_factor(weights, half));
                } else if (index < scale_count(f)) {
                    if (index % SCALES_IN_SUM == 0) scales[index / SCALES_IN_SUM][half] = span_scale(f, four, byte);
                } else {
                    floats[index - scale_count(f)][half] = f_from_int(b_pick_unsigned(four, byte));
                }
            }
        }
}

// What a unit's sum is multiplied by, without `sums_panels`.
INLINE vfloat unit_factor(struct layout f, const uint8_t *weights, const vfloat floats[][2], int u, int half) {
    if (f.small_columns) return floats[u][half];
    const uint8_t *block = weights + u * block_bytes(f);
    return f.has_exponent ? f_load_exponents(block + 8 * half) : block_factor(block, half);
}
