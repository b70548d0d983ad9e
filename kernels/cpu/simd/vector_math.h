// What is built from the vectors in the same way for every instruction set.
#pragma once

#include "simd/half.h"

// The first `count` floats at p, if fewer than 8, and then `filler`.
INLINE vfloat f_load_some(const float *p, int count, float filler) {
    if (__builtin_expect(count >= 8, 1)) return f_load(p);
    float lanes[8];
    for (int i = 0; i < 8; i++) lanes[i] = i < count ? p[i] : filler;
    return f_load(lanes);
}

INLINE void f_store_some(float *p, int count, vfloat a) {
    if (__builtin_expect(count >= 8, 1)) {
        f_store(p, a);
        return;
    }
    float lanes[8];
    f_store(lanes, a);
    for (int i = 0; i < count; i++) p[i] = lanes[i];
}

INLINE float f_sum(vfloat a) {
    float x[8];
    f_store(x, a);
    return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

INLINE float larger_float(float a, float b) { return a > b ? a : b; }

INLINE float f_largest(vfloat a) {
    float x[8];
    f_store(x, a);
    return larger_float(larger_float(larger_float(x[0], x[4]), larger_float(x[2], x[6])),
                        larger_float(larger_float(x[1], x[5]), larger_float(x[3], x[7])));
}

INLINE float f_largest_size(vfloat sizes) {
    float x[8];
    f_store(x, sizes);
    int32_t bits = 0;
    for (int i = 0; i < 8; i++) bits = max_int(bits, bits_of_float(x[i]));
    return float_from_bits(bits);
}

// e^x for x up to 88, within 3 parts in 10^7. It is exactly 1 at 0, and exactly 0 below -87.7 and for NaN.
INLINE vfloat f_exp(vfloat x) {
    x = f_max(x, f_all(-88.0f));
    vint n = i_round(f_mul(x, f_all(1.44269504f)));
    // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
    vfloat whole = f_from_int(n);
    vfloat r = f_fma(whole, f_all(-1.42860682e-6f), f_fma(whole, f_all(-0.693145752f), x));
    vfloat series = f_all(1.0f / 720);
    series = f_fma(series, r, f_all(1.0f / 120));
    series = f_fma(series, r, f_all(1.0f / 24));
    series = f_fma(series, r, f_all(1.0f / 6));
    series = f_fma(series, r, f_all(0.5f));
    series = f_fma(series, r, f_all(1.0f));
    series = f_fma(series, r, f_all(1.0f));
    return f_mul(series, f_power_of_two(n));
}

// The C library's expf differs between systems, and a seed's promise must not.
INLINE float exp_of(float x) {
    float lanes[8];
    f_store(lanes, f_exp(f_all(x)));
    return lanes[0];
}

// x / (1 + e^-opening)
INLINE vfloat f_gate(vfloat x, vfloat opening) {
    return f_div(x, f_add(f_all(1.0f), f_exp(f_min(f_sub(f_all(0.0f), opening), f_all(87.0f)))));
}

INLINE vfloat f_silu(vfloat x) { return f_gate(x, x); }

INLINE vfloat f_gelu(vfloat x) {
    return f_gate(x, f_mul(x, f_fma(f_mul(x, x), f_all(1.59576912f * 0.044715f), f_all(1.59576912f))));
}

// Within 2 parts in 10^7 of 1. What is not finite gives NaN.
INLINE vfloat f_tanh(vfloat x) {
    return f_fma(x, f_all(0.0f), f_sub(f_gate(f_all(2.0f), f_add(x, x)), f_all(1.0f)));
}
