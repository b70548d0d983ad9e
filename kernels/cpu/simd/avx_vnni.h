// The vectors of simd_avx2.h, with VNNI's sums: 32 bits to a lane, of unsigned weights times signed inputs.
//
// The instructions are written out, in the encoding that VNNI_ENCODING names, and the compiler is told only of AVX2.
// So they are all that a processor with AVX2 lacks, and the tests can run this very code on one.
#pragma once

#include "simd/avx2.h"

INLINE vscale b_pick_scale(vbytes a, int byte) { return b_pick(a, byte); }
INLINE vscale b_pick_unsigned_scale(vbytes a, int byte) { return b_pick_unsigned(a, byte); }

// These add 128, which makes signed levels unsigned.
INLINE vbytes b_raise(vbytes a) { return _mm256_xor_si256(a, _mm256_set1_epi8(-128)); }
INLINE vbytes b_look_up_raised(const int8_t table[16], vbytes a) {
    return _mm256_shuffle_epi8(b_raise(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table))), a);
}

INLINE int32_t sum_bias(uint32_t first, uint32_t last) { return (int32_t)(first + last); }
INLINE vsum sum_start(const int32_t *bias) { return b_repeat(bias); }
INLINE vsum sum_add(vsum sum, vbytes weights, vbytes inputs) {
    __asm__("%{" VNNI_ENCODING "%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
}
INLINE vsum sum_first(vbytes weights, vbytes inputs) { return sum_add(i_zero(), weights, inputs); }
INLINE vint sum_scaled(vsum sum, vscale scale) { return _mm256_mullo_epi32(sum, scale); }
INLINE vint sum_total(vsum sum) { return sum; }

// For a sum that fits 16 bits. Intel's cores take twice as long over a 32-bit product.
INLINE vscale short_scale(vscale scale) { return _mm256_blend_epi16(scale, i_zero(), 0xaa); }
INLINE vint short_sum_scaled(vsum sum, vscale scale) { return _mm256_madd_epi16(sum, scale); }
