// The integer sums of a quantised tile, in whichever way the instruction set keeps them. All the ways are exact.
//
// With PAIR_SUMS a lane has two sums of 16 bits. They may wrap on the way, since spans are chosen, in
// formats/layout.h and paired_avx2.h, so that the true totals fit. Otherwise a lane has one sum of 32 bits.
#pragma once

#include "matmul/panel.h"
#include "simd/vectors.h"

// Adds the products of four columns to a sum.
INLINE vint sum_add(struct layout layout, vint sum, vbytes weights, vbytes inputs) {
#if PAIR_SUMS
    if (has_pair_sums(layout)) return pair_dot(sum, weights, inputs);
#endif
    (void)layout;
    return i_dot(sum, weights, inputs);
}

// Starts a sum with the products of four columns.
INLINE vint sum_first(struct layout layout, vbytes weights, vbytes inputs) {
#if PAIR_SUMS
    if (has_pair_sums(layout)) return pair_products(weights, inputs);
#endif
    return sum_add(layout, i_all(0), weights, inputs);
}

INLINE vfloat sum_as_float(vint sum) {
#if PAIR_SUMS
    sum = pair_total(sum, i_all(0x00010001));
#endif
    return f_from_int(sum);
}

// Whether a span's sum is always a signed 16-bit integer, so that one instruction can scale it and add it up.
INLINE bool has_int16_sums(struct layout layout) {
    return INT16_DOTS && !layout.is_decoded && layout.span * largest_level(layout) * 127 <= INT16_MAX;
}

// A long span's scale as `add_scaled` takes it, from the byte that holds its first s.
INLINE vint span_scale(struct layout layout, vbytes four, int byte) {
#if PAIR_SUMS
    if (pairs_columns(layout)) return layout.has_min ? b_pick_unsigned_pair(four, byte) : b_pick_pair(four, byte);
#endif
    if (layout.has_min) return b_pick_unsigned(four, byte);
    return has_int16_sums(layout) ? i_and(b_pick(four, byte), i_all(0xffff)) : b_pick(four, byte);
}

// Adds a span's sum, times its scale, to a panel's total.
INLINE vint add_scaled(struct layout layout, vint total, vint sum, vint scale) {
#if PAIR_SUMS
    if (pairs_columns(layout)) return i_add(total, pair_total(sum, scale));
    if (has_pair_sums(layout)) return i_add(total, pair_total(sum, i_or(scale, i_shift(scale, 16))));
#elif INT16_DOTS
    if (has_int16_sums(layout)) return i_dot_int16(total, sum, scale);
#endif
    (void)layout;
    return i_add(total, i_mul(sum, scale));
}

// A panel's mins are the sum of each m times its quants' sum: a whole number below 2^24, and so exact as a float.
// A `vmins` is that sum so far, or the next `mins_at_once` of the m. It has integers with `has_int16_mins`.
typedef union {
    vint ints;
    vfloat floats;
} vmins;

// Whether a panel that this many rows multiply should have `has_int16_mins`. On AVX2 integers take fewer instructions.
// But on Zen to Zen 2, a full tile is limited by the one integer multiplier, which floats leave free.
INLINE bool prefers_int16_mins(int rows) {
#if PAIR_SUMS
    return rows < QUANT_TILE_ROWS || !__builtin_cpu_is("amdfam17h");
#else
    (void)rows;
    return INT16_DOTS;
#endif
}

INLINE struct layout with_int16_mins(struct layout layout) {
    layout.has_int16_mins = true;
    return layout;
}

INLINE int mins_at_once(struct layout layout) { return layout.has_int16_mins ? 2 : 1; }

INLINE vmins no_mins(struct layout layout) {
    return layout.has_int16_mins ? (vmins){.ints = i_all(0)} : (vmins){.floats = f_all(0.0f)};
}

INLINE vmins pick_mins(struct layout layout, vbytes four, int byte) {
    if (layout.has_int16_mins) return (vmins){.ints = b_pick_unsigned_pair(four, byte)};
    return (vmins){.floats = f_from_int(b_pick_unsigned(four, byte))};
}

// Adds m times the quants' sum for `mins_at_once` sub-blocks, from `subblock` on.
INLINE vmins add_min_terms(struct layout layout, vmins total, vmins m, const struct panel *x, int subblock) {
    if (layout.has_int16_mins) return (vmins){.ints = i_dot_int16(total.ints, m.ints, i_repeat(x->sums + subblock))};
    return (vmins){.floats = f_fma(m.floats, f_all(x->float_sums[subblock]), total.floats)};
}

INLINE vfloat mins_as_float(struct layout layout, vmins total) {
    return layout.has_int16_mins ? f_from_int(total.ints) : total.floats;
}
