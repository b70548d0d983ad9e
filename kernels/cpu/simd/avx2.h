// The vectors of portable.h in AVX2, whose byte multiply gives two 16-bit sums a lane.
#pragma once

#include "simd/x86_256.h"

// The weights are from 0 to 128, so that two products fit 16 bits.
INLINE vint i_dot(vint sum, vbytes weights, vbytes inputs) {
    return i_add(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(weights, inputs), _mm256_set1_epi16(1)));
}

INLINE vint i_dot_int16(vint sum, vint a, vint b) {
    vint products;  // Assembly keeps the two together, so that a tile needs only one register for all its products.
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

// What follows is for PAIR_SUMS. A lane has a sum for the first two of its four columns, and one for the last two.

INLINE vint pair_products(vbytes weights, vbytes inputs) { return _mm256_maddubs_epi16(weights, inputs); }
INLINE vint pair_dot(vint sums, vbytes weights, vbytes inputs) {
    vint result;  // Assembly keeps the compiler from moving the addition. PIN would too, but with register copies.
    __asm__("vpaddw %2, %1, %0" : "=x"(result) : "x"(sums), "x"(pair_products(weights, inputs)));
    return result;
}

// Each of a lane's two sums times its own scale, added up in 32 bits.
INLINE vint pair_total(vint sums, vint scales) { return _mm256_madd_epi16(sums, scales); }

// As `b_pick_unsigned_pair`, for signed bytes.
INLINE vint b_pick_pair(vbytes a, int byte) {
    return _mm256_srai_epi16(within_lanes(a, 0x01010000 + byte * 0x01010101), 8);
}
