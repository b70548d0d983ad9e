// The vectors of portable.h, each as two NEON registers. With USE_DOTPROD, byte products are one instruction.
//
// portable.h defines what each operation does. The prefixes f_, i_ and b_ stand for floats, integers and bytes.
#pragma once

#include <arm_neon.h>

#include "runtime/base.h"

typedef struct { float32x4_t low, high; } vfloat;
typedef struct { int32x4_t low, high; } vint;
typedef struct { int8x16_t low, high; } vbytes;

#define BOTH_1(type, function, a) ((type){function(a.low), function(a.high)})
#define BOTH_2(type, function, a, b) ((type){function(a.low, b.low), function(a.high, b.high)})

INLINE vfloat f_all(float x) { return (vfloat){vdupq_n_f32(x), vdupq_n_f32(x)}; }
INLINE vfloat f_load(const float *p) { return (vfloat){vld1q_f32(p), vld1q_f32(p + 4)}; }
INLINE vfloat f_load_half(const uint16_t *p) {
    float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(p));
    return (vfloat){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
INLINE vfloat floats_from_high_halves(uint16x8_t tops) {
    return (vfloat){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(tops), 16)),
                    vreinterpretq_f32_u32(vshll_high_n_u16(tops, 16))};
}
INLINE vfloat f_load_bfloat(const uint16_t *p) { return floats_from_high_halves(vld1q_u16(p)); }
INLINE vfloat f_load_bytes(const int8_t *p) {
    int16x8_t shorts = vmovl_s8(vld1_s8(p));
    return (vfloat){vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))), vcvtq_f32_s32(vmovl_high_s16(shorts))};
}
INLINE vfloat f_load_exponents(const uint8_t *p) {
    return floats_from_high_halves(vshll_n_u8(vqsub_u8(vld1_u8(p), vdup_n_u8(1)), 7));
}
INLINE void f_store(float *p, vfloat a) {
    vst1q_f32(p, a.low);
    vst1q_f32(p + 4, a.high);
}
INLINE void f_store_half(uint16_t *p, vfloat a) {
    vst1q_u16(p, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high)));
}

INLINE vfloat f_add(vfloat a, vfloat b) { return BOTH_2(vfloat, vaddq_f32, a, b); }
INLINE vfloat f_sub(vfloat a, vfloat b) { return BOTH_2(vfloat, vsubq_f32, a, b); }
INLINE vfloat f_mul(vfloat a, vfloat b) { return BOTH_2(vfloat, vmulq_f32, a, b); }
INLINE vfloat f_div(vfloat a, vfloat b) { return BOTH_2(vfloat, vdivq_f32, a, b); }
INLINE vfloat f_sqrt(vfloat a) { return BOTH_1(vfloat, vsqrtq_f32, a); }
INLINE vfloat f_fma(vfloat a, vfloat b, vfloat c) {
    return (vfloat){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

// NEON's own maximum and minimum do not treat NaN as portable.h says.
INLINE float32x4_t larger(float32x4_t a, float32x4_t b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE float32x4_t smaller(float32x4_t a, float32x4_t b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE vfloat f_max(vfloat a, vfloat b) { return BOTH_2(vfloat, larger, a, b); }
INLINE vfloat f_min(vfloat a, vfloat b) { return BOTH_2(vfloat, smaller, a, b); }
INLINE vfloat f_if_at_least(vfloat a, vfloat b, vfloat yes, vfloat no) {
    return (vfloat){vbslq_f32(vcgeq_f32(a.low, b.low), yes.low, no.low),
                    vbslq_f32(vcgeq_f32(a.high, b.high), yes.high, no.high)};
}
INLINE unsigned f_lanes_at_least(vfloat a, vfloat b) {
    const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128};
    return vaddvq_u16(vandq_u16(vmovn_high_u32(vmovn_u32(vcgeq_f32(a.low, b.low)), vcgeq_f32(a.high, b.high)), bits));
}
INLINE float32x4_t larger_size(float32x4_t size, float32x4_t a) {
    return vreinterpretq_f32_s32(vmaxq_s32(vreinterpretq_s32_f32(size), vreinterpretq_s32_f32(vabsq_f32(a))));
}
INLINE vfloat f_max_size(vfloat size, vfloat a) { return BOTH_2(vfloat, larger_size, size, a); }
INLINE vfloat f_from_int(vint a) { return BOTH_1(vfloat, vcvtq_f32_s32, a); }
INLINE float32x4_t power_of_two(int32x4_t n) {
    return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(n, vdupq_n_s32(127)), 23));
}
INLINE vfloat f_power_of_two(vint n) { return BOTH_1(vfloat, power_of_two, n); }
INLINE vfloat f_swap(vfloat a, int distance) {
    if (distance == 4) return (vfloat){a.high, a.low};
    if (distance == 2) return (vfloat){vextq_f32(a.low, a.low, 2), vextq_f32(a.high, a.high, 2)};
    return BOTH_1(vfloat, vrev64q_f32, a);
}
INLINE float f_first(vfloat a) { return vgetq_lane_f32(a.low, 0); }

INLINE vint i_round(vfloat a) { return BOTH_1(vint, vcvtnq_s32_f32, a); }
INLINE vint i_all(int32_t x) { return (vint){vdupq_n_s32(x), vdupq_n_s32(x)}; }
INLINE vint i_repeat(const void *word) { return (vint){vld1q_dup_s32(word), vld1q_dup_s32(word)}; }
INLINE vint i_add(vint a, vint b) { return BOTH_2(vint, vaddq_s32, a, b); }
INLINE vint i_mul(vint a, vint b) { return BOTH_2(vint, vmulq_s32, a, b); }
INLINE vint i_and(vint a, vint b) { return BOTH_2(vint, vandq_s32, a, b); }
INLINE vint i_or(vint a, vint b) { return BOTH_2(vint, vorrq_s32, a, b); }
INLINE vint i_xor(vint a, vint b) { return BOTH_2(vint, veorq_s32, a, b); }
INLINE int32x4_t shifted(int32x4_t a, int32x4_t n) {
    return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), n));
}
INLINE vint i_shift(vint a, int n) { return BOTH_2(vint, shifted, a, i_all(n)); }
INLINE vint i_load(const void *p) { return (vint){vld1q_s32(p), vld1q_s32((const int32_t *)p + 4)}; }
INLINE vint i_load_bytes(const uint8_t *p) {
    int16x8_t shorts = vreinterpretq_s16_u16(vmovl_u8(vld1_u8(p)));
    return (vint){vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)};
}
INLINE void i_store(int32_t *p, vint a) {
    vst1q_s32(p, a.low);
    vst1q_s32(p + 4, a.high);
}
INLINE void i_store_bytes(int8_t *p, const vint a[4]) {
    UNROLL for (int i = 0; i < 4; i++) vst1_s8(p + 8 * i, vmovn_s16(vmovn_high_s32(vmovn_s32(a[i].low), a[i].high)));
}

INLINE vbytes b_all(int x) { return (vbytes){vdupq_n_s8((int8_t)x), vdupq_n_s8((int8_t)x)}; }
INLINE vbytes b_of_words(vint a) { return BOTH_1(vbytes, vreinterpretq_s8_s32, a); }
INLINE vbytes b_load(const uint8_t *p) {
    return (vbytes){vld1q_s8((const int8_t *)p), vld1q_s8((const int8_t *)p + 16)};
}
INLINE vbytes b_repeat(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return (vbytes){vreinterpretq_s8_s32(vdupq_n_s32(word)), vreinterpretq_s8_s32(vdupq_n_s32(word))};
}
INLINE vbytes b_or(vbytes a, vbytes b) { return BOTH_2(vbytes, vorrq_s8, a, b); }
INLINE vbytes b_add(vbytes a, vbytes b) { return BOTH_2(vbytes, vaddq_s8, a, b); }
INLINE vbytes b_table(const int8_t table[16]) { return (vbytes){vld1q_s8(table), vld1q_s8(table)}; }
INLINE vbytes b_look_up(vbytes table, vbytes a) {
    return (vbytes){vqtbl1q_s8(table.low, vreinterpretq_u8_s8(a.low)),
                    vqtbl1q_s8(table.low, vreinterpretq_u8_s8(a.high))};
}
INLINE int8x16_t field_of(int8x16_t bytes, int bits, int from, int to) {
    uint8x16_t moved = vreinterpretq_u8_s8(bytes);
    moved = from > to ? moved >> (from - to) : moved << (to - from);
    if (to || from + bits < 8) moved &= vdupq_n_u8(((1 << bits) - 1) << to);
    return vreinterpretq_s8_u8(moved);
}
INLINE vbytes b_field(vbytes a, int bits, int from, int to) {
    return (vbytes){field_of(a.low, bits, from, to), field_of(a.high, bits, from, to)};
}
INLINE int32x4_t byte_of(int8x16_t bytes, int byte) {
    return vshrq_n_s32(vreinterpretq_s32_u32(vreinterpretq_u32_s8(bytes) << (24 - 8 * byte)), 24);
}
INLINE vint b_pick(vbytes a, int byte) { return (vint){byte_of(a.low, byte), byte_of(a.high, byte)}; }
INLINE vint b_pick_unsigned(vbytes a, int byte) { return i_and(b_pick(a, byte), i_all(255)); }
INLINE vint b_pick_unsigned_pair(vbytes a, int byte) {
    return i_or(b_pick_unsigned(a, byte), i_shift(b_pick_unsigned(a, byte + 1), 16));
}

INLINE int32x4_t add_dots(int32x4_t sum, int8x16_t a, int8x16_t b) {
#if defined(USE_DOTPROD)
    // Before version 16, clang hides the intrinsic unless the whole file is compiled for it.
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
#else  // No input is -128, so two products fit 16 bits.
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

INLINE vint i_dot(vint sum, vbytes weights, vbytes inputs) {
    return (vint){add_dots(sum.low, weights.low, inputs.low), add_dots(sum.high, weights.high, inputs.high)};
}

INLINE int32x4_t int16_dots(int32x4_t a, int32x4_t b) {
    const int16x8_t left = vreinterpretq_s16_s32(a), right = vreinterpretq_s16_s32(b);
    return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

INLINE vint i_dot_int16(vint sum, vint a, vint b) { return i_add(sum, BOTH_2(vint, int16_dots, a, b)); }
