// The vector operations that the kernels are written in, in plain C. This file defines them. Each instruction set's
// file in this folder implements the operations that its kernels use, and gives the same bits as this file does on a
// processor with a fused multiply-add.
//
// A function's prefix is its type: f_ for floats, i_ for 32-bit integers and b_ for bytes.
#pragma once

#include "simd/half.h"
#include "simd/traits.h"

typedef struct { float lane[LANES]; } vfloat;
typedef struct { int32_t lane[LANES]; } vint;
typedef struct { uint8_t lane[VECTOR_BYTES]; } vbytes;  // four to each 32-bit lane

#define EACH_LANE(type, value)                                                           \
    type result;                                                                         \
    for (int i = 0; i < (int)(sizeof result / sizeof *result.lane); i++) result.lane[i] = (value); \
    return result

static inline vfloat f_all(float x) { EACH_LANE(vfloat, x); }
static inline vfloat f_load(const float *p) { EACH_LANE(vfloat, p[i]); }
static inline vfloat f_load_half(const uint16_t *p) { EACH_LANE(vfloat, float_from_half(p[i])); }
static inline vfloat f_load_bfloat(const uint16_t *p) { EACH_LANE(vfloat, float_from_bfloat(p[i])); }
static inline vfloat f_load_bytes(const int8_t *p) { EACH_LANE(vfloat, p[i]); }
// 2^(p[i] - 128), but 0 where p[i] is 0 or 1, whose powers are subnormal.
static inline vfloat f_load_exponents(const uint8_t *p) {
    EACH_LANE(vfloat, float_from_bits((uint32_t)max_int(p[i] - 1, 0) << 23));
}
static inline void f_store(float *p, vfloat a) { memcpy(p, &a, sizeof a); }
static inline void f_store_half(uint16_t *p, vfloat a) {
    for (int i = 0; i < LANES; i++) p[i] = half_from_float(a.lane[i]);
}

static inline vfloat f_add(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] + b.lane[i]); }
static inline vfloat f_sub(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] - b.lane[i]); }
static inline vfloat f_mul(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] * b.lane[i]); }
static inline vfloat f_div(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] / b.lane[i]); }
static inline vfloat f_sqrt(vfloat a) { EACH_LANE(vfloat, sqrtf(a.lane[i])); }
#if defined(FP_FAST_FMAF) || defined(__aarch64__) || defined(TREADLE_ALWAYS_FUSE)
static inline vfloat f_fma(vfloat a, vfloat b, vfloat c) {
    EACH_LANE(vfloat, fmaf(a.lane[i], b.lane[i], c.lane[i]));
}
#else  // Fusing in software would be a hundred times slower.
static inline vfloat f_fma(vfloat a, vfloat b, vfloat c) { return f_add(f_mul(a, b), c); }
#endif

// Both give b where either is NaN.
static inline vfloat f_max(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
static inline vfloat f_min(vfloat a, vfloat b) { EACH_LANE(vfloat, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }

// a >= b ? yes : no
static inline vfloat f_if_at_least(vfloat a, vfloat b, vfloat yes, vfloat no) {
    EACH_LANE(vfloat, a.lane[i] >= b.lane[i] ? yes.lane[i] : no.lane[i]);
}

// Bit i says whether a >= b in lane i.
static inline unsigned f_lanes_at_least(vfloat a, vfloat b) {
    unsigned lanes = 0;
    for (int i = 0; i < LANES; i++) lanes |= (unsigned)(a.lane[i] >= b.lane[i]) << i;
    return lanes;
}

// The larger magnitude, where NaN is the largest of all. `size` is not negative.
static inline vfloat f_max_size(vfloat size, vfloat a) {
    EACH_LANE(vfloat, float_from_bits(max_int(bits_of_float(size.lane[i]), bits_of_float(a.lane[i]) & 0x7fffffff)));
}

static inline vfloat f_from_int(vint a) { EACH_LANE(vfloat, (float)a.lane[i]); }
static inline vfloat f_power_of_two(vint n) { EACH_LANE(vfloat, float_from_bits((n.lane[i] + 127u) << 23)); }

// Exchanges each lane with the one `distance` away, a power of two.
static inline vfloat f_swap(vfloat a, int distance) { EACH_LANE(vfloat, a.lane[i ^ distance]); }
static inline float f_first(vfloat a) { return a.lane[0]; }

// Rounds to the nearest, and ties to even, for magnitudes below 2^22: the addition leaves no room for a fraction.
static inline vint i_round(vfloat a) {
    EACH_LANE(vint, (int32_t)(bits_of_float(a.lane[i] + 0x1.8p23f) - bits_of_float(0x1.8p23f)));
}

static inline vint i_all(int32_t x) { EACH_LANE(vint, x); }
static inline vint i_repeat(const void *word) { return i_all(*(const int32_t *)word); }
static inline vint i_add(vint a, vint b) { EACH_LANE(vint, (int32_t)((uint32_t)a.lane[i] + (uint32_t)b.lane[i])); }
static inline vint i_mul(vint a, vint b) { EACH_LANE(vint, (int32_t)((uint32_t)a.lane[i] * (uint32_t)b.lane[i])); }
static inline vint i_and(vint a, vint b) { EACH_LANE(vint, a.lane[i] & b.lane[i]); }
static inline vint i_or(vint a, vint b) { EACH_LANE(vint, a.lane[i] | b.lane[i]); }
static inline vint i_xor(vint a, vint b) { EACH_LANE(vint, a.lane[i] ^ b.lane[i]); }

// Left by n, or right by -n with zeros coming in.
static inline vint i_shift(vint a, int n) {
    EACH_LANE(vint, (int32_t)(n < 0 ? (uint32_t)a.lane[i] >> -n : (uint32_t)a.lane[i] << n));
}

static inline vint i_load(const void *p) { EACH_LANE(vint, ((const int32_t *)p)[i]); }
static inline vint i_load_bytes(const uint8_t *p) { EACH_LANE(vint, p[i]); }
static inline void i_store(int32_t *p, vint a) { memcpy(p, &a, sizeof a); }

// Stores 32 lanes, each as a byte.
static inline void i_store_bytes(int8_t *p, const vint a[32 / LANES]) {
    for (int i = 0; i < 32; i++) p[i] = (int8_t)a[i / LANES].lane[i % LANES];
}

static inline int32_t dot_of_four(const uint8_t *weights, const uint8_t *inputs) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) sum += (UNSIGNED_WEIGHTS ? weights[i] : (int8_t)weights[i]) * (int8_t)inputs[i];
    return sum;
}

// Adds to each lane the products of its four weights and four signed inputs.
static inline vint i_dot(vint sum, vbytes weights, vbytes inputs) {
    EACH_LANE(vint, (int32_t)((uint32_t)sum.lane[i] + dot_of_four(weights.lane + 4 * i, inputs.lane + 4 * i)));
}

// Adds to each lane the products of its two signed 16-bit integers.
static inline vint i_dot_int16(vint sum, vint a, vint b) {
    EACH_LANE(vint, (int32_t)((uint32_t)sum.lane[i] + (int16_t)a.lane[i] * (int16_t)b.lane[i] +
                              (a.lane[i] >> 16) * (b.lane[i] >> 16)));
}

static inline vbytes b_all(int x) { EACH_LANE(vbytes, x); }
static inline vbytes b_of_words(vint a) { EACH_LANE(vbytes, ((const uint8_t *)a.lane)[i]); }
static inline vbytes b_load(const uint8_t *p) { EACH_LANE(vbytes, p[i]); }
static inline vbytes b_repeat(const int8_t *four) { EACH_LANE(vbytes, four[i % 4]); }
static inline vbytes b_or(vbytes a, vbytes b) { EACH_LANE(vbytes, a.lane[i] | b.lane[i]); }
static inline vbytes b_add(vbytes a, vbytes b) { EACH_LANE(vbytes, a.lane[i] + b.lane[i]); }

// A table of 16 bytes, and the entries that indices below 16 choose from it.
static inline vbytes b_table(const int8_t table[16]) { EACH_LANE(vbytes, table[i % 16]); }
static inline vbytes b_look_up(vbytes table, vbytes a) { EACH_LANE(vbytes, table.lane[a.lane[i]]); }

// Takes `bits` bits of each byte from bit `from`, and leaves them at bit `to`.
static inline vbytes b_field(vbytes a, int bits, int from, int to) {
    EACH_LANE(vbytes, (a.lane[i] >> from & ((1 << bits) - 1)) << to);
}

// One of each lane's four bytes, signed or not.
static inline vint b_pick(vbytes a, int byte) { EACH_LANE(vint, (int8_t)a.lane[4 * i + byte]); }
static inline vint b_pick_unsigned(vbytes a, int byte) { EACH_LANE(vint, a.lane[4 * i + byte]); }

// Byte `byte` and the next, as the lane's two 16-bit integers.
static inline vint b_pick_unsigned_pair(vbytes a, int byte) {
    EACH_LANE(vint, a.lane[4 * i + byte] | a.lane[4 * i + byte + 1] << 16);
}
