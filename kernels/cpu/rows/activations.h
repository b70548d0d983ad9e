// The activation functions, by their `enum activation`.
#pragma once

#include "simd/vector_math.h"

INLINE vfloat f_sigmoid(vfloat x) { return f_gate(f_all(1.0f), x); }
INLINE vfloat f_quick_gelu(vfloat x) { return f_gate(x, f_mul(x, f_all(1.702f))); }

// x Φ(x). Φ's tail is formula 7.1.26 of Abramowitz and Stegun, whose absolute error is below 1 part in 10^7.
INLINE vfloat f_exact_gelu(vfloat x) {
    const vfloat size = f_mul(f_max_size(f_all(0.0f), x), f_all(0.707106781f));
    const vfloat t = f_div(f_all(1.0f), f_fma(size, f_all(0.3275911f), f_all(1.0f)));
    vfloat series = f_fma(f_all(1.061405429f), t, f_all(-1.453152027f));
    series = f_fma(series, t, f_all(1.421413741f));
    series = f_fma(series, t, f_all(-0.284496736f));
    series = f_fma(series, t, f_all(0.254829592f));
    const vfloat tail = f_mul(f_mul(series, f_mul(t, f_all(0.5f))), f_exp(f_mul(size, f_sub(f_all(0.0f), size))));
    return f_mul(x, f_if_at_least(x, f_all(0.0f), f_sub(f_all(1.0f), tail), tail));
}

INLINE vfloat f_activate(enum activation activation, vfloat x) {
    switch (activation) {
    case SILU: return f_silu(x);
    case GELU: return f_gelu(x);
    case EXACT_GELU: return f_exact_gelu(x);
    case QUICK_GELU: return f_quick_gelu(x);
    case SIGMOID: return f_sigmoid(x);
    case TANH: return f_tanh(x);
    default: return x;
    }
}

// Joins a gated block's two products, as `Gating` in kernels/tensors.py says.
INLINE vfloat f_join_gated(enum activation gating, vfloat gate, vfloat up) {
    if (gating == SILU) return f_mul(f_silu(gate), up);
    if (gating == GELU) return f_mul(f_gelu(gate), up);
    if (gating != CLAMPED_SWIGLU) return f_mul(gate, up);
    const vfloat limit = f_all(7.0f);
    return f_mul(f_quick_gelu(f_min(limit, gate)), f_add(f_min(limit, f_max(f_all(-7.0f), up)), f_all(1.0f)));
}

INLINE float sigmoid_of(float x) { return f_first(f_sigmoid(f_all(x))); }

// ln(1 + e^x), without the C library, whose logarithm differs between systems. ln(1 + y) is 2 artanh(y / (2 + y)).
INLINE float softplus_of(float x) {
    const float y = exp_of(-fabsf(x));
    const float z = y / (2 + y);
    float series = 0;
    for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / power;
    return (x < 0 ? 0 : x) + 2 * z * series;
}
