// The activation functions, by their `enum activation`.
#pragma once

#include "simd/vector_math.h"

INLINE vfloat f_sigmoid(vfloat x) { return f_gate(f_all(1.0f), x); }
INLINE vfloat f_quick_gelu(vfloat x) { return f_gate(x, f_mul(x, f_all(1.702f))); }

// x Φ(x), as max(x, 0) - |x| Φ(-|x|), with an absolute error below 1 part in 10^6. The coefficients are a minimax fit
// to the base-2 logarithm of that tail. The polynomial falls for ever, so a large x needs no case of its own.
INLINE vfloat f_exact_gelu(vfloat x) {
    const vfloat size = f_max_size(f_all(0.0f), x);
    vfloat series = f_fma(f_all(-0.000491615036f), size, f_all(0.00722390553f));
    series = f_fma(series, size, f_all(-0.0522095039f));
    series = f_fma(series, size, f_all(-0.459531754f));
    series = f_fma(series, size, f_all(-1.15102279f));
    const vfloat tail = f_exp2(f_fma(series, size, f_all(-1.0f)));
    return f_sub(f_max(x, f_all(0.0f)), f_mul(size, tail));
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
