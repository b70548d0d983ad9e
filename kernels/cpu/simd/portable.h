// The vectors that the kernels are written in, in plain C. This file is their definition: simd_avx2.h and
// simd_neon.h give the same names, and the same bits wherever this one has a fused multiply-add.
#pragma once

#include "simd/half.h"

#define NO_VECTOR_REGISTERS

typedef struct { float lane[8]; } vfloat;
typedef struct { int32_t lane[8]; } vint;
typedef struct { uint8_t lane[32]; } vbytes;  // four to each 32-bit lane
typedef vint vsum;                            // a running sum of byte products in each lane
typedef vint vscale;                          // what such a sum is multiplied by

#define EACH_LANE(type, count, value)                       \
    type result;                                            \
    for (int i = 0; i < (count); i++) result.lane[i] = (value); \
    return result

static inline vfloat f_all(float x) { EACH_LANE(vfloat, 8, x); }
static inline vfloat f_load(const float *p) { EACH_LANE(vfloat, 8, p[i]); }
static inline vfloat f_load_half(const uint16_t *p) { EACH_LANE(vfloat, 8, float_from_half(p[i])); }
static inline vfloat f_load_bfloat(const uint16_t *p) { EACH_LANE(vfloat, 8, float_from_bfloat(p[i])); }
static inline vfloat f_load_bytes(const int8_t *p) { EACH_LANE(vfloat, 8, p[i]); }
// 2^(p[i] - 128), but 0 for the two that are subnormal.
static inline vfloat f_load_exponents(const uint8_t *p) {
    EACH_LANE(vfloat, 8, float_from_bits((uint32_t)max_int(p[i] - 1, 0) << 23));
}
static inline void f_store(float *p, vfloat a) { memcpy(p, &a, sizeof a); }
static inline void f_store_half(uint16_t *p, vfloat a) {
    for (int i = 0; i < 8; i++) p[i] = half_from_float(a.lane[i]);
}

static inline vfloat f_add(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] + b.lane[i]); }
static inline vfloat f_sub(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] - b.lane[i]); }
static inline vfloat f_mul(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] * b.lane[i]); }
static inline vfloat f_div(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] / b.lane[i]); }
#if defined(FP_FAST_FMAF) || defined(__aarch64__) || defined(TREADLE_ALWAYS_FUSE)
static inline vfloat f_fma(vfloat a, vfloat b, vfloat c) {
    EACH_LANE(vfloat, 8, fmaf(a.lane[i], b.lane[i], c.lane[i]));
}
#else  // Fusing in software would be a hundred times slower.
static inline vfloat f_fma(vfloat a, vfloat b, vfloat c) { return f_add(f_mul(a, b), c); }
#endif

// Both give b where either is NaN.
static inline vfloat f_max(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
static inline vfloat f_min(vfloat a, vfloat b) { EACH_LANE(vfloat, 8, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }

// a >= b ? yes : no
static inline vfloat f_if_at_least(vfloat a, vfloat b, vfloat yes, vfloat no) {
    EACH_LANE(vfloat, 8, a.lane[i] >= b.lane[i] ? yes.lane[i] : no.lane[i]);
}

// Bit i says whether a >= b in lane i.
static inline unsigned f_lanes_at_least(vfloat a, vfloat b) {
    unsigned lanes = 0;
    for (int i = 0; i < 8; i++) lanes |= (unsigned)(a.lane[i] >= b.lane[i]) << i;
    return lanes;
}

// The larger magnitude, where NaN is the largest of all. `size` is not negative.
static inline vfloat f_max_size(vfloat size, vfloat a) {
    EACH_LANE(vfloat, 8, float_from_bits(max_int(bits_of_float(size.lane[i]), bits_of_float(a.lane[i]) & 0x7fffffff)));
}

static inline vfloat f_from_int(vint a) { EACH_LANE(vfloat, 8, (float)a.lane[i]); }
static inline vfloat f_power_of_two(vint n) { EACH_LANE(vfloat, 8, float_from_bits((n.lane[i] + 127u) << 23)); }

// Rounds to the nearest, and ties to even, for magnitudes below 2^22: the addition leaves no room for a fraction.
static inline vint i_round(vfloat a) {
    EACH_LANE(vint, 8, (int32_t)(bits_of_float(a.lane[i] + 0x1.8p23f) - bits_of_float(0x1.8p23f)));
}

static inline vint i_zero(void) { EACH_LANE(vint, 8, 0); }
static inline vint i_add(vint a, vint b) { EACH_LANE(vint, 8, (int32_t)((uint32_t)a.lane[i] + (uint32_t)b.lane[i])); }
static inline void i_store(int32_t *p, vint a) { memcpy(p, &a, sizeof a); }
static inline void i_store_bytes(int8_t *p, const vint a[4]) {
    for (int i = 0; i < 32; i++) p[i] = (int8_t)a[i / 8].lane[i % 8];
}

static inline vbytes b_load(const uint8_t *p) { EACH_LANE(vbytes, 32, p[i]); }
static inline vbytes b_repeat(const int8_t *four) { EACH_LANE(vbytes, 32, four[i % 4]); }
static inline vbytes b_or(vbytes a, vbytes b) { EACH_LANE(vbytes, 32, a.lane[i] | b.lane[i]); }
static inline vbytes b_minus(vbytes a, int n) { EACH_LANE(vbytes, 32, a.lane[i] - n); }
static inline vbytes b_look_up(const int8_t table[16], vbytes a) { EACH_LANE(vbytes, 32, table[a.lane[i]]); }

// Takes `bits` bits of each byte from bit `from`, and leaves them at bit `to`.
static inline vbytes b_field(vbytes a, int bits, int from, int to) {
    EACH_LANE(vbytes, 32, (a.lane[i] >> from & ((1 << bits) - 1)) << to);
}

// One of each lane's four bytes, signed.
static inline vint b_pick(vbytes a, int byte) { EACH_LANE(vint, 8, (int8_t)a.lane[4 * i + byte]); }
static inline vscale b_pick_scale(vbytes a, int byte) { return b_pick(a, byte); }

// The same for a byte below 128, which can be quicker.
static inline vint b_pick_unsigned(vbytes a, int byte) { return b_pick(a, byte); }
static inline vscale b_pick_unsigned_scale(vbytes a, int byte) { return b_pick(a, byte); }

// What a sum starts from, given its share for the first two and for the last two of each four columns.
static inline int32_t sum_bias(uint32_t first, uint32_t last) { return (int32_t)(first + last); }
static inline vsum sum_start(const int32_t *bias) { EACH_LANE(vsum, 8, *bias); }

static inline int32_t dot_of_four(const uint8_t *a, const uint8_t *b) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) sum += (int8_t)a[i] * (int8_t)b[i];
    return sum;
}

static inline vsum sum_first(vbytes weights, vbytes inputs) {
    EACH_LANE(vsum, 8, dot_of_four(weights.lane + 4 * i, inputs.lane + 4 * i));
}
static inline vsum sum_add(vsum sum, vbytes weights, vbytes inputs) { return i_add(sum, sum_first(weights, inputs)); }
static inline vint sum_total(vsum sum) { return sum; }
static inline vint sum_scaled(vsum sum, vscale scale) {
    EACH_LANE(vint, 8, (int32_t)((uint32_t)sum.lane[i] * (uint32_t)scale.lane[i]));
}
