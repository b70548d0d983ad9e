// The vectors of simd_portable.h, in AVX2.
//
// A `vsum` is two 16-bit sums to a lane, one for each pair of its four columns, and its weights are unsigned.
// The sums may wrap on the way, since spans are chosen, in formats.h and paired_avx2.h, so that true totals fit.
#pragma once

#include <immintrin.h>

#include "runtime/device.h"

typedef __m256 vfloat;
typedef __m256i vint, vbytes, vsum, vscale;

// Keeps a value in a register here. Left alone, GCC gathers a tile's additions at its end and spills every product.
#define PIN(value) __asm__("" : "+x"(value))

// Stores a variable here, so that it holds no register.
#define SPILL(variable) __asm__ volatile("" : "+m"(variable))

// Empties the registers before a loop that needs them all. GCC would keep constants for later, and spill the sums.
#define FREE_REGISTERS()                                                                                            \
    __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
                     "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

INLINE vfloat f_all(float x) { return _mm256_set1_ps(x); }
INLINE vfloat f_load(const float *p) { return _mm256_loadu_ps(p); }
INLINE vfloat f_load_half(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p)); }
INLINE vfloat f_load_bfloat(const uint16_t *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)), 16));
}
INLINE vfloat f_load_bytes(const int8_t *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
}
INLINE vfloat f_load_exponents(const uint8_t *p) {
    __m128i exponents = _mm_subs_epu8(_mm_loadl_epi64((const __m128i *)p), _mm_set1_epi8(1));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(exponents), 23));
}
INLINE void f_store(float *p, vfloat a) { _mm256_storeu_ps(p, a); }
INLINE void f_store_half(uint16_t *p, vfloat a) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat f_add(vfloat a, vfloat b) { return _mm256_add_ps(a, b); }
INLINE vfloat f_sub(vfloat a, vfloat b) { return _mm256_sub_ps(a, b); }
INLINE vfloat f_mul(vfloat a, vfloat b) { return _mm256_mul_ps(a, b); }
INLINE vfloat f_div(vfloat a, vfloat b) { return _mm256_div_ps(a, b); }
INLINE vfloat f_fma(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat f_max(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vfloat f_min(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat f_if_at_least(vfloat a, vfloat b, vfloat yes, vfloat no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_GE_OQ));
}
INLINE unsigned f_lanes_at_least(vfloat a, vfloat b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
INLINE vfloat f_max_size(vfloat size, vfloat a) {
    vint bits = _mm256_and_si256(_mm256_castps_si256(a), _mm256_set1_epi32(0x7fffffff));
    return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(size), bits));
}
INLINE vfloat f_from_int(vint a) { return _mm256_cvtepi32_ps(a); }
INLINE vfloat f_power_of_two(vint n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23));
}

INLINE vint i_round(vfloat a) { return _mm256_cvtps_epi32(a); }
INLINE vint i_zero(void) { return _mm256_setzero_si256(); }
INLINE vint i_add(vint a, vint b) { return _mm256_add_epi32(a, b); }
INLINE void i_store(int32_t *p, vint a) { _mm256_storeu_si256((__m256i *)p, a); }
INLINE void i_store_bytes(int8_t *p, const vint a[4]) {
    vbytes packed = _mm256_packs_epi16(_mm256_packs_epi32(a[0], a[1]), _mm256_packs_epi32(a[2], a[3]));
    _mm256_storeu_si256((__m256i *)p, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE vbytes b_load(const uint8_t *p) { return _mm256_loadu_si256((const __m256i *)p); }
// The float broadcast is a plain load on every processor, where the integer one takes an arithmetic port on some.
INLINE vbytes b_repeat(const void *four) { return _mm256_castps_si256(_mm256_broadcast_ss(four)); }
INLINE vbytes b_or(vbytes a, vbytes b) { return _mm256_or_si256(a, b); }
INLINE vbytes b_minus(vbytes a, int n) { return _mm256_sub_epi8(a, _mm256_set1_epi8((char)n)); }
INLINE vbytes b_look_up(const int8_t table[16], vbytes a) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), a);
}
INLINE vbytes b_field(vbytes a, int bits, int from, int to) {
    if (from != to) a = from > to ? _mm256_srli_epi16(a, from - to) : _mm256_slli_epi16(a, to - from);
    return _mm256_and_si256(a, _mm256_set1_epi8((char)(((1 << bits) - 1) << to)));
}
INLINE vint b_pick(vbytes a, int byte) {
    return _mm256_srai_epi32(byte == 3 ? a : _mm256_slli_epi32(a, 24 - 8 * byte), 24);
}
// Shuffles each lane's own bytes. An index with its top bit set gives 0.
INLINE vint within_lanes(vbytes a, uint32_t indices) {
    const uint32_t step = 0x04040404;
    __m128i everywhere = _mm_setr_epi32(indices, indices + step, indices + 2 * step, indices + 3 * step);
    return _mm256_shuffle_epi8(a, _mm256_set_m128i(everywhere, everywhere));
}
INLINE vint b_pick_unsigned(vbytes a, int byte) { return within_lanes(a, 0x80808000 + byte); }

#ifndef VNNI_ENCODING  // simd_vnni.h has its own sums.
#define PAIRED_COLUMNS  // So a `vscale` is two scales: this byte's and the next one's.
INLINE vscale b_pick_scale(vbytes a, int byte) {
    return _mm256_srai_epi16(within_lanes(a, 0x01010000 + byte * 0x01010101), 8);
}
INLINE vscale b_pick_unsigned_scale(vbytes a, int byte) { return within_lanes(a, 0x80018000 + byte * 0x00010001); }

INLINE int32_t sum_bias(uint32_t first, uint32_t last) { return (int32_t)((first & 0xffff) | last << 16); }
INLINE vsum sum_start(const int32_t *bias) { return b_repeat(bias); }
INLINE vsum sum_first(vbytes weights, vbytes inputs) { return _mm256_maddubs_epi16(weights, inputs); }
INLINE vsum sum_add(vsum sum, vbytes weights, vbytes inputs) {
    vsum result;  // Written out to the same end as PIN, which here costs copies between registers.
    __asm__("vpaddw %2, %1, %0" : "=x"(result) : "x"(sum), "x"(sum_first(weights, inputs)));
    return result;
}
INLINE vint sum_scaled(vsum sum, vscale scale) { return _mm256_madd_epi16(sum, scale); }
INLINE vint sum_total(vsum sum) { return sum_scaled(sum, _mm256_set1_epi16(1)); }
#endif
