// The vectors of portable.h in 256-bit registers, except for the dot products, which avx2.h and avx_vnni.h add.
#pragma once

#include <immintrin.h>

#include "runtime/base.h"

typedef __m256 vfloat;
typedef __m256i vint, vbytes;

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
INLINE vfloat f_sqrt(vfloat a) { return _mm256_sqrt_ps(a); }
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
INLINE vfloat f_swap(vfloat a, int distance) {
    return distance == 4   ? _mm256_permute2f128_ps(a, a, 1)
           : distance == 2 ? _mm256_permute_ps(a, 0x4e)
                           : _mm256_permute_ps(a, 0xb1);
}
INLINE float f_first(vfloat a) { return _mm_cvtss_f32(_mm256_castps256_ps128(a)); }

INLINE vint i_round(vfloat a) { return _mm256_cvtps_epi32(a); }
INLINE vint i_all(int32_t x) { return _mm256_set1_epi32(x); }
// The float broadcast is a plain load on every processor, where the integer one takes an arithmetic port on some.
INLINE vint i_repeat(const void *word) { return _mm256_castps_si256(_mm256_broadcast_ss(word)); }
INLINE vint i_add(vint a, vint b) { return _mm256_add_epi32(a, b); }
INLINE vint i_mul(vint a, vint b) { return _mm256_mullo_epi32(a, b); }
INLINE vint i_and(vint a, vint b) { return _mm256_and_si256(a, b); }
INLINE vint i_or(vint a, vint b) { return _mm256_or_si256(a, b); }
INLINE vint i_xor(vint a, vint b) { return _mm256_xor_si256(a, b); }
INLINE vint i_shift(vint a, int n) { return n > 0 ? _mm256_slli_epi32(a, n) : n < 0 ? _mm256_srli_epi32(a, -n) : a; }
INLINE vint i_load(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE vint i_load_bytes(const uint8_t *p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)); }
INLINE void i_store(int32_t *p, vint a) { _mm256_storeu_si256((__m256i *)p, a); }
INLINE void i_store_bytes(int8_t *p, const vint a[4]) {
    vbytes packed = _mm256_packs_epi16(_mm256_packs_epi32(a[0], a[1]), _mm256_packs_epi32(a[2], a[3]));
    _mm256_storeu_si256((__m256i *)p, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE vbytes b_all(int x) { return _mm256_set1_epi8((char)x); }
INLINE vbytes b_of_words(vint a) { return a; }
INLINE vbytes b_load(const uint8_t *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE vbytes b_repeat(const void *four) { return i_repeat(four); }
INLINE vbytes b_or(vbytes a, vbytes b) { return _mm256_or_si256(a, b); }
INLINE vbytes b_add(vbytes a, vbytes b) { return _mm256_add_epi8(a, b); }
INLINE vbytes b_table(const int8_t table[16]) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
}
INLINE vbytes b_look_up(vbytes table, vbytes a) { return _mm256_shuffle_epi8(table, a); }
INLINE vbytes b_field(vbytes a, int bits, int from, int to) {
    if (from != to) a = from > to ? _mm256_srli_epi16(a, from - to) : _mm256_slli_epi16(a, to - from);
    return _mm256_and_si256(a, b_all(((1 << bits) - 1) << to));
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
INLINE vint b_pick_unsigned_pair(vbytes a, int byte) { return within_lanes(a, 0x80018000 + byte * 0x00010001); }
