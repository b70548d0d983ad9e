// The vectors of portable.h, in AVX-512 with VNNI. The two VNNI instructions are written out, since GCC copies their
// sums between registers when it is given the intrinsics.
#pragma once

#include <immintrin.h>

#include "runtime/base.h"

typedef __m512 vfloat;
typedef __m512i vint, vbytes;

INLINE vfloat f_all(float x) { return _mm512_set1_ps(x); }
INLINE vfloat f_load(const float *p) { return _mm512_loadu_ps(p); }
INLINE vfloat f_load_half(const uint16_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p)); }
INLINE vfloat f_load_bfloat(const uint16_t *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p)), 16));
}
INLINE vfloat f_load_bytes(const int8_t *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p)));
}
INLINE vfloat f_load_exponents(const uint8_t *p) {
    __m128i exponents = _mm_subs_epu8(_mm_loadu_si128((const __m128i *)p), _mm_set1_epi8(1));
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu8_epi32(exponents), 23));
}
INLINE void f_store(float *p, vfloat a) { _mm512_storeu_ps(p, a); }
INLINE void f_store_half(uint16_t *p, vfloat a) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat f_add(vfloat a, vfloat b) { return _mm512_add_ps(a, b); }
INLINE vfloat f_sub(vfloat a, vfloat b) { return _mm512_sub_ps(a, b); }
INLINE vfloat f_mul(vfloat a, vfloat b) { return _mm512_mul_ps(a, b); }
INLINE vfloat f_div(vfloat a, vfloat b) { return _mm512_div_ps(a, b); }
INLINE vfloat f_sqrt(vfloat a) { return _mm512_sqrt_ps(a); }
INLINE vfloat f_fma(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat f_max(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vfloat f_min(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat f_if_at_least(vfloat a, vfloat b, vfloat yes, vfloat no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ), no, yes);
}
INLINE vfloat f_max_size(vfloat size, vfloat a) {
    vint bits = _mm512_and_si512(_mm512_castps_si512(a), _mm512_set1_epi32(0x7fffffff));
    return _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(size), bits));
}
INLINE vfloat f_from_int(vint a) { return _mm512_cvtepi32_ps(a); }
INLINE vfloat f_power_of_two(vint n) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_add_epi32(n, _mm512_set1_epi32(127)), 23));
}
INLINE vfloat f_swap(vfloat a, int distance) {
    return distance == 8   ? _mm512_shuffle_f32x4(a, a, 0x4e)
           : distance == 4 ? _mm512_shuffle_f32x4(a, a, 0xb1)
           : distance == 2 ? _mm512_permute_ps(a, 0x4e)
                           : _mm512_permute_ps(a, 0xb1);
}
INLINE float f_first(vfloat a) { return _mm_cvtss_f32(_mm512_castps512_ps128(a)); }

INLINE vint i_round(vfloat a) { return _mm512_cvtps_epi32(a); }
INLINE vint i_all(int32_t x) { return _mm512_set1_epi32(x); }
INLINE vint i_repeat(const void *word) { return _mm512_set1_epi32(*(const int32_t *)word); }
INLINE vint i_add(vint a, vint b) { return _mm512_add_epi32(a, b); }
INLINE vint i_mul(vint a, vint b) { return _mm512_mullo_epi32(a, b); }
INLINE vint i_and(vint a, vint b) { return _mm512_and_si512(a, b); }
INLINE vint i_or(vint a, vint b) { return _mm512_or_si512(a, b); }
INLINE vint i_xor(vint a, vint b) { return _mm512_xor_si512(a, b); }
INLINE vint i_shift(vint a, int n) { return n > 0 ? _mm512_slli_epi32(a, n) : n < 0 ? _mm512_srli_epi32(a, -n) : a; }
INLINE vint i_load(const void *p) { return _mm512_loadu_si512(p); }
INLINE vint i_load_bytes(const uint8_t *p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)); }
INLINE void i_store(int32_t *p, vint a) { _mm512_storeu_si512(p, a); }
INLINE void i_store_bytes(int8_t *p, const vint a[2]) {
    UNROLL for (int i = 0; i < 2; i++) _mm_storeu_si128((__m128i *)p + i, _mm512_cvtepi32_epi8(a[i]));
}
INLINE vint i_dot(vint sum, vbytes weights, vbytes inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}
INLINE vint i_dot_int16(vint sum, vint a, vint b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vbytes b_all(int x) { return _mm512_set1_epi8((char)x); }
INLINE vbytes b_of_words(vint a) { return a; }
INLINE vbytes b_load(const uint8_t *p) { return _mm512_loadu_si512(p); }
INLINE vbytes b_repeat(const void *four) { return i_repeat(four); }
INLINE vbytes b_or(vbytes a, vbytes b) { return _mm512_or_si512(a, b); }
INLINE vbytes b_add(vbytes a, vbytes b) { return _mm512_add_epi8(a, b); }
INLINE vbytes b_table(const int8_t table[16]) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
}
INLINE vbytes b_look_up(vbytes table, vbytes a) { return _mm512_shuffle_epi8(table, a); }
INLINE vbytes b_field(vbytes a, int bits, int from, int to) {
    if (from != to) a = from > to ? _mm512_srli_epi16(a, from - to) : _mm512_slli_epi16(a, to - from);
    return _mm512_and_si512(a, b_all(((1 << bits) - 1) << to));
}
INLINE vint b_pick(vbytes a, int byte) {
    return _mm512_srai_epi32(byte == 3 ? a : _mm512_slli_epi32(a, 24 - 8 * byte), 24);
}
// Shuffles each lane's own bytes. An index with its top bit set gives 0.
INLINE vint within_lanes(vbytes a, uint32_t indices) {
    const uint32_t step = 0x04040404;
    return _mm512_shuffle_epi8(a, _mm512_setr4_epi32(indices, indices + step, indices + 2 * step, indices + 3 * step));
}
INLINE vint b_pick_unsigned(vbytes a, int byte) { return within_lanes(a, 0x80808000 + byte); }
INLINE vint b_pick_unsigned_pair(vbytes a, int byte) { return within_lanes(a, 0x80018000 + byte * 0x00010001); }

// The entries that 32 indices choose by their low seven bits, from 128 words in four registers.
INLINE vint choose_words(const vint table[4], vint indices, __mmask32 has_bit_6) {
    return _mm512_mask_blend_epi16(has_bit_6, _mm512_permutex2var_epi16(table[0], indices, table[1]),
                                   _mm512_permutex2var_epi16(table[2], indices, table[3]));
}

// `look_up_words` of formats/decoded.h, where `entries` is a multiple of 256 and `count` is a multiple of four.
// It goes through the table 256 entries at a time, which is quicker than a gather even for 2,048.
INLINE void look_up_words(vint *words, int count, const uint16_t *table, int entries) {
    enum { AT_ONCE = 4 };
    NO_UNROLL for (vint *some = words; some < words + count; some += AT_ONCE) {
        vint found[AT_ONCE];
        __mmask32 has_bit_6[AT_ONCE], has_bit_7[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            found[i] = some[i];
            has_bit_6[i] = _mm512_test_epi16_mask(some[i], _mm512_set1_epi16(64));
            has_bit_7[i] = _mm512_test_epi16_mask(some[i], _mm512_set1_epi16(128));
        }
        NO_UNROLL for (int first = 0; first < entries; first += 256) {
            vint held[8];
            UNROLL for (int i = 0; i < 8; i++) {
                held[i] = i_load(table + first + 32 * i);
                __asm__("" : "+v"(held[i]));  // GCC would load it again for each use.
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const vint chosen = _mm512_mask_blend_epi16(has_bit_7[i], choose_words(held, some[i], has_bit_6[i]),
                                                            choose_words(held + 4, some[i], has_bit_6[i]));
                const __mmask32 is_reached = _mm512_cmpge_epi16_mask(some[i], _mm512_set1_epi16((short)first));
                found[i] = entries == 256 ? chosen : _mm512_mask_mov_epi16(found[i], is_reached, chosen);
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) some[i] = found[i];
    }
}
