// Partial loads, sums across lanes, exp and the activations, built from the vectors alike for every instruction set.
#pragma once

#include "simd/half.h"
#include "simd/vectors.h"

// Loads a vector from p. If only `count` floats are left, and they do not fill it, the other lanes get `filler`.
INLINE vfloat f_load_some(const float *p, int count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return f_load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? p[i] : filler;
    return f_load(lanes);
}

INLINE void f_store_some(float *p, int count, vfloat a) {
    if (__builtin_expect(count >= LANES, 1)) {
        f_store(p, a);
        return;
    }
    float lanes[LANES];
    f_store(lanes, a);
    for (int i = 0; i < count; i++) p[i] = lanes[i];
}

// Combines the second half of the lanes with the first, again and again, and returns the single lane that is left.
#define FOLD_LANES(combine, a)                           \
    if (LANES > 8) a = combine(a, f_swap(a, LANES / 2)); \
    a = combine(a, f_swap(a, 4));                        \
    a = combine(a, f_swap(a, 2));                        \
    return f_first(combine(a, f_swap(a, 1)))

INLINE float f_sum(vfloat a) { FOLD_LANES(f_add, a); }
INLINE float f_largest(vfloat a) { FOLD_LANES(f_max, a); }
INLINE float f_largest_size(vfloat sizes) { FOLD_LANES(f_max_size, sizes); }

// The sum of all the lanes of `vectors` [count], which it overwrites. `count` is a power of two. It folds the vectors
// in half as `f_sum` folds lanes, so a given number of floats is added in the same order whatever the vectors' width.
INLINE float f_sum_of(vfloat vectors[], int count) {
    UNROLL for (int half = count / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) vectors[i] = f_add(vectors[i], vectors[half + i]);
    return f_sum(vectors[0]);
}

INLINE float larger_float(float a, float b) { return a > b ? a : b; }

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

// 2^x for x up to 0, as accurate as `f_exp` in two thirds of the multiplications. It is exactly 1 at 0, and exactly 0
// below -126.5 and for NaN. The coefficients are a minimax fit from -1/2 to 1/2.
INLINE vfloat f_exp2(vfloat x) {
    x = f_max(x, f_all(-127.0f));
    const vint n = i_round(x);
    const vfloat r = f_sub(x, f_from_int(n));
    vfloat series = f_fma(f_all(0.00132647273f), r, f_all(0.00967151299f));
    series = f_fma(series, r, f_all(0.0555073358f));
    series = f_fma(series, r, f_all(0.240222424f));
    series = f_fma(series, r, f_all(0.693147004f));
    series = f_fma(series, r, f_all(1.0f));
    return f_mul(series, f_power_of_two(n));
}

// e^x for one float. The C library's expf differs between systems, and a seed must give the same tokens on all.
INLINE float exp_of(float x) { return f_first(f_exp(f_all(x))); }

// x / (1 + e^-opening)
INLINE vfloat f_gate(vfloat x, vfloat opening) {
    return f_div(x, f_add(f_all(1.0f), f_exp(f_min(f_sub(f_all(0.0f), opening), f_all(87.0f)))));
}

INLINE vfloat f_silu(vfloat x) { return f_gate(x, x); }

INLINE vfloat f_gelu(vfloat x) {
    return f_gate(x, f_mul(x, f_fma(f_mul(x, x), f_all(1.59576912f * 0.044715f), f_all(1.59576912f))));
}

// tanh x, with an absolute error of at most 2 parts in 10^7. An x that is not finite gives NaN.
INLINE vfloat f_tanh(vfloat x) {
    return f_fma(x, f_all(0.0f), f_sub(f_gate(f_all(2.0f), f_add(x, x)), f_all(1.0f)));
}
